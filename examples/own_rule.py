"""A rule of your own: Lion (Chen et al., 2023) on the clients' summed gradient.

    python examples/own_rule.py

Four clients, each with inputs from another quarter of the space, fit one function.
"""

from typing import ClassVar

import torch
from torch import nn

import deca_ds
from deca_ds.rules import ActiveBlock, Exchange, Rule


class Lion(Rule):
    buffers: ClassVar = {"m": "fp32"}
    lockstep = weighs_gradients = True

    def step(self, block: ActiveBlock, exchange: Exchange) -> None:
        block.weigh(exchange.weight / exchange.clients, clipped=True)
        exchange.sum(block.g)
        for rates, (x, g, m) in block.tiles(block.x, block.g, block.m):
            x -= rates.lr * m.lerp(g, 0.1).sign()
            m.lerp_(g, 0.01)


def client(model: nn.Module, world) -> None:
    optimizer = deca_ds.DECA(model, world=world, rule=Lion, lr=0.01, lr_schedule="linear", total_steps=200)
    draws = torch.Generator().manual_seed(world.client)
    for _ in range(200):
        loss(model, torch.rand(16, 1, generator=draws) + world.client - 2).backward()
        optimizer.step()
    optimizer.finish()


def loss(model: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(model(inputs), inputs.abs())


if __name__ == "__main__":
    torch.manual_seed(0)
    model, everywhere = (
        nn.Sequential(nn.Linear(1, 32), nn.ReLU(), nn.Linear(32, 1)),
        torch.linspace(-2, 2, 99)[:, None],
    )
    before = loss(model, everywhere).item()
    deca_ds.simulate(model, 4, client)
    print(f"loss on all clients' inputs: {before:.3f} -> {loss(model, everywhere).item():.3f}")
