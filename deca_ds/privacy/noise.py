"""Gaussian noise, of which each client adds a share."""

import math

from torch import Tensor

from deca_ds.algorithm.tiles import tiles
from deca_ds.exchange.base import Exchange, Wrapper
from deca_ds.privacy.randomness import Secret

#: Steps of the fixed-point grid in one standard deviation of a client's share.
RESOLUTION = 2**10


def share_of(deviation: float, clients: int) -> float:
    """The others' shares alone must give the whole `deviation`, since a client knows its own."""
    return deviation / math.sqrt(max(1, clients - 1))


class Noised(Wrapper):
    """G = (sum over all clients of (their clipped gradients + their share of the noise)) / expected batch"""

    def __init__(self, inner: Exchange, share: float, batch: float) -> None:
        super().__init__(inner)
        self.weight = self.clients  # so that a rule's mean over the clients is their sum
        self._share, self._batch = share, batch

    def sum(self, values: Tensor, tally: Tensor | None = None) -> None:
        secret = Secret()
        for (tile,) in tiles(values):
            tile.add_(secret.normal(len(tile), tile.device), alpha=self._share)
        self.inner.sum(values, tally)
        values.div_(self._batch)
