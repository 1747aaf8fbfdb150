"""One run of one method on one core or GPU, kept in a file so that it is never repeated."""

import copy
import gc
import json
import time
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

import deca_ds
from benchmarks.speed import meters
from benchmarks.speed.models import PRETRAINED
from benchmarks.time_to_loss import methods
from benchmarks.time_to_loss.tasks import GPU, parts_of
from deca_ds.data.batches import Batches, collate
from deca_ds.data.examples import Examples
from deca_ds.training.pretrained import load_weights


class Trial(NamedTuple):
    method: str
    task: str
    examples: int
    batch_size: int = 8
    #: A peer's rate, or what DECA is given beside its defaults.
    settings: dict[str, Any] = {}  # noqa: RUF012
    model: str = PRETRAINED
    seed: int = 0


class Result(NamedTuple):
    #: From building the optimizer to a model of plain weights. None if others were using the GPU.
    seconds: float | None
    validation: float
    #: None if the trial was not among those to report.
    test: float | None


class Trials:
    def __init__(self, data: Path, file: Path, crowded: bool = False) -> None:
        self._data, self._file, self._crowded = data, file, crowded and GPU
        self._warm: set[str] = set()

    def known(self) -> list[tuple[Trial, Result]]:
        """The latest first."""
        rows = map(json.loads, self._file.read_text().splitlines() if self._file.exists() else ())
        return [(Trial(**row["trial"]), Result(**row["result"])) for row in rows][::-1]

    def run(self, trial: Trial, to_beat: float = float("inf")) -> Result:
        """The test rows are scored only if the validation loss is below `to_beat`."""
        for other, result in self.known():
            if other == trial and (result.test is not None or not result.validation < to_beat):
                return result
        return self._keep(trial, self._measure(trial, to_beat))

    def seconds(self, trial: Trial) -> float:
        result = self.run(trial, to_beat=0)
        if result.seconds is None:
            result = self._keep(trial, result._replace(seconds=self._train(trial)[1]))
        return result.seconds

    def _keep(self, trial: Trial, result: Result) -> Result:
        with self._file.open("a") as file:
            print(json.dumps({"trial": trial._asdict(), "result": result._asdict()}), file=file)
        return result

    def _measure(self, trial: Trial, to_beat: float) -> Result:
        parts, (model, seconds) = parts_of(trial.task, self._data, trial.model), self._train(trial)
        plain = copy.deepcopy(_base(trial.model))
        plain.load_state_dict(model.state_dict())
        validation = loss_on(plain, parts.validation)
        test = loss_on(plain, parts.test) if validation < to_beat else None
        return Result(None if self._crowded else seconds, validation, test)

    def _train(self, trial: Trial) -> tuple[Any, float]:
        methods.import_libraries(trial.method)
        if (
            GPU and not self._crowded and trial.method not in self._warm
        ):  # the driver loads kernels at first use
            self._warm.add(trial.method)
            self._train(trial._replace(examples=2 * trial.batch_size))
        gc.collect()
        gc.freeze()  # or BAdam's collection at each switch would walk every import
        steps = trial.examples // trial.batch_size
        batches = Batches(
            parts_of(trial.task, self._data, trial.model).training, trial.batch_size, seed=trial.seed
        )
        model = copy.deepcopy(_base(trial.model)).to(torch.bfloat16 if GPU else torch.float32).train()
        torch.manual_seed(trial.seed)
        clock = (lambda: meters.now(model.device)) if GPU else time.process_time
        began = clock()
        if steps:
            if trial.method == "deca":
                step, end = methods.deca(model, steps, trial.settings)
            else:
                step, end = methods.peer(trial.method, model, steps, trial.settings)
            for number in range(steps):
                step(number, batches.at(number).micro_batches[0])
            end()
        seconds = clock() - began
        gc.unfreeze()
        return model, seconds


@cache
def _base(name: str) -> Any:
    if GPU:
        torch.set_float32_matmul_precision("high")  # for scoring
    return load_weights(name, "float32").to("cuda" if GPU else "cpu")


@torch.no_grad()
def loss_on(model: Any, examples: Examples) -> float:
    deca_ds.fast_step(model.eval())
    size = 256 if GPU else 32
    calls = (
        collate([examples[i] for i in range(low, min(low + size, len(examples)))])
        for low in range(0, len(examples), size)
    )
    return sum(float(model(**call, per_example=True).loss.sum()) for call in calls) / int(
        examples.targets.sum()
    )
