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


class _Lapses:
    """Counts, on the device, the steps in which something was left out."""

    def __init__(self, what: str, remedy: str, device: torch.device) -> None:
        self._what, self._remedy, self._reported = what, remedy, 0
        self.total, self._streak = torch.zeros(2, device=device)

    def note(self, lapse: Tensor) -> None:
        # In place: on a side stream, freeing the old counters would let the main stream reuse them too early.
        self.total.add_(lapse)
        self._streak.add_(1).mul_(lapse)

    def report(self, client: int) -> None:
        total = int(self.total)
        if total > self._reported:
            log.warning("client %d left out %d %s was not finite", client, total - self._reported, self._what)
            self._reported = total
            if self._streak >= LONGEST_STREAK:
                raise DecaError(f"client {client} {self._remedy.format(int(self._streak))}")


class Health:
    def __init__(self, shards: Shards, device: torch.device) -> None:
        self._shards = shards
        #: Of the active block at the last step, before clipping.
        self.grad_norm = torch.zeros((), device=device)
        #: 1 if the last step's gradient was not finite, and so was left out.
        self.skipped = torch.zeros((), device=device)
        self._squared_pull, self._pull, self._squared_update, self._update = torch.zeros(4, device=device)
        self._gradients = _Lapses(
            "steps whose gradient",
            "has had no finite gradient for {} steps; lower the learning rate, use bfloat16 in place of float16, "
            "or look for batches without labels",
            device,
        )
        self._weight_messages, self._gradient_messages = (
            _Lapses(
                f"exchanges in which a neighbour's {what}",
                "has been sent values that are not finite in {} exchanges running; see its neighbours' logs",
                device,
            )
            for what in ("message", "gradient")
        )
        self._waited = 0.0

    def measure(self, gradient: Tensor, loss_scale: float, max_norm: float) -> Tensor:
        """The divisor that undoes the loss scale and clips the client's gradient."""
        norm, self._pull, self._update = self._shards.total(
            torch.stack([squared_norm(gradient), self._squared_pull, self._squared_update])
        ).sqrt()
        self.grad_norm = norm / loss_scale
        self.skipped = norm.isfinite().logical_not().float()
        self._gradients.note(self.skipped)
        excess = (self.grad_norm + 1e-6) / max_norm if max_norm else torch.ones_like(norm)
        return excess.clamp(min=1) * loss_scale

    def note_tracking(self, spoilt: Tensor) -> None:
        self._gradient_messages.note(spoilt)

    def note_pull(self, pull: Tensor, spoilt: Tensor) -> None:
        self._weight_messages.note(spoilt)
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
            "skipped": float(self._gradients.total),
            "wait_seconds": self._waited,
        }

    def report(self, client: int) -> None:
        """Called when a block ends, where one host sync is cheap."""
        for lapses in (self._gradients, self._weight_messages, self._gradient_messages):
            lapses.report(client)
