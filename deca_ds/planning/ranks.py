"""How a client's ranks hold the weights: what stays, what is gathered, and what reducing a gradient takes."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from deca_ds.algorithm.blocks import Block
from deca_ds.planning.anatomy import Anatomy
from deca_ds.sharding.base import Layout
from deca_ds.sharding.buckets import BUCKET_SIZE

#: DeepSpeed's own, in elements. Asking it would cost seconds.
ZERO3_DEFAULTS = {
    "stage3_prefetch_bucket_size": 5 * 10**7,
    "stage3_max_live_parameters": 10**9,
    "stage3_max_reuse_distance": 10**9,
}


class Gathered(NamedTuple):
    """Elements of whole weights beside the rank's own, at four points of a step."""

    forward_start: int
    forward_end: int
    backward_start: int
    backward_end: int


@dataclass(frozen=True)
class Ranks:
    count: int
    sharding: Literal["whole", "zero3", "fsdp2"]
    #: DeepSpeed's `zero_optimization`.
    zero: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def under_zero(cls, count: int, section: Mapping[str, Any]) -> Self:
        return cls(count, "zero3" if section.get("stage") == 3 else "whole", ZERO3_DEFAULTS | dict(section))

    def __str__(self) -> str:
        name = "FSDP2" if self.sharding == "fsdp2" else f"ZeRO-{self.zero.get('stage', 0)}"
        name = "unsharded" if self.sharding == "whole" and self.count == 1 else name
        offload = " with offload" * (self.offloads_state or self.offloads_weights)
        return f"{self.count} rank{'s' * (self.count > 1)}, {name}{offload}"

    @property
    def layout(self) -> Layout:
        return Layout("rows" if self.sharding == "fsdp2" else "elements", self.count)

    @property
    def offloads_state(self) -> bool:
        return self._offloads("offload_optimizer")

    @property
    def offloads_weights(self) -> bool:
        return self.sharding == "zero3" and self._offloads("offload_param")

    def held(self, shapes: Mapping[str, tuple[int, ...]]) -> int:
        """Weights of the first rank, which has the most."""
        layout = Layout("elements", 1) if self.sharding == "whole" else self.layout
        return sum(layout.span(shape, 0)[1] for shape in shapes.values())

    def share(self, block: Block) -> int:
        """The first rank's elements of the block."""
        return sum(self.layout.part(piece, 0)[1] for piece in block.pieces)

    def gathered(self, anatomy: Anatomy, names: Collection[str]) -> Gathered:
        """While `names` are trained."""
        if self.sharding == "fsdp2":
            # The root stays whole. One layer computes while the next arrives in a buffer and is copied out.
            root, layer = anatomy.unit_sizes
            return Gathered(root + max(root, 3 * layer), root + 3 * layer, root + 3 * layer, root + 3 * layer)
        if self.sharding == "whole" or (self.count == 1 and not self.offloads_weights):
            return Gathered(0, 0, 0, 0)
        reached, total, largest = (
            anatomy.reached(names),
            anatomy.size(anatomy.shapes),
            max(anatomy.sizes.values()),
        )
        kept = 0
        for size in reached:
            # A weight stays if its backward pass is near: past everything above it, and back.
            if 2 * kept < max(1, self.zero["stage3_max_reuse_distance"]):
                kept += size
        # Every module's call prefetches one more bucket, until the limit of live weights is passed.
        bucket, limit = self.zero["stage3_prefetch_bucket_size"], self.zero["stage3_max_live_parameters"]
        live = max(kept, largest, limit + bucket if bucket else 0)
        # A bucket arrives in one buffer, and is copied out of it.
        buffer = min(total, bucket + largest) if bucket and self.count > 1 else 0
        at_head = min(sum(reached), live)
        return Gathered(min(total, live) + buffer, at_head + buffer, at_head, reached[-1])

    def reducing(self, block: Block, itemsize: int, on_gpu: bool) -> int:
        """Bytes of the buffers through which the whole gradient becomes each rank's share."""
        taken = max((piece.size * itemsize for piece in block.pieces if piece.stride > 1), default=0)
        if self.sharding == "fsdp2":
            return sum(math.prod(piece.shape) for piece in block.pieces) * itemsize * 2 // self.count + taken
        if self.count == 1:
            return taken
        bucket = min(block.size, BUCKET_SIZE + max(piece.size for piece in block.pieces))
        # Over gloo a rank receives a whole bucket, and over NCCL just its share.
        return int(4 * bucket * (1 + (not on_gpu) + 1 / self.count))

    def _offloads(self, key: str) -> bool:
        return (self.zero.get(key) or {}).get("device") == "cpu"
