"""Exact agreement: every client takes Adam's step on the sum of all gradients.

`g` is the gradient of the active block, and of the adapters through which all layers learn meanwhile.
"""

from deca_ds.exchange.base import Exchange
from deca_ds.rules.adam import adam
from deca_ds.rules.base import ActiveBlock, Rule


class Exact(Rule):
    lockstep = True
    weighs_gradients = True

    def step(self, block: ActiveBlock, exchange: Exchange) -> None:
        block.weigh(exchange.weight / exchange.clients, clipped=False)
        exchange.sum(block.g)  # G = sum over all clients of weight[i] * g[i]
        block.clip(self.config.max_grad_norm)
        adam(block)  # x = Adam's step on G
