"""Arranges a rank's share of a block so that what goes to one rank of a neighbour is contiguous.

Clients may shard differently. A common range is a set of elements that, in every client, one rank holds whole.
When all clients shard alike, each rank has a single one.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from deca_ds.algorithm.pieces import Piece
from deca_ds.sharding.base import Layout


class Segment(NamedTuple):
    """Elements `low:high` of a piece, and their place in the rank's flat buffers."""

    piece: Piece
    low: int
    high: int
    place: slice


class CommonRange(NamedTuple):
    holders: dict[Layout, int]  # the rank that holds it under each layout
    place: slice

    def shifted(self, by: int) -> "CommonRange":
        return self._replace(place=slice(self.place.start + by, self.place.stop + by))

    def chunks(self, size: int) -> list[slice]:
        start, stop = self.place.start, self.place.stop
        return [slice(low, min(low + size, stop)) for low in range(start, stop, size)]


def arrange(
    pieces: Sequence[Piece], layouts: Iterable[Layout], mine: Layout, rank: int
) -> tuple[list[Segment], list[CommonRange]]:
    """This rank's segments and ranges, in an order that all ranks share."""
    kinds = sorted(set(layouts))
    found = defaultdict(list)
    for piece in pieces:
        for holders, low, high in _cut(piece, kinds):
            if holders[kinds.index(mine)] == rank:
                found[holders].append((piece, low, high))
    segments, ranges, filled = [], [], 0
    for holders in sorted(found):
        start = filled
        for piece, low, high in found[holders]:
            segments.append(Segment(piece, low, high, slice(filled, filled + high - low)))
            filled += high - low
        ranges.append(CommonRange(dict(zip(kinds, holders, strict=True)), slice(start, filled)))
    return segments, ranges


def _cut(piece: Piece, layouts: list[Layout]) -> Iterator[tuple[tuple[int, ...], int, int]]:
    ends = [[layout.part(piece, rank)[1] for rank in range(layout.ranks)] for layout in layouts]
    for low, high in pairwise(sorted({0}.union(*ends))):
        yield tuple(sum(end <= low for end in row) for row in ends), low, high
