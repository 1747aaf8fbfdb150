"""Gradient tracking: clients gossip their gradients too, each with a correction towards the clients' mean."""

from typing import ClassVar

import torch

from deca_ds.config import DecaConfig
from deca_ds.exchange.base import Exchange
from deca_ds.rules.adam import adam
from deca_ds.rules.base import ActiveBlock, Rule
from deca_ds.sharding.state import Buffers

#: What a correction loses at each exchange. The clients' corrections must add up to zero, and a lost message or
#: neighbour upsets that; this lets the error fade.
LEAK = 0.05


class Tracking(Rule):
    buffers: ClassVar[Buffers] = {"m": "fp32", "v": "fp32", "c": "gradient"}

    def __init__(self, config: DecaConfig) -> None:
        super().__init__(config)
        self.others_every = config.gossip_every
        # Clients stay so close that, with a closing average, every second step is enough for the weights.
        self.weights_every = max(config.gossip_every, 2 if config.closing_average else 1)
        # Between exchanges, a client's own Adam would undo the weight.
        self.weighs_gradients = config.gossip_every == 1

    def step(self, block: ActiveBlock, exchange: Exchange) -> None:
        block.weigh(exchange.weight if self.weighs_gradients else 1.0, clipped=True)
        y, c = block.g.add_(block.c), block.c  # y = g + c
        for at, pull in exchange.pulls(y, self.others_every):  # pull = sum over j of w[i][j] * (y[j] - y[i])
            y[at] += pull  # z = y + pull
            torch.mul(pull.add_(c[at]), 1 - LEAK, out=c[at])  # c = 0.95 * (c + pull)
        adam(block)  # x' = Adam's step on z
        exchange.mix(block.x, self.weights_every)  # x+ = sum over j of w[i][j] * x'[j]
