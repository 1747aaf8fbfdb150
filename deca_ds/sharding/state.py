"""A rank's share of the active block: the only place where fp32 weights, moments and gradients exist."""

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

    def zeros(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(self.size, dtype=dtype, device=self.device)

    def pairs(self, flat: Tensor, piece: Piece, values: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Matching views of a flat buffer and of this rank's `values` of a piece."""
        segments = self._of_piece[piece]
        for segment in segments:
            yield flat[segment.place], values[segment.low - segments[0].low : segment.high - segments[0].low]

    def load(self, dtype: torch.dtype = torch.float32, device: str | None = None) -> Tensor:
        flat = torch.zeros(self.size, dtype=dtype, device=device or self.device)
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


def gradient_dtype(itemsize: int) -> torch.dtype:
    """In which gradients are sent and corrected: as precise as backward made them, and with fp32's range."""
    return torch.bfloat16 if itemsize == 2 else torch.float32


class BlockState:
    """Buffers that live for one visit of one block."""

    def __init__(self, flat: FlatBlock, *, keep_start: bool, keep_residual: bool, tracks: bool) -> None:
        self.flat = flat
        self.master = flat.load()
        self.exp_avg, self.exp_avg_sq = flat.zeros(), flat.zeros()
        #: The gradient until Adam has run, then scratch space for gossip.
        self.gradient = flat.zeros()
        self.has_gradient = False
        #: Adam steps in this visit, less those skipped. On the device, so that skipping needs no host sync.
        self.taken = torch.zeros((), device=flat.device)
        #: The weights that all clients began the visit with. Compression codes differences from them.
        self.start = flat.load_compact() if keep_start else None
        #: What compressed messages have left unsaid so far (error feedback).
        self.residual = flat.zeros() if keep_residual else None
        #: What gradient tracking adds to this client's gradient to make it the clients' mean.
        self.correction = flat.zeros(gradient_dtype(flat.itemsize)) if tracks else None
        #: A staggered pull that has arrived and waits for the next step, with the elements that it is for.
        self.late: list[tuple[slice, Tensor]] = []

    def part(self, at: slice) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Views of the master weights, the gradient and both moments."""
        return self.master[at], self.gradient[at], self.exp_avg[at], self.exp_avg_sq[at]

    def add_gradients(self) -> None:
        """Move the model's gradients into the flat one."""
        flat, fresh = self.flat, not self.has_gradient
        absent = set(flat.block.pieces)
        for piece, values in flat.shards.gradients(flat.block.pieces):
            absent.remove(piece)
            for target, source in flat.pairs(self.gradient, piece, values):
                if fresh:
                    target.copy_(source)
                else:
                    target.add_(source.to(target.device))
        for segment in flat.segments:
            if fresh and segment.piece in absent:
                self.gradient[segment.place] = 0
        self.has_gradient = True

    def apply_late(self) -> None:
        while self.late:
            elements, pull = self.late.pop()
            self.master[elements] += pull

    def adopt_weights(self) -> None:
        """Take over weights that were loaded into the model, keeping the extra precision of the others."""
        for piece in self.flat.block.pieces:
            for master, weights in self.flat.pairs(self.master, piece, self.flat.shards.load(piece)):
                loaded = weights.to(master.device)
                torch.where(master.to(loaded.dtype) == loaded, master, loaded.float(), out=master)

    def lasting(self) -> dict[str, Tensor]:
        """The buffers that a checkpoint must hold."""
        kinds = ("master", "exp_avg", "exp_avg_sq", "start", "residual", "correction")
        buffers = {kind: getattr(self, kind) for kind in kinds if getattr(self, kind) is not None}
        if self.late:
            buffers["late"] = self.flat.zeros()
            for elements, pull in self.late:
                buffers["late"][elements] = pull
        return buffers
