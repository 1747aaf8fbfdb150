"""What a row means: its columns, turned into a text and an answer."""

from dataclasses import dataclass, field
from typing import Any

from deca_ds.data.config import Kind
from deca_ds.data.fields import REASONING, is_empty, truth, unusable
from deca_ds.data.labels import name_of
from deca_ds.data.messages import conversation, dumps, is_messages, read_messages
from deca_ds.data.rows import Row, RowError, as_text, parsed, shared_length
from deca_ds.data.turns import Message

PAIR = ("chosen", "rejected")
#: Beside its own columns, what a conversation reads.
EXTRAS = ("system", "system_prompt", "tools", "history")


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
    #: Column that says whether a rated answer is good.
    rating: str | None = None
    #: Fields to drop, and columns that must be empty, since they would matter and are not used.
    ignored: tuple[str, ...] = ()
    unusable: tuple[str, ...] = ()

    def __str__(self) -> str:
        outputs = ", ".join(PAIR if self.kind == "pairs" else filter(None, (self.answer, self.rating)))
        return f"{self.kind} ({' -> '.join(filter(None, (', '.join(self.columns), outputs)))})"

    def read(self, row: Row) -> tuple[str, str]:
        """(prompt, answer), (prompt, label), (text, "") or (conversation as JSON, "").

        For preferences, the JSON of a list with a conversation or a [prompt, answer] for each answer, and a rating.
        """
        if filled := [name for name in self.unusable if not is_empty(row.get(name))]:
            raise unusable(filled[0], "the row")
        row = (
            {name: value for name, value in row.items() if name not in self.ignored} if self.ignored else row
        )
        if self.kind in ("pairs", "rated"):
            return self._preference(row)
        if self.kind in ("chat", "instruction"):
            return dumps(self._conversation(row, self.answer)), ""
        if self.kind == "text":
            return "\n\n".join(self._cells(row)), ""
        prompt, answer = self._completion(row, self.answer)
        return prompt, name_of(answer, self.label_names) if self.kind == "labelled" else answer

    @property
    def separator(self) -> str:
        """What stands between the prompt and the answer."""
        return " " if self.template and not self.template[-1].isspace() else ""

    def _completion(self, row: Row, column: str | None) -> tuple[str, str]:
        answer, cells = as_text(row.get(column or ""), f"'{column}'"), self._question(row)
        if self.template is None:
            return "".join(cells), answer
        prompt = self.template.format_map(dict(zip(self.columns, map(str.strip, cells), strict=True)))
        return prompt, self.separator + answer.strip()

    def _conversation(self, row: Row, column: str | None) -> dict[str, Any]:
        """With an answer's `column`, only that is trained, and an instruction's history."""
        asked = [row.get(name) for name in self.columns]
        if self.kind == "chat" or any(map(is_messages, asked)):
            messages = [
                one for name in self.columns for one in read_messages(row.get(name), name, self.ignored)
            ]
        else:
            question = "\n\n".join(filter(None, map(str.strip, self._question(row)))) if self.columns else ""
            messages = [*_history(row), *([{"role": "user", "content": question}] if question else [])]
        if column is None:
            return conversation(messages, row)
        if self.kind != "instruction":
            messages = [message | {"weight": 0} for message in messages]
        if is_messages(value := row.get(column)):
            replies = read_messages(value, column, self.ignored)
            # An answer may be the whole conversation, with its prompt once more.
            messages = [] if replies and replies[0]["role"] != "assistant" else messages
        else:
            replies = [{"role": "assistant", "content": as_text(value, f"'{column}'").strip()}]
            thoughts = [
                as_text(row[name], f"'{name}'").strip() for name in REASONING if not is_empty(row.get(name))
            ]
            replies[0] |= {"reasoning": thoughts[0]} if thoughts and self.kind == "instruction" else {}
        return conversation(messages + replies, row)

    def _preference(self, row: Row) -> tuple[str, str]:
        columns = PAIR if self.kind == "pairs" else (self.answer,)
        given = [row.get(name or "") for name in (*self.columns, *columns)]
        bare = self.columns in ((), ("prompt",)) and all(is_empty(row.get(name)) for name in EXTRAS)
        options: list[Any]
        if any(map(is_messages, given)) or not (bare or self.template):
            options = _replies_only([self._conversation(row, column) for column in columns])
        elif self.columns:
            options = [self._completion(row, column) for column in columns]
        else:
            texts = [as_text(text, "an answer") for text in given]
            # They part at a word's start, with its space.
            prompt = texts[0][: shared_length(*texts)].rpartition(" ")[0]
            if not prompt.strip():
                raise RowError(
                    "the two answers begin differently, so there is no prompt; add the column 'prompt'"
                )
            options = [(prompt, text[len(prompt) :]) for text in texts]
        return dumps(options), str(
            int(truth(row.get(self.rating), f"'{self.rating}'"))
        ) if self.rating else ""

    def _question(self, row: Row) -> list[str]:
        if not any(map(str.strip, cells := self._cells(row))):
            raise RowError(f"no text in {', '.join(map(repr, self.columns))}; fill it in or remove the row")
        return cells

    def _cells(self, row: Row) -> list[str]:
        # Alpaca's input or an article's title may be absent, but not the question, and not everything.
        needed = self.columns[:1] if self.kind == "instruction" else ()
        given = [name for name in self.columns if name in needed or row.get(name) is not None] or self.columns
        return [as_text(row.get(name), f"'{name}'") if name in given else "" for name in self.columns]


def _replies_only(options: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """What two conversations share is their prompt. Of a single one, all but its last message is."""
    lists = [option["messages"] for option in options]
    shared = min(shared_length(lists[0], lists[-1]), min(map(len, lists)) - 1)
    for messages in lists:
        messages[:shared] = [message | {"weight": 0} for message in messages[:shared]]
    if any(messages[shared]["role"] != "assistant" for messages in lists):
        raise RowError("the answers must begin with the assistant's reply to one and the same prompt")
    return options


def _history(row: Row) -> list[Message]:
    pairs = parsed(row.get("history"), "'history'") or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise RowError("'history' must be a list of [question, answer] pairs")
    return [
        {"role": role, "content": as_text(text, "a turn of 'history'")}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
