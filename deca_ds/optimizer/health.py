"""The figures that show whether training is well. Keeping them never makes the host wait for a GPU."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from deca_ds.algorithm.lapses import Lapses
from deca_ds.algorithm.tiles import squared_norm
from deca_ds.exchange.network import Network
from deca_ds.sharding.base import Shards


class Health:
    def __init__(self, shards: Shards, network: Network) -> None:
        self._shards, self._network = shards, network
        #: Of the client's gradient at the last step, and of this rank's part of a recent step of Adam.
        self.grad_norm, self.squared_move, self._move, self._pull = torch.zeros(4, device=network.device)
        self._gradients = Lapses(
            "steps whose gradient",
            "has had no finite gradient for {} steps; lower the learning rate, use bfloat16 in place of float16, "
            "or look for batches without labels",
            network.device,
        )
        self._waited = 0.0

    def measure(self, gradient: Tensor, loss_scale: float) -> Tensor:
        """1 if the client's gradient is not finite, else 0."""
        squares = [squared_norm(gradient), self._network.squared_pull, self.squared_move]
        norm, self._pull, self._move = self._shards.total(torch.stack(squares)).sqrt()
        self.grad_norm = norm / loss_scale
        skip = norm.isfinite().logical_not().float()
        self._gradients.note(skip)
        return skip

    @contextmanager
    def waiting(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._waited += time.perf_counter() - began

    def metrics(self) -> dict[str, float]:
        return {
            "grad_norm": float(self.grad_norm),
            "update_norm": float(self._move),
            "pull_norm": float(self._pull),
            "skipped": float(self._gradients.total),
            "wait_seconds": self._waited,
        }

    def report(self, client: int) -> None:
        """Called when a block ends, where one host sync is cheap."""
        for lapses in (self._gradients, *self._network.lapses.values()):
            lapses.report(client)
