"""Sums of whole numbers on a scale that all clients know beforehand. They take one trip, and masks can cover them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from deca_ds.algorithm.tiles import tiles
from deca_ds.sharding.common_ranges import CommonRange

type Parts = Sequence[tuple[Tensor, CommonRange]]


class Code(ABC):
    """For one step. It must be linear but for rounding, so that the sum of the words stands for that of the values."""

    @abstractmethod
    def encode(self, values: Tensor) -> Parts:
        """int32 words for each common range."""

    @abstractmethod
    def decode(self, totals: Parts, values: Tensor) -> None:
        """Into `values`."""

    def commit(self) -> None:  # noqa: B027
        """Once the step has been taken."""


class FixedPoint(Code):
    """Multiples of `unit`, in the values' own memory."""

    def __init__(self, ranges: Sequence[CommonRange], unit: float) -> None:
        self._ranges, self._unit = ranges, unit

    def encode(self, values: Tensor) -> Parts:
        return [(to_words(values[common.place], self._unit), common) for common in self._ranges]

    def decode(self, totals: Parts, values: Tensor) -> None:
        for words, _ in totals:
            from_words(words, self._unit)


def to_words(values: Tensor, unit: float) -> Tensor:
    """In place."""
    for (tile,) in tiles(values):
        tile.view(torch.int32).copy_(tile.div_(unit).round_().int())
    return values.view(torch.int32)


def from_words(words: Tensor, unit: float) -> Tensor:
    """In place."""
    for (tile,) in tiles(words):
        torch.mul(tile.float(), unit, out=tile.view(torch.float32))
    return words.view(torch.float32)
