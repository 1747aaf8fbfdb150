"""A rank's share of a block, as one flat run of elements."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from deca_ds.algorithm.blocks import Block
from deca_ds.algorithm.pieces import Piece
from deca_ds.algorithm.rounding import round_randomly
from deca_ds.errors import CheckpointError
from deca_ds.sharding.base import Layout, Shards
from deca_ds.sharding.common_ranges import Segment, arrange


class FlatBlock:
    """Moves this rank's elements of a block between the model and flat fp32 buffers."""

    def __init__(self, block: Block, shards: Shards, layouts: Sequence[Layout], device: torch.device) -> None:
        self.block = block
        self.shards = shards
        self.device = device
        self.segments, self.ranges = arrange(block.pieces, layouts, shards.layout, shards.rank)
        self.size = self.segments[-1].place.stop if self.segments else 0
        self._of_piece: dict[Piece, list[Segment]] = defaultdict(list)
        for segment in sorted(self.segments, key=lambda segment: segment.low):
            self._of_piece[segment.piece].append(segment)

    @property
    def itemsize(self) -> int:
        """Of the block's most precise weights."""
        return max(self.shards.read(name).itemsize for name in self.block.names)

    def zeros(self, dtype: torch.dtype = torch.float32, device: str | None = None) -> Tensor:
        return torch.zeros(self.size, dtype=dtype, device=device or self.device)

    def pairs(self, flat: Tensor, piece: Piece, values: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Matching views of a flat buffer and of this rank's `values` of a piece."""
        segments = self._of_piece[piece]
        for segment in segments:
            yield flat[segment.place], values[segment.low - segments[0].low : segment.high - segments[0].low]

    def load(self, dtype: torch.dtype = torch.float32, device: str | None = None) -> Tensor:
        flat = self.zeros(dtype, device)
        for piece in self.block.pieces:
            for target, source in self.pairs(flat, piece, self.shards.load(piece)):
                target.copy_(source)
        return flat

    def load_compact(self, device: str | None = None) -> Tensor:
        """An exact copy in the model's own dtype."""
        dtypes = {self.shards.read(name).dtype for name in self.block.names}
        return self.load(dtypes.pop() if len(dtypes) == 1 else torch.float32, device)

    def store(self, flat: Tensor, rounding_key: str | None = None) -> None:
        """Write `flat` into the model, rounding to nearest or, given a key, without bias."""
        values = {}
        for piece in self.block.pieces:
            views = [flat[segment.place] for segment in self._of_piece[piece]] or [flat[:0]]
            values[piece] = views[0] if len(views) == 1 else torch.cat(views)
            if rounding_key is not None:
                dtype = self.shards.read(piece.name).dtype
                start, _ = self.shards.layout.part(piece, self.shards.rank)
                values[piece] = round_randomly(values[piece], dtype, f"{rounding_key}:{piece.name}", start)
        self.shards.store(values)

    def export(self, kind: str, flat: Tensor) -> dict[str, Tensor]:
        """Slices of `flat` under keys that mean the same for any sharding."""
        return {f"{_prefix(kind, s.piece)}{s.low}": flat[s.place] for s in self.segments}

    def restore(self, kind: str, flat: Tensor, slices: Mapping[str, Tensor]) -> Tensor:
        """Fill `flat` from what any number of ranks exported."""
        for segment in self.segments:
            prefix, missing = _prefix(kind, segment.piece), segment.high - segment.low
            for key, saved in slices.items():
                if key.startswith(prefix):
                    origin = int(key.removeprefix(prefix))
                    low, high = max(origin, segment.low), min(origin + len(saved), segment.high)
                    if low < high:
                        flat[segment.place][low - segment.low : high - segment.low] = saved[
                            low - origin : high - origin
                        ]
                        missing -= high - low
            if missing:
                raise CheckpointError(
                    f"the optimizer state does not cover this rank's {kind} of {segment.piece.name}; load each "
                    "rank's own state, or the 'slices' of all the client's ranks merged"
                )
        return flat


def _prefix(kind: str, piece: Piece) -> str:
    return f"{kind}/{piece.name}/{piece.offset}/"
