"""What a model folder says about itself, for programs and for people. It is meant to be published."""

import json
import textwrap
from typing import Any

from pydantic import BaseModel

from deca_ds.sites.attendance import as_text

_PRIVATE = (
    "Trained with differential privacy. `epsilon` is what this run spent. `total_epsilon` is over all jobs in which "
    "this site's key has taken part, and null if one of them had no privacy."
)


class ModelCard(BaseModel):
    """No path and no example belongs here. Readers ignore the fields that they do not know."""

    #: Its name on the Hub, or the last part of its folder's path.
    base_model: str
    base_on_hub: bool
    steps: int
    #: The training examples' description.
    prompt: dict[str, Any]
    #: How data files are read.
    data: dict[str, Any]
    #: The run's other settings.
    settings: dict[str, Any]
    #: On the run's evaluation examples. An exported checkpoint has none.
    scores: dict[str, int | float] = {}
    #: The guarantee of differential privacy, if there is one.
    privacy: dict[str, Any] | None = None
    #: The hashes of the weights, and of the job if sites trained them under one.
    weights: str | None = None
    job: str | None = None
    #: The first and last step of each site's every stay.
    attendance: dict[str, list[tuple[int, int]]] = {}

    def markdown(self) -> str:
        tags = {"library_name": "transformers", "pipeline_tag": "text-generation"}
        tags |= {"base_model": self.base_model} if self.base_on_hub else {}
        prompt = {name: value for name, value in self.prompt.items() if name != "chat_template"}
        how = (
            "Fill in `template` with `str.format`. The model continues it with the answer."
            if "template" in prompt
            else "Use `tokenizer.apply_chat_template`."
            if "chat_template" in self.prompt
            else "The model continues plain text."
        )
        record = {"hash of the weights": self.weights, "hash of the job": self.job}
        record |= {f"steps of {name}": as_text(stays) for name, stays in self.attendance.items()}
        parts = [
            "\n".join(["---", *(f"{name}: {json.dumps(value)}" for name, value in tags.items()), "---"]),
            "# A fine-tuned language model",
            f"Trained with deca-ds for {self.steps:,} steps, and loaded with `from_pretrained`. Its base model:",
            _quoted(self.base_model),
            f"## Prompt\n\n{how}",
            _quoted(prompt),
            "## Scores\n\nTo score a file: `deca-ds eval --model FOLDER --data FILE`.",
            *(["On the run's evaluation examples:", _quoted(self.scores)] if self.scores else []),
            "## Privacy",
            *(
                [_PRIVATE, _quoted(self.privacy)]
                if self.privacy
                else ["Trained without differential privacy."]
            ),
            "## Record",
            _quoted({name: value for name, value in record.items() if value}),
            "## Settings",
            _quoted(
                {name: value for name, value in (self.data | self.settings).items() if value is not None}
            ),
        ]
        return "\n\n".join(parts) + "\n"


def _quoted(value: Any) -> str:
    """An indented block, which no text of the user's can end, as it could a fence."""
    return textwrap.indent(json.dumps(value, indent=2, ensure_ascii=False), "    ")
