"""transformers' `Trainer`, and so TRL's trainers, on several clients."""

import logging
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.utils import DummyOptim
from torch import Tensor
from torch.utils.data import IterableDataset
from transformers import Trainer
from transformers.trainer_utils import rotate_checkpoints

from deca_ds.errors import CheckpointError, ConfigError, DisagreementError
from deca_ds.fast.vocabulary import check_token_ids, embedding_rows
from deca_ds.integrations.deepspeed_options import names_deca
from deca_ds.integrations.outputs import own_folder
from deca_ds.integrations.sampling import client_stream, has_batch_order, keep_in_step
from deca_ds.integrations.trainer_decisions import POOLED, SharedDecisions, SharedResults, check_same_plan
from deca_ds.integrations.trainer_defaults import apply_defaults, choose_defaults, save_defaults, save_privacy
from deca_ds.integrations.trainer_privacy import PrivateSteps, settings_if_private
from deca_ds.model_status import status_of
from deca_ds.patches import Original, slip_in
from deca_ds.world import World, current_world

logger = logging.getLogger("deca_ds")

#: Written last, so it marks a complete checkpoint.
_STATE_FILE = "trainer_state.json"


def initialize(stock: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
    sft = getattr(sys.modules.get("trl.trainer.sft_trainer"), "SFTTrainer", None)
    slip_in(trainer, *((FastSftLoss, sft) if sft and isinstance(trainer, sft) else ()), DecaTrainer)
    stock(trainer, *args, **kwargs)


class DecaTrainer(Trainer):
    """What callbacks cannot do. With another optimizer, only the paths differ from the stock trainer's."""

    #: The arguments that were given DECA's defaults. None in a run that began in format 1.
    _deca_defaults: dict[str, Any] | None = None
    _deca_private: PrivateSteps | None = None

    @property
    def _deca_config(self) -> Any:
        """The DeepSpeed config, if it asks for DECA."""
        config = self.is_deepspeed_enabled and self.accelerator.state.deepspeed_plugin.hf_ds_config
        return config if config and names_deca(config.config) else None

    @property
    def _uses_deca(self) -> bool:
        return self._deca_config is not None or status_of(self.model).optimizer is not None

    @property
    def _deca_given(self) -> dict[str, Any]:
        """The settings that the script gave DECA itself."""
        config = self._deca_config
        given: dict[str, Any] = (
            config.config["optimizer"].setdefault("params", {})
            if config
            else status_of(self.model).optimizer.given
        )
        return given

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not self._uses_deca:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        world, options, callbacks = current_world(), self.args, self.callback_handler.callbacks
        with world.together():
            if self.is_deepspeed_enabled and self._deca_config is None:
                raise ConfigError(
                    'under DeepSpeed, Trainer discards an optimizer object; put "optimizer": {"type": "DECA"} in '
                    "the config instead"
                )
            _refuse_private_decisions(options, world)
            self._check_stored_tokens()
        check_same_plan(options, world)
        options.output_dir = own_folder(options.output_dir)
        if resume_from_checkpoint:
            resume_from_checkpoint = _find_checkpoint(resume_from_checkpoint, Path(options.output_dir), world)
        with world.together():
            private = settings_if_private(
                self._deca_given, world, resume_from_checkpoint and Path(resume_from_checkpoint)
            )
        self._deca_private = PrivateSteps(self, private, world) if private else None
        with ExitStack() as undo:
            undo.callback(setattr, options, "max_grad_norm", options.max_grad_norm)
            callbacks.insert(0, first := SharedResults(world))
            undo.callback(self.remove_callback, first)
            if world.clients > 1:
                callbacks.append(last := SharedDecisions(world, callbacks))
                undo.callback(self.remove_callback, last)
                if metric := options.metric_for_best_model:
                    undo.enter_context(_replaced(options, "metric_for_best_model", metric + POOLED))
                dataset = self.train_dataset
                if isinstance(dataset, IterableDataset) and not hasattr(dataset, "__len__"):
                    undo.enter_context(_replaced(self, "train_dataset", client_stream(dataset, world)))
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        return self._deca_private.loader() if self._deca_private else super().get_train_dataloader()

    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        return (
            self._deca_private.step(model)
            if self._deca_private
            else super().training_step(model, *args, **kwargs)
        )

    def _check_stored_tokens(self) -> None:
        """A tokenizer that is too large is no fault in itself: some have tokens that no text produces."""
        rows, tokenizer = embedding_rows(self.model), self.processing_class
        if rows is None or (hasattr(tokenizer, "__len__") and len(tokenizer) <= rows):
            return
        others = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        for dataset in (self.train_dataset, *others):
            for ids in _stored_tokens(dataset):
                check_token_ids(self.model, np.asarray(ids))

    def _prepare_inputs(self, inputs: Any) -> Any:
        """For tokens that were not stored: those of a stream, and what the collator adds."""
        if self._uses_deca and isinstance(inputs, Mapping) and isinstance(inputs.get("input_ids"), Tensor):
            check_token_ids(self.model, inputs["input_ids"])
        return super()._prepare_inputs(inputs)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        world = current_world()
        if not self._uses_deca or world.clients == 1:
            return super().set_initial_training_values(args, dataloader)
        if has_batch_order(dataloader):
            keep_in_step(dataloader, args.gradient_accumulation_steps)
        limits = set(world.gather(args.max_steps).values())
        if min(limits) > 0 and args.max_steps < max(limits):
            logger.warning("Client %d takes %d steps, as the largest client does.", world.client, max(limits))
            args.max_steps = max(limits)
        values = super().set_initial_training_values(args, dataloader)
        _, per_epoch, *_, total = values
        lengths = {peer.client: tuple(length) for peer, length in world.gather([total, per_epoch]).items()}
        if len(set(lengths.values())) > 1:
            raise DisagreementError(
                f"clients differ in (total steps, steps an epoch): {lengths}; give all the same num_train_epochs "
                "or max_steps, and leave __len__ out of an IterableDataset"
            )
        return values

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any
    ) -> Any:
        args, config = self.args, self._deca_config
        if self._uses_deca:
            deepspeed = config.config if config else {}
            given = self._deca_given
            self._deca_defaults = choose_defaults(args, self.model, given, max_steps, resume_from_checkpoint)
            apply_defaults(self._deca_defaults or {}, args, deepspeed)
        if config:
            # What the config leaves open comes from the TrainingArguments, as it does without DeepSpeed.
            stated = {
                "lr": args.learning_rate,
                "betas": [args.adam_beta1, args.adam_beta2],
                "eps": args.adam_epsilon,
                "weight_decay": args.weight_decay,
                "total_steps": "auto",
            }
            if "gradient_clipping" not in deepspeed and self._deca_defaults is not None:
                stated["max_grad_norm"] = args.max_grad_norm
            deepspeed["optimizer"]["params"] = stated | given
            config.fill_match("optimizer.params.total_steps", max_steps, "num_training_steps (calculated)")
        return super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)

    def _wrap_model(self, *args: Any, **kwargs: Any) -> Any:
        """The last call before the engine is built. Biases and norms are not decayed, as without DeepSpeed."""
        if self._deca_config and isinstance(self.optimizer, DummyOptim):
            decayed = set(self.get_decay_parameter_names(self.model))
            trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
            groups: list[dict[str, Any]] = [
                {"params": [p for name, p in trained.items() if name in decayed]},
                {"params": [p for name, p in trained.items() if name not in decayed], "weight_decay": 0.0},
            ]
            self.optimizer.params = [group for group in groups if group["params"]]
        return super()._wrap_model(*args, **kwargs)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """For a DECA handed to the trainer. A DeepSpeed engine does this for its own."""
        scheduler = super().create_scheduler(num_training_steps, optimizer)
        deca = status_of(self.model).optimizer
        if deca is not None and not self.is_deepspeed_enabled:
            clipping = {}
            if deca.rule.lockstep and self._deca_defaults is not None and self.args.max_grad_norm:
                # Trainer would clip each client's gradient, not their sum.
                clipping, self.args.max_grad_norm = {"max_grad_norm": self.args.max_grad_norm}, 0.0
                if deca.config.max_grad_norm not in (0, clipping["max_grad_norm"]):
                    raise ConfigError(
                        "Trainer and DECA have different values of 'max_grad_norm'; give one of them"
                    )
            deca.fit(num_training_steps, **clipping)
            deca.follow(scheduler)
        return scheduler

    def _agreed(self) -> AbstractContextManager[None]:
        optimizer = status_of(self.model).optimizer
        return optimizer.agreed() if optimizer else nullcontext()

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._agreed():
            return super()._evaluate(*args, **kwargs)

    def save_model(self, output_dir: Any = None, _internal_call: bool = False) -> None:
        with self._agreed():
            super().save_model(own_folder(output_dir), _internal_call)
        if self._deca_private and self.args.should_save:
            save_privacy(
                self._deca_private.spent(tight=not _internal_call),
                Path(own_folder(output_dir) or self.args.output_dir),
            )

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """Old checkpoints go only once every client has the new one: a resume needs a step that all have."""
        if not self._uses_deca:
            super()._save_checkpoint(model, trial)
            return
        if self.args.should_save and self._deca_defaults is not None:
            save_defaults(
                self._deca_defaults, Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            )
        with _replaced(self.args, "save_total_limit", None):
            super()._save_checkpoint(model, trial)
        current_world().gather(None)
        if self.args.should_save:
            rotate_checkpoints(
                output_dir=self._get_output_dir(trial),
                save_total_limit=self.args.save_total_limit,
                best_model_checkpoint=self.state.best_model_checkpoint,
                use_mtime=True,
            )


