"""All adapters of a model. Every rank holds their factors whole, in two flat tensors."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from deca_ds.adapters.adapter import Adapter, adapters_in, extend_zero_grad, is_transposed
from deca_ds.algorithm.blocks import Block, enclosing, find_layers
from deca_ds.algorithm.pieces import Piece
from deca_ds.model_status import status_of
from deca_ds.sharding.base import Shards
from deca_ds.sharding.replicated import Replicated

#: The names of the flat tensors: of the input factors, and of the output factors.
A, B = "adapters_a", "adapters_b"
#: By the name of a weight, its layer's numbers of inputs and of outputs.
type Sizes = dict[str, tuple[int, int]]


def adaptable(model: nn.Module, shapes: Mapping[str, tuple[int, ...]], rank: int, depth: float = 1) -> Sizes:
    """Of the trained parameters in `shapes`, the linear weights that are larger than their adapter, within the top
    `depth` of the layers."""
    if not rank or hasattr(model, "peft_config"):
        return {}
    trained = set(map(partial(enclosing, modules=set(find_layers(model))), shapes))
    stack = [layer for layer in find_layers(model) if layer in trained]
    layers, found = set(stack[int((1 - depth) * len(stack) + 1e-9) :]), {}
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    for name, shape in shapes.items():
        path, _, own = name.rpartition(".")
        if own != "weight" or len(shape) != 2 or not enclosing(name, layers):
            continue
        module = model.get_submodule(path)
        linear = type(module).forward is nn.Linear.forward or is_transposed(module)
        if linear and uses[id(module.weight)] == 1 and rank * sum(shape) < math.prod(shape):
            found[name] = (shape[0], shape[1]) if is_transposed(module) else (shape[1], shape[0])
    return found


def factor_block(sizes: Sizes, rank: int) -> Block:
    totals = (rank * sum(size[side] for size in sizes.values()) for side in (0, 1))
    return Block(tuple(Piece(name, (total,)) for name, total in zip((A, B), totals, strict=True)))


class Factors(Replicated):
    """Attaches the adapters. B starts at zero, and A uniform with the variance 1 / (3 inputs)."""

    def __init__(self, shards: Shards, sizes: Sizes, rank: int, seed: int) -> None:
        self.block, self.cut = factor_block(sizes, rank), shards.cut
        #: For each flat tensor, where each weight's factor lies in it.
        self.places: dict[str, dict[str, tuple[int, int]]] = {}
        for side, flat in enumerate((A, B)):
            ends = accumulate((rank * size[side] for size in sizes.values()), initial=0)
            self.places[flat] = dict(zip(sizes, pairwise(ends), strict=True))
        dtype, generator = shards.read(next(iter(sizes))).dtype, torch.Generator().manual_seed(seed)
        zeros = {p.name: torch.zeros(p.shape, dtype=dtype, device=shards.device) for p in self.block.pieces}
        super().__init__(nn.ParameterDict(zeros), shards.rank, shards.layout.ranks)
        self.adapters: list[Adapter] = []
        for name, (inputs, _) in sizes.items():
            # Through `data`, so that each has a version of its own, and can take a gradient.
            a, b = (self.parameters[f].data[slice(*self.places[f][name])].view(rank, -1).data for f in (A, B))
            a.copy_(
                (2 * torch.rand(a.shape, generator=generator, dtype=torch.float32, device="cpu") - 1)
                / inputs**0.5
            )
            module = shards.model.get_submodule(name.rpartition(".")[0])
            self.adapters.append(Adapter(module, name, a.requires_grad_(), b.requires_grad_()))
        extend_zero_grad(shards.model)

    def gradients(self, pieces: Sequence[Piece]) -> Iterator[tuple[Piece, Tensor]]:
        for flat, factors in (
            (A, [each.a for each in self.adapters]),
            (B, [each.b for each in self.adapters]),
        ):
            parts = [(torch.zeros_like(x) if x.grad is None else x.grad).view(-1) for x in factors]
            self.parameters[flat].grad = torch.cat(parts)
            for factor in factors:
                factor.grad = None
        return super().gradients(pieces)


def merge(shards: Shards, stored: Callable[[str], None] = lambda name: None) -> None:
    """Add each adapter to its weight, shard by shard, and switch it off. Collective within the client."""
    for name, adapter in adapters_in(shards.model).items():
        if not adapter.merged and adapter.b.any():
            shards.write({name: adapter.added_to(shards.read(name), shards.span(name)[0])})
            status_of(shards.model).changed([name])
            stored(name)
        adapter.merged = True


def remove(model: nn.Module) -> None:
    for name, adapter in adapters_in(model).items():
        adapter.remove(model.get_submodule(name.rpartition(".")[0]))
    vars(model).pop("zero_grad", None)
