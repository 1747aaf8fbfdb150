"""A rank's share of the active block: the only place where fp32 weights, moments and gradients exist."""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor

from deca_ds.sharding.buckets import reduce_gradients
from deca_ds.sharding.flat_block import FlatBlock

#: What a buffer holds when a visit begins: zeros in fp32, zeros as precise as gradients, or the block's weights.
#: "own" is zeros in fp32 too, for what tells of this client's data and is never given to another.
type Kind = Literal["fp32", "gradient", "weights", "own"]
#: By name, those beside the master weights and the gradient.
type Buffers = Mapping[str, Kind]


def state_bytes(buffers: Buffers, itemsize: int) -> int:
    """For each element of a block whose weights have `itemsize` bytes."""
    return 8 + sum(4 if kind in ("fp32", "own") else itemsize for kind in buffers.values())


def gradient_dtype(itemsize: int) -> torch.dtype:
    """In which gradients are sent and corrected: as precise as backward made them, and with fp32's range."""
    return torch.bfloat16 if itemsize == 2 else torch.float32


def make_buffers(flat: FlatBlock, buffers: Buffers, device: str | None = None) -> dict[str, Tensor]:
    """The master weights and `buffers`, as a visit begins."""
    dtypes = {"fp32": torch.float32, "own": torch.float32, "gradient": gradient_dtype(flat.itemsize)}
    return {"x": flat.load(device=device)} | {
        name: flat.load_compact(device) if kind == "weights" else flat.zeros(dtypes[kind], device)
        for name, kind in buffers.items()
    }


class BlockState:
    """Buffers that live for one visit of one block. The adapters have such a state too, which outlives the visits."""

    def __init__(self, flat: FlatBlock, buffers: Buffers, adapters: "BlockState | None" = None) -> None:
        self.flat, self.adapters, self.ranges = flat, adapters, flat.ranges
        #: All that checkpoints hold, and of those, what a site that catches up fetches.
        self.lasting = make_buffers(flat, buffers)
        self.lent = [values for name, values in self.lasting.items() if buffers.get(name) != "own"]
        self._own = [self.lasting[name] for name, kind in buffers.items() if kind == "own"]
        self.master = self.lasting["x"]
        #: The block's, and behind it the adapters', so that one sum takes both. `ranges` are of this.
        self.gradient: Tensor = self.master.new_zeros(flat.size + (adapters.flat.size if adapters else 0))
        if adapters:
            adapters.gradient = self.gradient[flat.size :]
            self.ranges = flat.ranges + [common.shifted(flat.size) for common in adapters.ranges]
        self.has_gradient = False
        self.wire_dtype = gradient_dtype(flat.itemsize)
        #: Adam steps in this visit, less those skipped. On the device, so that skipping needs no host sync.
        self.taken = torch.zeros((), device=flat.device)
        #: A staggered pull that has arrived and waits for the next step, with the elements that it is for.
        self.late: list[tuple[slice, Tensor]] = []

    def add_gradients(self, given: dict[str, Tensor] | None = None) -> None:
        """Move the model's gradients into the flat one, or else the sum of the ranks' `given` whole ones."""
        flat, fresh = self.flat, not self.has_gradient
        if self.adapters:
            self.adapters.has_gradient = self.has_gradient
            self.adapters.add_gradients(given)
        absent, pieces = set(flat.block.pieces), flat.block.pieces
        found = (
            flat.shards.gradients(pieces) if given is None else reduce_gradients(flat.shards, pieces, given)
        )
        for piece, values in found:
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

    def forget_own(self) -> None:
        for values in self._own:
            values.zero_()

    def masters(self, out: Tensor | None = None) -> Tensor:
        """A copy of the block's and the adapters' weights, laid out as the gradient is."""
        return torch.cat([state.master for state in (self, self.adapters) if state], out=out)

    def adopt_weights(self) -> None:
        """Take over weights that were loaded into the model, keeping the extra precision of the others."""
        for piece in self.flat.block.pieces:
            for master, weights in self.flat.pairs(self.master, piece, self.flat.shards.load(piece)):
                loaded = weights.to(master.device)
                torch.where(master.to(loaded.dtype) == loaded, master, loaded.float(), out=master)
