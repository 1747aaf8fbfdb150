"""`Trainer` with differential privacy: it keeps its loop, but each step's batch is drawn and clipped here."""

import logging
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer

from deca_ds.config import DecaConfig, no_guarantee
from deca_ds.fast import fast_step
from deca_ds.integrations.trainer_defaults import began_without_privacy, stated_config
from deca_ds.model_status import status_of
from deca_ds.privacy.sampling import Sampler
from deca_ds.privacy.terms import Terms
from deca_ds.world import World

logger = logging.getLogger("deca_ds")

#: Their steps and losses are known to take each row by itself.
_KNOWN = (
    "transformers.",
    "deca_ds.",
    "trl.trainer.sft_trainer",
    "trl.trainer.dpo_trainer",
    "trl.trainer.base_trainer",
)


def settings_if_private(given: dict[str, Any], world: World, checkpoint: Path | None) -> DecaConfig | None:
    """`given` are the settings that the script gave DECA."""
    config = stated_config(given)
    if checkpoint and config.epsilon is None and began_without_privacy(checkpoint):
        return None
    config.check_privacy(bool(world.site))
    return config if config.budget(bool(world.site)) else None


class PrivateSteps:
    """A unit is a row of the training set."""

    def __init__(self, trainer: Any, config: DecaConfig, world: World) -> None:
        """Collective."""
        self._trainer, self._world, self._rows = trainer, world, trainer.train_dataset
        with world.together():
            _refuse_what_mixes_rows(trainer)
        self._config = config
        self._collate = trainer.data_collator
        if hasattr(self._rows, "column_names"):
            self._rows = trainer._remove_unused_columns(self._rows, description="training")
        else:
            self._collate = trainer._get_collator_with_removed_columns(self._collate, description="training")
        self._sampler: Sampler | None = None
        self._mixed = False
        self.spent: Callable[..., dict[str, Any] | None] = lambda **_: None

    @cached_property
    def _terms(self) -> Terms:
        counts = self._world.survey("their numbers of rows", len(self._rows))
        with self._world.together():
            return Terms.fit(self._config, sum(counts))

    def loader(self) -> DataLoader[Any]:
        """Holds no data. It makes an epoch of the steps that draw each row once in the mean."""
        args = self._trainer.args
        # Sites must compare their settings first, or one that is not private would leave the others waiting.
        steps = (
            args.max_steps if self._world.site and args.max_steps > 0 else max(1, round(1 / self._terms.rate))
        )
        return DataLoader(_Empty(steps * args.gradient_accumulation_steps), batch_size=None)

    def step(self, model: Any) -> Tensor:
        """In place of `training_step`. The whole batch is computed at the last call of a step."""
        trainer, world = self._trainer, self._world
        total, deca = torch.zeros((), device=trainer.args.device), status_of(trainer.model).optimizer
        if not trainer.accelerator.sync_gradients:
            return total
        model.train()
        sampler = self._sampler or self._begin(deca)
        # DeepSpeed's engine is told of the step's end apart, since the last pass must be clipped before it.
        backward = (
            partial(model.backward, scale_wrt_gas=False) if trainer.is_deepspeed_enabled else Tensor.backward
        )
        passes = sampler.draw(trainer.args.per_device_train_batch_size, world.shards, mixed=self._mixed)
        terms = 0.0
        for hand in (hands[world.shard] for hands in passes):
            inputs = self._collate([self._rows[index] for index in hand.examples])
            labels = inputs.get("labels") if self._mixed else None
            terms += bool(hand.units) * (1 if labels is None else int((labels[:, 1:] >= 0).sum()))
            forward = partial(self._loss, model, trainer._prepare_inputs(inputs))
            total += deca.privacy.clip(hand.units, forward, backward, mixed=self._mixed)
        if trainer.is_deepspeed_enabled:
            model.set_gradient_accumulation_boundary(True)
            model.step()
        return total / max(1, terms)

    def _begin(self, deca: Any) -> Sampler:
        trainer, count = self._trainer, len(self._rows)
        stock_loss = not (trainer.compute_loss_func or trainer.label_smoother) and all(
            kind is Trainer or kind.__name__ in ("SFTTrainer", "FastSftLoss")
            for kind in type(trainer).__mro__
            if "compute_loss" in vars(kind)
        )
        usual = stock_loss and getattr(trainer.args, "loss_type", "nll") == "nll"
        plain = {"input_ids", "labels", "attention_mask", "position_ids"} >= self._collate(
            [self._rows[0]]
        ).keys()
        batched = usual and plain and trainer.args.per_device_train_batch_size > 1
        self._mixed = batched and fast_step(trainer.model).separates_examples()
        self._sampler = sampler = deca.privacy.sampler(self._terms, np.arange(count), np.zeros(count, int))
        self.spent = deca.privacy.spent
        if self._world.is_leader:
            logger.warning(deca.privacy.promise())
        return sampler

    def _loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        with self._trainer.compute_loss_context_manager():
            if self._mixed:
                return model(**inputs, num_items_in_batch=1).loss
            return self._trainer.compute_loss(model, inputs)


class _Empty(IterableDataset[Any]):
    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Any:
        return ({} for _ in range(self._length))


def _refuse_what_mixes_rows(trainer: Any) -> None:
    rows, args = trainer.train_dataset, trainer.args
    if isinstance(rows, IterableDataset) or not hasattr(rows, "__len__"):
        raise no_guarantee("a stream, from which rows cannot be drawn", "give a dataset with a length")
    if getattr(args, "packing", False):
        raise no_guarantee("packed rows", "turn 'packing' off")
    if args.fp16:
        raise no_guarantee("float16, whose loss scale follows the data", "use bf16")
    if args.metric_for_best_model or args.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):
        raise no_guarantee("a run that is steered by its evaluations", "fix its length and its schedule")
    for kind in type(trainer).__mro__:
        own = vars(kind).keys() & {
            "training_step",
            "get_train_dataloader",
            "_get_train_sampler",
            "_prepare_inputs",
        }
        if not kind.__module__.startswith(_KNOWN) and (own or kind.__module__.startswith("trl.")):
            raise no_guarantee(
                f"{kind.__name__}, which makes its own batches or steps", "use Trainer or SFTTrainer"
            )
