"""DECA as published: Yuan, Li, Wang, Sun, Zhang, Han, Luo and Li, arXiv 2606.03209."""

from deca_ds.exchange.base import Exchange
from deca_ds.rules.adam import adam, adam_move
from deca_ds.rules.base import ActiveBlock
from deca_ds.rules.gossip import Gossip


class Paper(Gossip):
    """Block-wise Adam, gossip, and the block-wise moment approximation (BMA)."""

    def step(self, block: ActiveBlock, exchange: Exchange) -> None:
        b1, b2 = self.config.consensus_betas
        # m' = a1*m + (1-a1)*g        v' = a2*v + (1-a2)*g*g
        # x' = x - lr * (m' / (1 - a1^(r+1))) / (sqrt(v' / (1 - a2^(r+1))) + eps)
        adam(block)
        # x+ = sum over j of w[i][j] * x'[j]. Adam has used g up, so its memory takes x+ - x'.
        if exchange.mix(block.x, self.weights_every, moved=block.g):
            for rates, (moved, m, v) in block.tiles(block.g, block.m, block.v):
                h = adam_move(m, v, rates, block.taken, onto=moved)  # h = x+ - x, the consensus signal
                m.lerp_(h, 1 - b1)  # m = b1*m' + (1-b1)*h
                v.mul_(b2).addcmul_(h, h, value=1 - b2)  # v = b2*v' + (1-b2)*h*h
