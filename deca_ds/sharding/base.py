"""The contract between the optimizer and a way of spreading a model over a client's ranks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from deca_ds.algorithm.pieces import Piece
from deca_ds.algorithm.tiles import sum_of_bits
from deca_ds.sharding.gathering import all_gather


class Layout(NamedTuple):
    """Equal contiguous slices of every parameter, cut between any two elements or only between rows."""

    cut: Literal["elements", "rows"]
    ranks: int

    def span(self, shape: tuple[int, ...], rank: int) -> tuple[int, int]:
        size = math.prod(shape)
        unit = max(1, math.prod(shape[1:])) if self.cut == "rows" else 1
        length = -(-size // unit // self.ranks) * unit
        return min(rank * length, size), min((rank + 1) * length, size)

    def part(self, piece: Piece, rank: int) -> tuple[int, int]:
        """The range of the piece's elements that `rank` holds."""
        start, stop = self.span(piece.shape, rank)
        return piece.before(start), piece.before(stop)


class Shards(ABC):
    """This rank's slices of a model. A client's ranks are torch's default process group.

    Every method but `span`, `read` and `load` may be collective within the client.
    """

    cut: Literal["elements", "rows"] = "elements"
    #: Whether other clients read the same memory, for the parameters that they have `agreed` on.
    shared = False

    def __init__(self, model: nn.Module, rank: int, ranks: int) -> None:
        self.model = model
        self.rank = rank
        self.layout = Layout(self.cut, ranks)
        self.parameters = dict(model.named_parameters())
        self.shapes = {name: self._shape(parameter) for name, parameter in self.parameters.items()}

    def _shape(self, parameter: nn.Parameter) -> tuple[int, ...]:
        return tuple(parameter.shape)

    @property
    def device(self) -> torch.device:
        """Where the model computes."""
        return next(iter(self.parameters.values())).device

    def weight_bytes(self) -> int:
        """What the weights take on this rank's device."""
        return sum(own.nbytes for own in map(self.read, self.parameters) if own.device == self.device)

    def span(self, name: str) -> tuple[int, int]:
        return self.layout.span(self.shapes[name], self.rank)

    @abstractmethod
    def read(self, name: str) -> Tensor:
        """A view of this rank's slice of the flattened parameter."""

    def load(self, piece: Piece) -> Tensor:
        """This rank's elements of the piece; may be a view."""
        return piece.take(self.read(piece.name), self.span(piece.name)[0])

    def store(self, values: Mapping[Piece, Tensor]) -> None:
        """The inverse of `load`. The next forward pass sees every rank's values."""
        for piece, taken in values.items():
            piece.put(self.read(piece.name), self.span(piece.name)[0], taken)

    def write(self, slices: Mapping[str, Tensor]) -> None:
        """The inverse of `read`."""
        self.store({Piece(name, self.shapes[name]): values for name, values in slices.items()})

    def full(self, name: str) -> Tensor:
        """The whole parameter."""
        shape, mine = self.shapes[name], self.read(name).to(self.device)
        if self.layout.ranks == 1:
            return mine.view(shape)
        length = self.layout.span(shape, 0)[1]
        whole = mine.new_empty(self.layout.ranks * length)
        all_gather(whole, nn.functional.pad(mine, (0, length - len(mine))))
        return whole[: math.prod(shape)].view(shape)

    def checksums(self) -> list[int]:
        """A number for each parameter that depends on its bits and not on the sharding."""
        sums = torch.stack([sum_of_bits(self.read(name)) for name in self.parameters])
        return self.total(sums).tolist()

    @abstractmethod
    def gradients(self, pieces: Sequence[Piece]) -> Iterator[tuple[Piece, Tensor]]:
        """This rank's elements of the client's mean gradient, clearing `.grad`. May leave out zeros."""

    def end_backward(self) -> None:  # noqa: B027
        """In place of `gradients`."""

    def computing(self, name: str) -> Tensor | None:
        """The tensor that gets the parameter's whole gradient on this rank, after a forward pass."""
        return self.parameters[name]

    def train_only(self, names: Collection[str]) -> None:
        for name, parameter in self.parameters.items():
            parameter.requires_grad_(name in names)
            parameter.grad = None

    def gate(self, layer: nn.Module) -> nn.Module:
        """The module before whose forward pass new weights of `layer` must be stored."""
        return layer

    def agreed(self, names: Collection[str]) -> None:  # noqa: B027
        """Note that all clients now hold the same values of these parameters."""

    def total(self, values: Tensor) -> Tensor:
        """The sum over the client's ranks."""
        if self.layout.ranks == 1:
            return values
        summed = values.to(self.device)
        dist.all_reduce(summed)
        return summed.to(values.device)


@cache
def group_beside(world: Any) -> Any:
    """The client's ranks once more, for host tensors on another thread. The first call is collective."""
    return dist.new_group(backend="gloo")
