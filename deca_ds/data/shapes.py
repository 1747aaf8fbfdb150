"""What a row means: its columns, turned into a text and an answer."""

from dataclasses import dataclass, field

from deca_ds.data.config import Kind
from deca_ds.data.labels import name_of
from deca_ds.data.messages import Message, conversation, read_messages
from deca_ds.data.rows import Row, RowError, as_text, parsed


@dataclass(frozen=True)
class Shape:
    """What a file holds. Files with equal shapes give their rows the same prompts."""

    kind: Kind
    #: Columns of the text, the question or the conversation.
    columns: tuple[str, ...]
    #: Column of the label or the answer.
    answer: str | None = None
    #: The prompt, as a `str.format` string over `columns`. None where the text is used as it stands.
    template: str | None = None
    label_names: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.kind} ({', '.join(self.columns)}{f' -> {self.answer}' if self.answer else ''})"

    def read(self, row: Row) -> tuple[str, str]:
        """(prompt, answer), (prompt, label), (text, "") or (conversation as JSON, "")."""
        if self.kind == "chat":
            return conversation(self._turns(row), row), ""
        if self.kind == "text":
            return "\n\n".join(self._cells(row)), ""
        answer = as_text(row.get(self.answer or ""), f"'{self.answer}'")
        cells = self._cells(row)
        stripped = [cell.strip() for cell in cells]
        if not any(stripped):
            raise RowError(f"no text in {', '.join(map(repr, self.columns))}; fill it in or remove the row")
        if self.kind == "instruction":
            turns = [*_history(row), ("\n\n".join(filter(None, stripped)), answer.strip())]
            return conversation([message for turn in turns for message in _exchange(*turn)], row), ""
        if self.template is None:
            return "".join(cells), answer
        prompt = self.template.format_map(dict(zip(self.columns, stripped, strict=True)))
        if self.kind == "labelled":
            return prompt, name_of(answer, self.label_names)
        return prompt, self.separator + answer.strip()

    @property
    def separator(self) -> str:
        """What stands between the prompt and the answer."""
        return " " if self.template and not self.template[-1].isspace() else ""

    def _cells(self, row: Row) -> list[str]:
        # Alpaca's input or an article's title may be absent, but not the question, and not everything.
        needed = self.columns[:1] if self.kind == "instruction" else ()
        given = [name for name in self.columns if name in needed or row.get(name) is not None] or self.columns
        return [as_text(row.get(name), f"'{name}'") if name in given else "" for name in self.columns]

    def _turns(self, row: Row) -> list[Message]:
        messages = [message for name in self.columns for message in read_messages(row.get(name), name)]
        if self.answer is None:
            return messages
        return [message | {"weight": 0} for message in messages] + read_messages(
            row.get(self.answer), self.answer
        )


def _history(row: Row) -> list[tuple[str, str]]:
    pairs = parsed(row.get("history"), "'history'") or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise RowError("'history' must be a list of [question, answer] pairs")
    return [(as_text(asked, "a past question"), as_text(said, "a past answer")) for asked, said in pairs]


def _exchange(question: str, answer: str) -> list[Message]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
