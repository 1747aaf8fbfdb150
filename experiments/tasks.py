"""The data sets, and the model as every method receives it."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from deca_ds.data import DataConfig, Examples, Source
from deca_ds.data.batches import IGNORED
from deca_ds.optimizer.rates import Scale
from deca_ds.training.config import Dtype
from deca_ds.training.pretrained import Pretrained, load_weights


@dataclass(frozen=True)
class Task:
    title: str
    train: str
    #: Without a test file, `held_out` more rows of the training file serve.
    test: str | None
    #: Rows of the training file that are kept for validation.
    held_out: int
    max_length: int
    #: Examples in a client's batch.
    batch_size: int
    label_names: list[str] | None = None

    @property
    def metric(self) -> str:
        return "accuracy" if self.test else "loss"


TASKS = {
    "ag_news": Task("AG News", "ag_news_train.csv", "ag_news_test.csv", 1000, 32, 4),
    "tfns": Task("TFNS", "tfns_train.csv", "tfns_test.csv", 1000, 32, 4, ["bearish", "bullish", "neutral"]),
    "alpaca": Task("Alpaca", "alpaca.json", None, 150, 48, 1),
}


class Workload:
    """A task, tokenized for a model."""

    def __init__(self, folder: Path, task: Task, model: str, dtype: Dtype) -> None:
        self._name, self._dtype = model, dtype
        self.pretrained = Pretrained.open(model)
        config = DataConfig(max_length=task.max_length, label_names=task.label_names)

        def read(name: str) -> Examples:
            return Source.open(folder / name, config).encode(self.pretrained.tokenizer)

        def take(examples: Examples) -> tuple[Examples, Examples]:
            order = np.random.default_rng(0).permutation(len(examples))
            count = min(task.held_out, len(examples) // 4)
            return examples.select(order[count:]), examples.select(order[:count])

        self.training, self.validation = take(read(task.train))
        if task.test:
            self.test = read(task.test)
        else:
            self.training, self.test = take(self.training)

    def model(self) -> nn.Module:
        """A fresh copy, with frozen embeddings."""
        return deepcopy(self._model, {id(p): p for p in self._model.parameters() if not p.requires_grad})

    @cached_property
    def scale(self) -> Scale:
        return Scale.of(self._model)

    @cached_property
    def _model(self) -> nn.Module:
        """Its head keeps only the tokens that some answer uses: a small model's whole head is most of its cost."""
        model = load_weights(self._name, self._dtype).train()
        kept = torch.from_numpy(np.unique(np.concatenate(list(self._answers())))).long()
        whole = model.get_output_embeddings().weight.detach()
        head = nn.Linear(whole.shape[1], len(kept), bias=False)
        head.weight = nn.Parameter(whole[kept], requires_grad=False)
        model.set_output_embeddings(head)
        model.get_input_embeddings().requires_grad_(False)

        def renumber(_: nn.Module, args: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            labels = inputs["labels"]
            return args, inputs | {
                "labels": torch.searchsorted(kept, labels).where(labels != IGNORED, IGNORED)
            }

        model.register_forward_pre_hook(renumber, with_kwargs=True)
        return model

    def _answers(self) -> Iterator[np.ndarray]:
        if self.training.choices:
            yield from map(np.array, self.training.choices.answers)
        else:
            for part in (self.training, self.validation, self.test):
                yield from (ids[supervised] for ids, supervised in map(part.__getitem__, range(len(part))))
