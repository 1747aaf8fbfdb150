"""What a rule declares, and what it is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from deca_ds.algorithm.schedule import Position
from deca_ds.algorithm.tiles import tiles
from deca_ds.config import DecaConfig, Weighting
from deca_ds.exchange.base import Exchange
from deca_ds.sharding.state import Buffers


class Rates(NamedTuple):
    """A parameter group's settings at one step."""

    #: After a sum, a number on the device.
    lr: Any
    betas: tuple[float, float]
    eps: float
    weight_decay: float


@dataclass
class ActiveBlock:
    """This rank's elements of the active block at one step, as flat tensors. Numbers are tensors on the same
    device, so that no step waits for a GPU."""

    #: The fp32 weights, and this client's gradient. A rule may use `g` as scratch space.
    x: Tensor
    g: Tensor
    #: The rule's own, which are also attributes: `block.m`.
    buffers: Mapping[str, Tensor]
    #: The elements, cut wherever the parameter group changes.
    groups: Sequence[tuple[slice, Rates]]
    position: Position
    #: Adam's steps in this visit so far.
    taken: Tensor
    #: 1 if `g` is not finite, and Adam must leave it out. After a sum, 1 if that goes for all clients.
    skip: Tensor
    #: What `g` has yet to be divided by: the loss scale, and its excess over 'max_grad_norm'.
    loss_scale: float
    excess: Tensor | None
    #: Sums over this client's ranks.
    total: Callable[[Tensor], Tensor]
    #: Only under `exact`. Their gradient is the end of `g`, beyond the block's elements.
    adapters: "ActiveBlock | None" = None
    #: Of this rank's part of Adam's step, if it was measured.
    squared_move: Tensor | None = None

    def __getattr__(self, name: str) -> Tensor:
        if name not in self.buffers:
            raise AttributeError(f"the block has no buffer '{name}'; declare it in the rule's `buffers`")
        return self.buffers[name]

    def tiles(self, *buffers: Tensor) -> Iterator[tuple[Rates, tuple[Tensor, ...]]]:
        """Matching parts that stay in the processor's cache, each with its group's rates."""
        for at, rates in self.groups:
            for parts in tiles(*(buffer[at] for buffer in buffers)):
                yield rates, parts

    def weigh(self, weight: float, *, clipped: bool) -> None:
        """Make `g` fit to send: unscaled, times `weight`, and zero if it is to be left out."""
        excess = self.excess if clipped and self.excess is not None else torch.ones_like(self.skip)
        factor = torch.where(self.skip.bool(), 0, 1 / (excess * self.loss_scale / weight))
        if self.g.is_cpu and not self.skip:
            self.g.mul_(factor)
        else:
            for (g,) in tiles(self.g):
                g.mul_(factor).nan_to_num_(0, 0, 0)
        self.loss_scale, self.excess = 1.0, None

    def clip(self, max_norm: float) -> None:
        """Let Adam clip `g` as it is now, alike on all clients that have the same."""
        if max_norm:
            # In fp64, so that how a client shards the block does not show in the fp32 result.
            squares = [torch.linalg.vector_norm(g, dtype=torch.float64).square() for (g,) in tiles(self.g)]
            self.excess = excess_over(max_norm, self.total(torch.stack(squares).sum()).sqrt().float())


def excess_over(max_norm: float, norm: Tensor) -> Tensor | None:
    return ((norm + 1e-6) / max_norm).clamp(min=1) if max_norm else None


class Rule(ABC):
    """One inner step. Allocation, checkpoints, catching up and `deca-ds plan` follow from the declarations.

    `step` may run on another thread or stream, beside the next forward pass, and keeps no state but the buffers.
    """

    #: They start anew at each visit.
    buffers: ClassVar[Buffers] = {"m": "fp32", "v": "fp32"}
    #: Whether all clients take the same step, from one `exchange.sum` that comes before any change of their state.
    lockstep: ClassVar[bool] = False
    #: Whether it applies `exchange.weight` to the gradient. Otherwise clients mix in a lighter neighbour less.
    weighs_gradients = False
    #: Inner steps from one `exchange.mix` of the weights, or of another buffer, to the next; 0 for never.
    weights_every = others_every = 0

    def __init__(self, config: DecaConfig) -> None:
        self.config = config

    @property
    def weighting(self) -> Weighting:
        """The default. Without a weight on each gradient, a light client would be a bottleneck of the graph."""
        return "examples" if self.weighs_gradients else "equal"

    @abstractmethod
    def step(self, block: ActiveBlock, exchange: Exchange) -> None: ...
