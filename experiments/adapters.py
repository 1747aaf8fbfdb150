"""The baselines that train few parameters. Their products run on the fast step's kernels, which peft's do not."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from deca_ds.algorithm.blocks import find_layers
from deca_ds.fast.layers import leaf
from deca_ds.transport.base import Peer, Stamp
from deca_ds.world import World

RANK, LORA_SCALE, BOTTLENECK = 8, 2.0, 16
#: Keeps DeCAF's messages apart from the optimizer's.
_PHASE = 99


class Branch(nn.Module):
    """A frozen linear layer and a narrow trained branch, which starts by adding nothing."""

    def __init__(self, base: nn.Linear, inputs: int, width: int, bias: bool) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(inputs, width, bias, dtype=base.weight.dtype)
        self.up = nn.Linear(width, base.out_features, bias, dtype=base.weight.dtype)
        for parameter in self.up.parameters():
            nn.init.zeros_(parameter)


class LoRA(Branch):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__(base, base.in_features, RANK, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return leaf(self.base, x).add(leaf(self.up, leaf(self.down, x)), alpha=LORA_SCALE)


class Adapter(Branch):
    """Houlsby's bottleneck."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__(base, base.out_features, BOTTLENECK, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        y = leaf(self.base, x)
        return y + leaf(self.up, nn.functional.gelu(leaf(self.down, y)))


def add_lora(model: nn.Module) -> None:
    """To every linear map of every layer."""
    for part, names in _frozen_parts(model):
        for name in names:
            setattr(part, name, LoRA(getattr(part, name)))


def add_adapters(model: nn.Module) -> None:
    """After each layer's attention and after its MLP."""
    for part, names in _frozen_parts(model):
        setattr(part, names[-1], Adapter(getattr(part, names[-1])))


def _frozen_parts(model: nn.Module) -> Iterator[tuple[nn.Module, list[str]]]:
    model.requires_grad_(False)
    for layer in list(find_layers(model)):
        for part in model.get_submodule(layer).children():
            if names := [name for name, child in part.named_children() if isinstance(child, nn.Linear)]:
                yield part, names


@torch.no_grad()
def mix_products(model: nn.Module, world: World, weights: dict[int, float], step: int) -> dict[str, Tensor]:
    """DeCAF: the LoRA factors of sum of weights[j] * up[j] @ down[j], cut to LoRA's rank. Collective."""
    factors = {name: p for name, p in model.named_parameters() if p.requires_grad}
    own = nn.utils.parameters_to_vector(factors.values())
    inbox = {Peer(j, 0): torch.empty_like(own) for j in weights if j != world.client}
    world.transport.post(Stamp(0, 0, step, _PHASE), dict.fromkeys(inbox, own), inbox).wait()
    everyone = torch.stack([inbox.get(Peer(j, 0), own) for j in sorted(weights)])
    parts = everyone.split([p.numel() for p in factors.values()], dim=1)
    stacks = [part.unflatten(1, p.shape) for part, p in zip(parts, factors.values(), strict=True)]
    shares = torch.tensor([weights[j] for j in sorted(weights)])
    mixed = [
        x for down, up in zip(stacks[::2], stacks[1::2], strict=True) for x in refactor(down, up, shares)
    ]
    return dict(zip(factors, mixed, strict=True))


def refactor(downs: Tensor, ups: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The truncated SVD of sum of shares[j] * ups[j] @ downs[j], as (down, up), without forming that sum."""
    rank, shares = downs.shape[1], shares[:, None, None]
    left, left_core = torch.linalg.qr((ups * shares).mT.flatten(0, 1).T)
    right, right_core = torch.linalg.qr(downs.flatten(0, 1).T)
    u, values, vt = torch.linalg.svd(left_core @ right_core.T, full_matrices=False)
    root = values[:rank].sqrt()
    down, up = root[:, None] * vt[:rank] @ right.T, left @ u[:, :rank] * root
    # Factors are free up to a rotation. The one nearest to the old factors keeps Adam's moments meaningful.
    a, _, b = torch.linalg.svd((downs * shares).sum(0) @ down.T)
    return a @ b @ down, up @ (a @ b).T
