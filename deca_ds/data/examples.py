"""Tokenized examples: a selection of the rows of one memory-mapped table."""

import hashlib
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from deca_ds.data.labels import Choices
from deca_ds.data.tokens import Draft

SCHEMA = pa.schema(
    {
        "line": pa.int64(),
        "ids": pa.list_(pa.int32()),
        "supervised": pa.list_(pa.bool_()),
        "label": pa.int16(),
        "truncated": pa.bool_(),
        "second": pa.int32(),
        "length": pa.int32(),
        "targets": pa.int32(),
        "digest": pa.uint64(),
        "input": pa.uint64(),
    }
)


def stored(drafts: Sequence[Draft], rated: bool) -> pa.RecordBatch:
    def hashed(content: bytes) -> int:
        return int.from_bytes(hashlib.sha256(content).digest()[:8])

    def summary(draft: Draft) -> tuple[int, int, int, int]:
        ids, supervised = np.array(draft.ids, "<i4"), bytes(draft.supervised)
        # All before the last answer; of raw text, the whole window.
        asked = supervised[: draft.second or None].rindex(0) + 1
        content = ids.tobytes() + supervised + b"bad" * (rated and not draft.label)
        return (
            len(ids),
            sum(supervised),
            hashed(content),
            hashed(ids[: asked if asked > 1 else None].tobytes()),
        )

    return pa.record_batch(
        [*zip(*drafts, strict=True), *zip(*map(summary, drafts), strict=True)], schema=SCHEMA
    )


class Example(NamedTuple):
    ids: NDArray[np.int32]
    #: Whether the loss covers each token. Never the first, and always at least one.
    supervised: NDArray[np.bool_]

    @property
    def prompt_length(self) -> int:
        return int(self.supervised.argmax())


@dataclass(frozen=True, eq=False)
class Examples:
    """`len(examples)`, `examples[i] -> Example`, and an array for each property of all examples."""

    table: pa.Table
    rows: NDArray[np.int64]
    #: The labels and their tokens; None unless the data is labelled text.
    choices: Choices | None
    #: JSON-able: how to prompt the trained model with plain transformers. Always `shape`, `columns`,
    #: `answer_column`, `max_length` and `stop_token_id` (the token that ends an answer); `template` for
    #: labelled text and completions; `answers` (label -> text) for labelled text; `chat_template` for
    #: conversations and instructions, which the saved tokenizer should get if it has none,
    #: and `stop_token_ids` (with those that end a tool call).
    description: dict[str, Any]

    @classmethod
    def of(cls, table: pa.Table, choices: Choices | None, description: dict[str, Any]) -> Self:
        return cls(table, np.arange(table.num_rows), choices, description)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:
        return self.parts(index)[0]

    def parts(self, index: int) -> list[Example]:
        """The example, or the chosen and the rejected one of a pair."""
        row = int(self.rows[index])
        # Indexing the table itself would walk through its chunks.
        starts, chunks = self._chunks
        chunk = bisect_right(starts, row) - 1
        *lists, second = (column[row - starts[chunk]] for column in chunks[chunk])
        ids, supervised = (each.values.to_numpy(zero_copy_only=False) for each in lists)
        if cut := second.as_py():
            return [Example(ids[:cut], supervised[:cut]), Example(ids[cut:], supervised[cut:])]
        return [Example(ids, supervised)]

    def select(self, indices: ArrayLike | slice) -> Self:
        """Some of these examples, by indices, mask or slice. No token is copied."""
        return replace(self, rows=self.rows[indices])  # type: ignore[index]

    def candidates(self, index: int) -> list[Example]:
        """A labelled example's prompt followed by each label in turn."""
        assert self.choices is not None
        example = self[index]
        prompt = example.ids[: example.prompt_length]
        joined = (np.concatenate([prompt, answer], dtype=np.int32) for answer in self.choices.answers)
        return [Example(ids, np.arange(len(ids)) >= len(prompt)) for ids in joined]

    @cached_property
    def lengths(self) -> NDArray[np.int32]:
        """Tokens in each example."""
        return self._column("length")

    @cached_property
    def targets(self) -> NDArray[np.int32]:
        """Supervised tokens in each example."""
        return self._column("targets")

    @cached_property
    def classes(self) -> NDArray[np.int16]:
        """Each example's index into `choices.labels`, 1 or 0 for a good or bad answer, and else -1."""
        return self._column("label")

    @property
    def lines(self) -> NDArray[np.int64]:
        """Each example's line or record in its file; for packed text, the number of its window."""
        return self._column("line")

    @property
    def inputs(self) -> NDArray[np.uint64]:
        """A hash of what each example's last answer is an answer to."""
        return self._column("input")

    @property
    def digests(self) -> NDArray[np.uint64]:
        """A hash of each example."""
        return self._column("digest")

    @property
    def truncated(self) -> NDArray[np.bool_]:
        """Whether each example was shortened to fit."""
        return self._column("truncated")

    @property
    def label_counts(self) -> dict[str, int] | None:
        if self.choices is None:
            return None
        counts = np.bincount(self.classes, minlength=len(self.choices.labels))
        return dict(zip(self.choices.labels, counts.tolist(), strict=True))

    @cached_property
    def fingerprint(self) -> str:
        """Depends on the tokens, their supervision and their order; not on the file's name or format."""
        return hashlib.sha256(self.digests.astype("<u8").tobytes()).hexdigest()[:16]

    @cached_property
    def _chunks(self) -> tuple[list[int], list[tuple[pa.Array, ...]]]:
        batches = self.table.to_batches()
        starts = list(accumulate(map(len, batches), initial=0))
        return starts, [(batch["ids"], batch["supervised"], batch["second"]) for batch in batches]

    def _column(self, name: str) -> NDArray[Any]:
        return self.table[name].to_numpy()[self.rows]
