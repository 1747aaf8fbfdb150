"""Settings that say how a file becomes examples. None is needed for a file with common column names."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from deca_ds.config import Settings

Kind = Literal["labelled", "completion", "instruction", "chat", "text", "pairs", "rated"]
Holding = Literal["inputs", "rows"]
DEFAULT_LENGTH = 2048
PREFERENCES = ("pairs", "rated")
#: Settings that are about one file, and not about what its rows mean.
OF_A_FILE = ("encoding", "sheet", "ignore")


class DataConfig(Settings):
    """How to read data files. Column names match whatever their case and spacing."""

    shape: Kind | None = Field(None, description="What the rows are. Unset: recognised from the columns.")
    text_columns: list[str] | None = Field(
        None, min_length=1, description="Columns that hold the text, the question or the conversation."
    )
    label_column: str | None = Field(
        None, description="Column that holds the class of labelled text, or an answer's rating."
    )
    answer_column: str | None = Field(None, description="Column that holds a free-text answer.")
    label_names: list[str] | None = Field(
        None, min_length=1, description="Names for the labels 0, 1, 2, ... in order, or pairs such as 1=spam."
    )
    template: str | None = Field(
        None, min_length=1, description=r"The prompt, with columns in braces: 'Review: {text}\nRating:'."
    )
    max_length: int | None = Field(
        None,
        ge=8,
        description=f"Most tokens in an example. Unset: {DEFAULT_LENGTH}, or the model's context if shorter.",
    )

    ignore: list[str] | None = Field(
        None,
        min_length=1,
        description="Columns and fields of messages to drop. '*' is all that cannot be used.",
    )
    encoding: str = Field("utf-8", description="Of text files, such as utf-16 or windows-1252.")
    sheet: str | None = Field(None, description="Of a workbook. Unset: the only one with usable columns.")

    @field_validator("encoding")
    @classmethod
    def _known(cls, encoding: str) -> str:
        try:
            "".encode(encoding)
        except LookupError:
            raise ValueError(
                f"there is no encoding '{encoding}'; try utf-8, utf-16 or windows-1252"
            ) from None
        return encoding

    @field_validator("template")
    @classmethod
    def _line_breaks(cls, template: str | None) -> str | None:
        # A shell passes \n as two characters.
        return template and template.replace(r"\n", "\n")

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        for first, second in (("label_column", "answer_column"), ("template", "text_columns")):
            if (
                getattr(self, first)
                and getattr(self, second)
                and (first, self.shape) != ("label_column", "rated")
            ):
                raise ValueError(f"give '{first}' or '{second}', not both")
        return self
