"""Readings of the paper's consensus step that the package does not offer, each as a rule."""

from typing import ClassVar

import torch
from torch import Tensor

from deca_ds.rules import ActiveBlock, Exchange, Gossip, adam, adam_move


class UnitNorm(Gossip):
    """BMA on h = x+ - x, scaled to norm 1."""

    def step(self, block: ActiveBlock, exchange: Exchange) -> None:
        adam(block)
        if exchange.mix(block.x, moved=block.g):
            h, (b1, b2) = self.signal(block, block.g), self.config.consensus_betas
            h /= h.norm().clamp(min=torch.finfo().tiny)
            block.m.lerp_(h, 1 - b1)
            block.v.lerp_(h * h, 1 - b2)

    def signal(self, block: ActiveBlock, pull: Tensor) -> Tensor:
        for rates, (h, m, v) in block.tiles(pull, block.m, block.v):
            adam_move(m, v, rates, block.taken, onto=h)
        return pull


class LocalMinusAggregated(UnitNorm):
    """The same on h = x' - x+."""

    def signal(self, block: ActiveBlock, pull: Tensor) -> Tensor:
        return -pull


class GradientUnits(Gossip):
    """h = (x' - x+) / lr, at most one step, times Adam's denominator; it is added to the first moment."""

    def step(self, block: ActiveBlock, exchange: Exchange) -> None:
        adam(block)
        if exchange.mix(block.x, moved=block.g):
            for rates, (pull, m, v) in block.tiles(block.g, block.m, block.v):
                denominator = (v / (1 - rates.betas[1] ** float(block.taken))).sqrt_().add_(rates.eps)
                m.addcmul_(
                    pull.div_(-rates.lr).clamp_(-1, 1), denominator, value=1 - self.config.consensus_betas[0]
                )


class ExactDiffusion(Gossip):
    """Half of each pull is applied, and is added again to every later step of the visit."""

    buffers: ClassVar = {"m": "fp32", "v": "fp32", "drift": "fp32"}

    def step(self, block: ActiveBlock, exchange: Exchange) -> None:
        adam(block)
        block.x += block.drift
        for at, pull in exchange.pulls(block.x):
            block.x[at] += pull / 2
            block.drift[at] += pull / 2
