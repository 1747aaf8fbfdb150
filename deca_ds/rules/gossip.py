"""Each client takes Adam's step on its own gradient, and mixes its weights with its neighbours'."""

from deca_ds.config import DecaConfig
from deca_ds.exchange.base import Exchange
from deca_ds.rules.adam import adam
from deca_ds.rules.base import ActiveBlock, Rule


class Gossip(Rule):
    def __init__(self, config: DecaConfig) -> None:
        super().__init__(config)
        self.weights_every = config.gossip_every

    def step(self, block: ActiveBlock, exchange: Exchange) -> None:
        adam(block)
        if exchange.clients > 1:
            exchange.mix(block.x, self.weights_every)  # x+ = sum over j of w[i][j] * x'[j]
