"""The rows that the layers compute for a list of examples."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deca_ds.fast.batch import Example, Indices
from deca_ds.privacy.clipping import Book

#: Examples share one padded attention call while they are at least this fraction of the longest.
_SIMILAR = 0.75
#: Below this length a further call costs more than the padding that it saves.
_SHORT = 24
#: On a GPU, a shorter prefix saves less than it costs to give attention each example's own rows.
_WORTH_SHARING = 8


#: That of the layer which is being computed, if it has one.
current_stream: ContextVar["Stream | None"] = ContextVar("current_stream", default=None)


@contextmanager
def on_stream(stream: "Stream | None") -> Iterator[None]:
    token = current_stream.set(stream)
    try:
        yield
    finally:
        current_stream.reset(token)


def upload(values: Indices, device: torch.device) -> Tensor:
    """Copy to `device` without making the host wait."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class Grouped(NamedTuple):
    """Examples padded into groups of similar length. Each row is cut into parts, numbered row * parts + part."""

    #: The part at each place. Places go by group, example, part of the row, and token.
    places: Tensor
    #: Of each group: examples times parts of a row, and tokens.
    shapes: list[tuple[int, int]]
    #: The first place of each part.
    firsts: Tensor


class Stream:
    """One row for each token, with no padding. With `share`, a common prefix gets its rows once."""

    def __init__(
        self, examples: Sequence[Example], device: torch.device, share: bool, book: Book | None = None
    ) -> None:
        """With a `book`, nothing is shared, and the rows are in the examples' order."""
        self.device, self.book, share = device, book, share and not book
        #: For each example, the row of each of its tokens.
        self.rows: list[Indices] = [np.empty(0, np.int64)] * len(examples)
        self._grouped: dict[int, Grouped] = {}
        self.longest = max(len(example.tokens) for example in examples)
        fresh, self.size, before = [], 0, None
        # In lexicographic order, an example's longest shared prefix is the one shared with its predecessor.
        for index in sorted(
            range(len(examples)), key=lambda index: b"" if book else examples[index].tokens.tobytes()
        ):
            tokens, shared = examples[index].tokens, np.empty(0, np.int64)
            if share and before is not None:
                shared = self.rows[before][: _common_length(tokens, examples[before].tokens)]
                shared = shared[:0] if device.type == "cuda" and len(shared) < _WORTH_SHARING else shared
            fresh.append(tokens[len(shared) :])
            self.rows[index] = np.concatenate([shared, self.size + np.arange(len(fresh[-1]))])
            self.size, before = self.size + len(fresh[-1]), index
        #: The tokens of all examples, and whether they have fewer rows than that.
        self.length = sum(map(len, self.rows))
        self.shared = self.size < self.length
        self.ids, self.positions = upload(np.concatenate(fresh).T, device)

    def collect(self, states: Sequence[Tensor]) -> Tensor:
        """The rows, from one tensor for each example."""
        return torch.cat(list(states)).index_select(0, self.firsts)

    def spread(self, hidden: Tensor) -> tuple[Tensor, ...]:
        """One tensor for each example, from the rows."""
        return hidden.index_select(0, self.tokens).split([len(rows) for rows in self.rows])

    @cached_property
    def tokens(self) -> Tensor:
        """The row of each token of each example."""
        return upload(np.concatenate(self.rows), self.device)

    @cached_property
    def firsts(self) -> Tensor:
        """The first token of each row."""
        return self._first_places(np.concatenate(self.rows))

    @cached_property
    def starts(self) -> Tensor:
        """The rows with which an example begins."""
        return upload(np.unique([rows[0] for rows in self.rows]), self.device)

    @cached_property
    def bounds(self) -> Tensor:
        """Where each example begins, and where the last one ends: in `tokens` if rows are shared, else in the rows."""
        ordered = self.rows if self.shared else sorted(self.rows, key=lambda rows: rows[0])
        return upload(np.cumsum([0, *map(len, ordered)]), self.device).int()

    def grouped(self, parts: int) -> Grouped:
        if parts not in self._grouped:
            self._grouped[parts] = self._group(parts)
        return self._grouped[parts]

    def _group(self, parts: int) -> Grouped:
        groups: list[list[Indices]] = []
        for rows in sorted(self.rows, key=len, reverse=True):
            if not groups or max(len(rows), _SHORT) < _SIMILAR * len(groups[-1][0]):
                groups.append([])
            groups[-1].append(rows)
        # Padding repeats an example's last row, so it is never a row's first place, and causality hides it.
        padded = (rows.take(np.arange(len(group[0])), mode="clip") for group in groups for rows in group)
        places = np.concatenate([rows * parts + part for rows in padded for part in range(parts)])
        shapes = [(len(group) * parts, len(group[0])) for group in groups]
        return Grouped(upload(places, self.device), shapes, self._first_places(places))

    def _first_places(self, index: Indices) -> Tensor:
        return upload(np.unique(index, return_index=True)[1], self.device)


def _common_length(one: Indices, other: Indices) -> int:
    length = min(len(one), len(other))
    return int(np.flatnonzero((one[:length] != other[:length]).any(1)).min(initial=length))
