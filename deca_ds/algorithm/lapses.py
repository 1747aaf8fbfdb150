"""Counting what was not finite, without making the host wait for a GPU."""

import logging

import torch
from torch import Tensor

from deca_ds.errors import DecaError

log = logging.getLogger("deca_ds")

#: More steps than a loss scale needs to come down from 2^32.
LONGEST_STREAK = 64


class Lapses:
    """The steps in which something was left out."""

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
