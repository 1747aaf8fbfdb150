"""Runs trials, searches learning rates, and keeps every result on disk so that nothing is done twice."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from statistics import mean
from typing import Any

import torch

from deca_ds.data import Examples
from deca_ds.training.config import TrainConfig
from deca_ds.world.agreement import digest
from experiments.methods import METHODS
from experiments.tasks import TASKS, Workload
from experiments.trial import Trial, score, train

Scores = dict[str, float]


class NotRun(Exception):
    """A result is missing, and the study may do no more work."""


class Study:
    """`allowance` is the CPU seconds after which no new work starts. With 0, results are only read."""

    def __init__(self, data: Path, folder: Path, allowance: float = math.inf) -> None:
        self.folder, self._deadline = folder, time.process_time() + allowance
        self._open = cache(lambda task, model, dtype: Workload(data, TASKS[task], model, dtype))

    def cost(self, trial: Trial) -> dict[str, float]:
        """Trains the trial if need be. Its `lr`, `cpu_seconds`, `tokens` and `sent_bytes`."""

        def run() -> dict[str, float]:
            config = self._config(trial, self._home(trial))
            config.run.output.mkdir(parents=True, exist_ok=True)
            outcome = train(trial, self._workload(trial), config)
            own = outcome.own if METHODS[trial.method].keeps_clients else []
            torch.save({"agreed": outcome.agreed, "own": own}, config.run.output / "weights.pt")
            return {"lr": config.optimizer.lr, "cpu_seconds": outcome.cpu_seconds} | asdict(outcome.totals)

        return self._kept(trial, "cost", run)

    def scores(self, trial: Trial, part: str) -> Scores:
        """Of the trial's result, on the "validation" or "test" examples."""

        def run() -> Scores:
            examples, weights = self._inputs(trial, part)
            if not METHODS[trial.method].apart:
                return self._score(trial, weights["agreed"], examples)
            # The mean client, each scored on a share of the examples.
            shares = [
                self._score(trial, own, examples.select(slice(client, None, trial.clients)))
                for client, own in enumerate(weights["own"])
            ]
            return {name: mean(share[name] for share in shares) for name in shares[0]}

        return self._kept(trial, part, run)

    def client_scores(self, trial: Trial) -> list[Scores]:
        """Of each client's own model just before the last average, on the test examples."""

        def run() -> list[Scores]:
            examples, weights = self._inputs(trial, "test")
            return [self._score(trial, own, examples) for own in weights["own"]]

        return self._kept(trial, "clients", run)

    def search(self, trial: Trial) -> dict[int, float]:
        """Minus the validation loss by doublings of the rate, at seed 0. The range grows until the best lies inside."""

        def merit(doublings: int) -> float:
            loss = self.scores(replace(trial, seed=0, doublings=doublings), "validation")["loss"]
            return -loss if loss < math.inf else -math.inf

        start = METHODS[trial.method].start
        merits = {start: merit(start)}
        while missing := [at for at in (best(merits) - 1, best(merits) + 1) if at not in merits]:
            merits[missing[0]] = merit(missing[0])
        return merits

    def _workload(self, trial: Trial) -> Workload:
        return self._open(trial.task, trial.model, trial.dtype)

    def _inputs(self, trial: Trial, part: str) -> tuple[Examples, dict[str, Any]]:
        self.cost(trial)
        examples = getattr(self._workload(trial), part)
        return examples, torch.load(self._home(trial) / "weights.pt", weights_only=True)

    def _score(self, trial: Trial, weights: Any, examples: Examples) -> Scores:
        return score(trial, self._workload(trial), weights, examples)

    def _config(self, trial: Trial, output: Path) -> TrainConfig:
        return trial.config(self._workload(trial).scale, output)

    def _home(self, trial: Trial) -> Path:
        """Named after the resolved settings, so that a changed default is not answered from old results."""
        key = digest([self._config(trial, Path()).flat(), asdict(TASKS[trial.task]), trial.small_gradients])
        return self.folder / "trials" / f"{trial.task}-{trial.method}-{key}"

    def _kept(self, trial: Trial, name: str, compute: Callable[[], Any]) -> Any:
        path = self._home(trial) / f"{name}.json"
        if not path.exists():
            if time.process_time() >= self._deadline:
                raise NotRun
            text, partial = json.dumps(compute()), path.with_suffix(".partial")
            partial.write_text(text)
            partial.replace(path)
        return json.loads(path.read_text())


def best(merits: dict[int, float]) -> int:
    """A tie goes to the rate tried first, so that a plateau ends the search."""
    return max(merits, key=merits.__getitem__)
