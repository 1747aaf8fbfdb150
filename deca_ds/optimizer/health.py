"""Scales the gradient, and keeps the figures that show whether training is well. None of it syncs a GPU."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from deca_ds.algorithm.tiles import squared_norm
from deca_ds.errors import DecaError
from deca_ds.sharding.base import Shards

log = logging.getLogger("deca_ds")

#: More steps than a loss scale needs to come down from 2^32.
LONGEST_STREAK = 64
#: Inner steps between measurements of Adam's step, each of which reads both moments.
UPDATE_EVERY = 8


class Health:
    def __init__(self, shards: Shards, device: torch.device) -> None:
        self._shards = shards
        #: Of the active block at the last step, before clipping.
        self.grad_norm = torch.zeros((), device=device)
        #: 1 if the last step's gradient was not finite, and so was left out.
        self.skipped = torch.zeros((), device=device)
        self._squared_pull, self._pull, self._streak, self._skips = torch.zeros(4, device=device)
        self._squared_update, self._update = torch.zeros(2, device=device)
        self._reported = 0
        self._waited = 0.0

    def measure(self, gradient: Tensor, loss_scale: float, max_norm: float) -> Tensor:
        """The divisor that undoes the loss scale and clips the client's gradient."""
        norm, self._pull, self._update = self._shards.total(
            torch.stack([squared_norm(gradient), self._squared_pull, self._squared_update])
        ).sqrt()
        self.grad_norm = norm / loss_scale
        self.skipped = norm.isfinite().logical_not().float()
        self._skips = self._skips + self.skipped
        self._streak = (self._streak + 1) * self.skipped
        excess = (self.grad_norm + 1e-6) / max_norm if max_norm else torch.ones_like(norm)
        return excess.clamp(min=1) * loss_scale

    def note_pull(self, pull: Tensor) -> None:
        self._squared_pull = squared_norm(pull)

    def note_update(self, inner: int, squares: Iterable[Tensor]) -> None:
        """`squares` is lazy, and read only when a measurement is due."""
        if inner % UPDATE_EVERY == 0:
            self._squared_update = sum(squares, torch.zeros_like(self._update)) * (1 - self.skipped)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._waited += time.perf_counter() - began

    def metrics(self) -> dict[str, float]:
        return {
            "grad_norm": float(self.grad_norm),
            "update_norm": float(self._update),
            "pull_norm": float(self._pull),
            "skipped": float(self._skips),
            "wait_seconds": self._waited,
        }

    def report(self, client: int) -> None:
        """Called when a block ends, where one host sync is cheap."""
        skips = int(self._skips)
        if skips > self._reported:
            log.warning(
                "client %d left out %d steps whose gradient was not finite", client, skips - self._reported
            )
            self._reported = skips
            if self._streak >= LONGEST_STREAK:
                raise DecaError(
                    f"client {client} has had no finite gradient for {int(self._streak)} steps; lower the "
                    "learning rate, use bfloat16 in place of float16, or look for batches without labels"
                )
