"""Metrics of every step, shared among clients only now and then.

Training needs no exchange among all clients, so they meet every few seconds at a roll call. It carries the
metrics, and whatever must happen at the same step everywhere: a stop, or a checkpoint that is due.
"""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deca_ds.checkpoint import disk
from deca_ds.optimizer import DECA
from deca_ds.training.output import Output

_SECONDS_APART = 5.0
_MOST_STEPS_APART = 100


@dataclass
class Totals:
    """Over all clients and all launches of a run."""

    tokens: int = 0
    seconds: float = 0.0
    sent_bytes: int = 0


class News(NamedTuple):
    stop: bool
    save: bool
    loss: float


class Journal:
    def __init__(
        self,
        optimizer: DECA,
        output: Output,
        totals: Totals,
        note_losses: Callable[[list[float]], None] | None = None,
    ) -> None:
        """`note_losses` gets the clients' losses of each step, at the same time on every rank."""
        self.totals, self._note_losses = totals, note_losses
        self._optimizer, self._output, self._world = optimizer, output, optimizer.world
        self._values: list[Tensor] = []
        self._counts: list[tuple[int, int]] = []
        self._steps: list[tuple[int, float]] = []
        self._steps_apart = 1
        self._sent_before = totals.sent_bytes - self._sent()
        with self._world.together():
            if output.writes:
                self._forget_after(optimizer.steps)
        self._clock = time.monotonic()

    @property
    def due(self) -> bool:
        """The same on every rank."""
        return len(self._values) >= self._steps_apart

    def record(self, step: int, loss: Tensor, tokens: int) -> None:
        """Waits neither for the device nor for any other rank."""
        self._values.append(torch.stack([loss, self._optimizer.grad_norm.to(loss)]))
        self._counts.append((tokens, self._world.transport.sent_bytes))
        self._steps.append((step, self._optimizer.lr))

    def flush(self) -> None:
        """Write the steps since the last roll call, if there are any. Collective."""
        if self._values:
            self.roll_call(stop=False, save=False)

    def roll_call(self, stop: bool, save: bool, figures: Mapping[str, Any] = {}) -> News:
        """Write the steps since the last call, the newest with `figures`. All are told what any rank asks for."""
        self._optimizer.settle()
        self._counts[-1] = self._counts[-1][0], self._world.transport.sent_bytes
        mine: dict[str, Any] = {
            "values": torch.stack(self._values).tolist(),
            "counts": self._counts,
            "live": self._optimizer.metrics(),
            "requests": (stop, save),
            "seconds": time.monotonic() - self._clock,
        }
        ranks = dict(sorted(self._world.gather(mine).items()))
        self._clock += mine["seconds"]
        seconds, steps = max(rank["seconds"] for rank in ranks.values()), len(self._values)
        self.totals.seconds += ranks[min(ranks)]["seconds"]
        rows = [self._row(ranks, index) for index in range(steps)]
        firsts = [rank["live"] for peer, rank in ranks.items() if peer.shard == 0]
        live = {name: [client.get(name) for client in firsts] for name in firsts[0] if name not in rows[-1]}
        rows[-1] |= live | dict(figures) | {"seconds": round(self.totals.seconds, 3)}
        self._output.append(rows)
        if self._note_losses:
            for row in rows:
                self._note_losses(row["client_loss"])

        # A short run gets twenty all the same, so that its loss can be watched.
        most = min((self._optimizer.config.total_steps or 0) // 20, _MOST_STEPS_APART)
        self._steps_apart = max(1, min(int(_SECONDS_APART * steps / seconds), most))
        self._values, self._counts, self._steps = [], [], []
        stop, save = map(any, zip(*(rank["requests"] for rank in ranks.values()), strict=True))
        return News(stop, save, sum(row["loss"] for row in rows) / steps)

    def count_last_bytes(self) -> None:
        """Add the traffic of the final average. Collective."""
        self.totals.sent_bytes = self._sent_before + self._sent()

    def _sent(self) -> int:
        return sum(self._world.gather(self._world.transport.sent_bytes).values())

    def _row(self, ranks: dict[Any, dict[str, Any]], index: int) -> dict[str, Any]:
        step, rate = self._steps[index]
        position = self._optimizer.schedule.at(step - 1)
        losses: dict[int, float] = defaultdict(float)
        for peer, rank in ranks.items():
            losses[peer.client] += rank["values"][index][0]
        firsts = [rank for peer, rank in ranks.items() if peer.shard == 0]
        self.totals.tokens += sum(rank["counts"][index][0] for rank in firsts)
        self.totals.sent_bytes = self._sent_before + sum(rank["counts"][index][1] for rank in ranks.values())
        return {
            "step": step,
            "round": position.round,
            "block": position.block,
            "lr": rate,
            "loss": sum(losses.values()) / len(losses),
            "client_loss": list(losses.values()),
            "grad_norm": [rank["values"][index][1] for rank in firsts],
            "tokens": self.totals.tokens,
            "sent_bytes": self.totals.sent_bytes,
        }

    def _forget_after(self, step: int) -> None:
        """Steps after the checkpoint will be taken again, and a kill may have left half a line."""
        path, kept = self._output.folder.metrics, 0
        with disk.writing(path), path.open("a+b") as file:
            file.seek(0)
            with suppress(ValueError, LookupError, TypeError):
                for line in file if step else ():
                    if json.loads(line)["step"] > step or not line.endswith(b"\n"):
                        break
                    kept += len(line)
            file.truncate(kept)
