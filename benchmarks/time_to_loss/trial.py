"""One run of one method on one core, kept in a file so that it is never repeated."""

import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

import deca_ds
from benchmarks.speed.models import PRETRAINED
from benchmarks.time_to_loss import methods
from benchmarks.time_to_loss.tasks import parts_of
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
    #: Of the processor, from building the optimizer to a model of plain weights.
    seconds: float
    validation: float
    #: None if the trial was not among those to report.
    test: float | None


class Trials:
    def __init__(self, data: Path, file: Path) -> None:
        self._data, self._file = data, file

    def known(self) -> list[tuple[Trial, Result]]:
        rows = map(json.loads, self._file.read_text().splitlines() if self._file.exists() else ())
        return [(Trial(**row["trial"]), Result(**row["result"])) for row in rows]

    def run(self, trial: Trial, to_beat: float = float("inf")) -> Result:
        """The test rows are scored only if the validation loss is below `to_beat`."""
        for other, result in self.known():
            if other == trial and (result.test is not None or not result.validation < to_beat):
                return result
        result = self._measure(trial, to_beat)
        with self._file.open("a") as file:
            print(json.dumps({"trial": trial._asdict(), "result": result._asdict()}), file=file)
        return result

    def _measure(self, trial: Trial, to_beat: float) -> Result:
        parts, steps = parts_of(trial.task, self._data, trial.model), trial.examples // trial.batch_size
        batches = Batches(parts.training, trial.batch_size, seed=trial.seed)
        model = load_weights(trial.model, "float32").train()
        torch.manual_seed(trial.seed)
        methods.import_libraries(trial.method)
        began = time.process_time()
        if steps:
            if trial.method == "deca":
                step, end = methods.deca(model, steps, trial.settings)
            else:
                step, end = methods.peer(trial.method, model, steps, trial.settings)
            for number in range(steps):
                step(number, batches.at(number).micro_batches[0])
            end()
        seconds = time.process_time() - began
        plain = load_weights(trial.model, "float32")
        plain.load_state_dict(model.state_dict())
        validation = loss_on(plain, parts.validation)
        return Result(seconds, validation, loss_on(plain, parts.test) if validation < to_beat else None)


@torch.no_grad()
def loss_on(model: Any, examples: Examples) -> float:
    deca_ds.fast_step(model.eval())
    calls = (
        collate([examples[i] for i in range(low, min(low + 32, len(examples)))])
        for low in range(0, len(examples), 32)
    )
    return sum(float(model(**call, per_example=True).loss.sum()) for call in calls) / int(
        examples.targets.sum()
    )