class FastSftLoss:
    """TRL's `SFTTrainer` asks the model for statistics of the logits, which rules out the fast step."""

    def compute_loss(
        self: Any, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        step = vars(self.model).get("_deca_fast")
        plain_loss = self.args.loss_type == "nll" and not (self.compute_loss_func or self.label_smoother)
        # TRL has its own weight for a router's loss.
        routed = self.aux_loss_enabled or (step and step.adds_router_loss)
        if not (step and step.is_fast and plain_loss and self.model.training) or return_outputs or routed:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)  # type: ignore[misc]
        mask = inputs.get("attention_mask")
        tokens = inputs["input_ids"].new_tensor(inputs["input_ids"].numel()) if mask is None else mask.sum()
        self._total_train_tokens += int(self.accelerator.reduce(tokens, "sum"))
        self._metrics["train"]["num_tokens"] = [self._total_train_tokens]
        return Trainer.compute_loss(self, model, inputs, num_items_in_batch=num_items_in_batch)


def _stored_tokens(dataset: Any) -> Iterator[Any]:
    """Of a list or a Hugging Face dataset. Reading any other kind may be slow, or draw random numbers."""
    if isinstance(dataset, list):
        yield from (row["input_ids"] for row in dataset if isinstance(row, Mapping) and "input_ids" in row)
    elif hasattr(dataset, "__len__") and "input_ids" in getattr(dataset, "column_names", ()):
        for table in dataset.with_format("arrow", ["input_ids"]).iter(4096):
            ids = table["input_ids"].combine_chunks()
            while hasattr(ids, "flatten"):
                ids = ids.flatten()
            yield ids


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _refuse_private_decisions(options: Any, world: World) -> None:
    reasons = {
        "auto_find_batch_size": "one client would start again alone; set the batch size yourself",
        "save_on_each_node": "a host's first rank belongs to one client only; each client saves without it",
        "push_to_hub": "every client would push to one repository; push from client 0 after training",
    }
    if world.site:
        reasons["metric_for_best_model"] = (
            "each site would stop at, or go back to, the best model for its own data; drop it, "
            "load_best_model_at_end and early stopping"
        )
    for name, reason in reasons.items():
        if world.clients > 1 and getattr(options, name):
            raise ConfigError(f"{name} cannot be used with several clients: {reason}")


def _find_checkpoint(request: Any, output: Path, world: World) -> str:
    """This client's copy of the checkpoint; for `True`, of the newest that every client has finished."""
    if request is True:
        states = world.saved_path(output, "checkpoint-*").glob(f"checkpoint-*/{_STATE_FILE}")
        folders = {
            int(s.parent.name[11:]): s.parent for s in states if re.fullmatch(r"\d+", s.parent.name[11:])
        }
        common = set.intersection(*map(set, world.gather(list(folders)).values()))
        if not common:
            raise CheckpointError(
                f"no checkpoint that every client has is in {output}; start without resuming"
            )
        return str(folders[max(common)])
    given = Path(request)
    places = [world.saved_path(given.parent, given.name) / given.name, world.saved_path(given, _STATE_FILE)]
    with world.together():
        found = next((place for place in places if (place / _STATE_FILE).is_file()), None)
        if found is None:
            raise CheckpointError(f"cannot resume: {places[0]} is not a complete Trainer checkpoint")
    return str(found)
