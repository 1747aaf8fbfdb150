"""Sets of elements of one parameter, described without reference to any rank."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor


class Piece(NamedTuple):
    """Rows `offset::stride` of a parameter; by default all of it.

    Interleaved rows fall evenly on contiguous shards, which a run of rows would not.
    """

    name: str
    shape: tuple[int, ...]
    stride: int = 1
    offset: int = 0

    @property
    def width(self) -> int:
        return max(1, math.prod(self.shape[1:]))

    @property
    def size(self) -> int:
        return self.before(math.prod(self.shape))

    def before(self, index: int) -> int:
        """How many of the piece's elements precede element `index` of the flattened parameter."""
        row, column = divmod(index, self.width)
        rows = len(range(self.offset, row, self.stride))
        return rows * self.width + (column if row % self.stride == self.offset else 0)

    def take(self, values: Tensor, origin: int) -> Tensor:
        """The piece's elements among `values`, a slice of the flattened parameter that starts at `origin`."""
        if self.stride == 1:
            return values
        taken = values.new_empty(self.before(origin + len(values)) - self.before(origin))
        for rows, packed in self._pairs(values, origin, taken):
            packed.copy_(rows)
        return taken

    def put(self, values: Tensor, origin: int, taken: Tensor) -> None:
        """The inverse of `take`."""
        for rows, packed in self._pairs(values, origin, taken):
            rows.copy_(packed)

    def _pairs(self, values: Tensor, origin: int, taken: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Matching views of both sides. A slice may begin and end in the middle of a row."""
        if self.stride == 1:
            yield values, taken
            return
        stop = origin + len(values)
        head = min(origin + -origin % self.width, stop)
        tail = max(stop - stop % self.width, head)
        for low, high, width in (
            (origin, head, head - origin),
            (head, tail, self.width),
            (tail, stop, stop - tail),
        ):
            packed = taken[self.before(low) - self.before(origin) : self.before(high) - self.before(origin)]
            if len(packed):
                first = (self.offset - low // self.width) % self.stride
                rows = values[low - origin : high - origin].view(-1, width)[first :: self.stride]
                yield rows, packed.view(-1, width)
