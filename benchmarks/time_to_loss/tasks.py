"""The tasks, each cut into rows to train on, to choose on, and to report on."""

import sysconfig
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from deca_ds.data import DataConfig, Examples, Source
from deca_ds.training.pretrained import Pretrained

GPU = torch.cuda.device_count() > 0


class Task(NamedTuple):
    title: str
    #: None for the source of Python's standard library.
    file: str | None
    settings: dict[str, Any]
    #: Examples to choose on. As many again are reported on. A GPU takes three times as many.
    held_out: int
    #: Examples in a peer's short budget on a CPU.
    budget: int


TASKS = {
    "tfns": Task(
        "TFNS",
        "tfns_train.csv",
        {"label_names": ["bearish", "bullish", "neutral"], "max_length": 64},
        200,
        384,
    ),
    "ag_news": Task("AG News", "ag_news_train.csv", {"max_length": 64}, 128, 192),
    "alpaca": Task("Alpaca", "alpaca.json", {"max_length": 96}, 40, 128),
    "text": Task(
        "raw text", "tfns_train.csv", {"shape": "text", "text_columns": ["text"], "max_length": 48}, 64, 256
    ),
    "code": Task("Python source", None, {"max_length": 48}, 128, 256),
    "library": Task("Python's library", None, {"max_length": 128}, 128, 2048),
}


class Parts(NamedTuple):
    training: Examples
    validation: Examples
    test: Examples


@cache
def parts_of(name: str, folder: Path, model: str) -> Parts:
    task = TASKS[name]
    with tempfile.TemporaryDirectory() as scratch:
        path = (
            folder / task.file
            if task.file
            else _standard_library(Path(scratch, "library.txt"), name == "library")
        )
        examples = Source.open(path, DataConfig(**task.settings)).encode(Pretrained.open(model).tokenizer)
    count = task.held_out * (3 if GPU else 1)
    validation, test, training = np.split(
        np.random.default_rng(0).permutation(len(examples)), [count, 2 * count]
    )
    return Parts(*map(examples.select, (training, validation, test)))


def _standard_library(path: Path, whole: bool) -> Path:
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py" if whole else "[a-d]*.py"))
    path.write_text("".join(module.read_text(encoding="utf-8") for module in modules), encoding="utf-8")
    return path
