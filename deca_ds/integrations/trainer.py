"""transformers' `Trainer`, and so TRL's trainers, on several clients."""

import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from deca_ds.errors import CheckpointError, ConfigError, DisagreementError
from deca_ds.integrations.deepspeed_options import names_deca
from deca_ds.integrations.hooks import Hook, around
from deca_ds.integrations.sampling import client_stream, has_batch_order, keep_in_step
from deca_ds.model_status import status_of
from deca_ds.world import World

logger = logging.getLogger("deca_ds")

#: Written last, so it marks a complete checkpoint.
_STATE_FILE = "trainer_state.json"


def install(world: World) -> None:
    around("transformers.training_args:TrainingArguments.__post_init__", partial(_own_output, world))
    around("transformers.trainer:Trainer.train", partial(_train, world))
    around("transformers.trainer:Trainer.set_initial_training_values", partial(_count_steps, world))
    around("transformers.trainer:deepspeed_init", _configure)
    around("transformers.trainer:Trainer.create_scheduler", _follow_scheduler)
    around("transformers.trainer:Trainer._evaluate", _on_agreed_model)
    around("transformers.trainer:Trainer.save_model", _on_agreed_model)
    around("transformers.trainer:Trainer._save_checkpoint", partial(_save_checkpoint, world))


def _config_of(trainer: Any) -> Any:
    """The trainer's DeepSpeed config, if it asks for DECA."""
    if trainer.is_deepspeed_enabled:
        config = trainer.accelerator.state.deepspeed_plugin.hf_ds_config
        if names_deca(config.config):
            return config
    return None


def _uses_deca(trainer: Any) -> bool:
    return _config_of(trainer) is not None or status_of(trainer.model).optimizer is not None


def _own_output(world: World, post_init: Hook, args: Any) -> None:
    post_init(args)
    if world.client:
        args.output_dir = str(world.own_path(args.output_dir))


def _train(
    world: World, train: Hook, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if not _uses_deca(trainer):
        return train(trainer, resume_from_checkpoint, *args, **kwargs)
    from deca_ds.integrations.trainer_decisions import POOLED, SharedDecisions, SharedResults, check_same_plan

    options, callbacks = trainer.args, trainer.callback_handler.callbacks
    with world.together():
        if trainer.is_deepspeed_enabled and _config_of(trainer) is None:
            raise ConfigError(
                'under DeepSpeed, Trainer discards an optimizer object; put "optimizer": {"type": "DECA"} in the '
                "config instead"
            )
        _refuse_private_decisions(options, world)
    check_same_plan(options, world)
    if world.client:
        options.output_dir = str(world.own_path(options.output_dir))
    if resume_from_checkpoint:
        resume_from_checkpoint = _find_checkpoint(resume_from_checkpoint, Path(options.output_dir), world)
    with ExitStack() as undo:
        callbacks.insert(0, first := SharedResults(world))
        undo.callback(trainer.remove_callback, first)
        if world.clients > 1:
            callbacks.append(last := SharedDecisions(world, callbacks))
            undo.callback(trainer.remove_callback, last)
            if metric := options.metric_for_best_model:
                undo.enter_context(_replaced(options, "metric_for_best_model", metric + POOLED))
            dataset = trainer.train_dataset
            if isinstance(dataset, IterableDataset) and not hasattr(dataset, "__len__"):
                undo.enter_context(_replaced(trainer, "train_dataset", client_stream(dataset, world)))
        return train(trainer, resume_from_checkpoint, *args, **kwargs)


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
        folders = [state.parent for state in output.glob(f"checkpoint-*/{_STATE_FILE}")]
        steps = [int(path.name[11:]) for path in folders if re.fullmatch(r"checkpoint-\d+", path.name)]
        common = set.intersection(*map(set, world.gather(steps).values()))
        if not common:
            raise CheckpointError(
                f"no checkpoint that every client has is in {output}; start without resuming"
            )
        return str(output / f"checkpoint-{max(common)}")
    given = Path(request)
    places = [world.own_path(given.parent) / given.name, world.own_path(given)]
    with world.together():
        found = next((place for place in places if (place / _STATE_FILE).is_file()), None)
        if found is None:
            raise CheckpointError(f"cannot resume: {places[0]} is not a complete Trainer checkpoint")
    return str(found)


def _count_steps(world: World, count: Hook, trainer: Any, args: Any, dataloader: Any) -> Any:
    if not _uses_deca(trainer) or world.clients == 1:
        return count(trainer, args, dataloader)
    if has_batch_order(dataloader):
        keep_in_step(dataloader, args.gradient_accumulation_steps)
    limits = set(world.gather(args.max_steps).values())
    if min(limits) > 0 and args.max_steps < max(limits):
        logger.warning("Client %d takes %d steps, as the largest client does.", world.client, max(limits))
        args.max_steps = max(limits)
    values = count(trainer, args, dataloader)
    _, per_epoch, *_, total = values
    lengths = {peer.client: tuple(length) for peer, length in world.gather([total, per_epoch]).items()}
    if len(set(lengths.values())) > 1:
        raise DisagreementError(
            f"clients differ in (total steps, steps an epoch): {lengths}; give all the same num_train_epochs or "
            "max_steps, and leave __len__ out of an IterableDataset"
        )
    return values


def _configure(deepspeed_init: Hook, trainer: Any, num_training_steps: int, inference: bool = False) -> Any:
    """What the config leaves open comes from the TrainingArguments, as it does without DeepSpeed."""
    config, args = _config_of(trainer), trainer.args
    if config is None or inference:
        return deepspeed_init(trainer, num_training_steps, inference)
    params = config.config["optimizer"].setdefault("params", {})
    params.setdefault("lr", args.learning_rate)
    params.setdefault("betas", [args.adam_beta1, args.adam_beta2])
    params.setdefault("eps", args.adam_epsilon)
    params.setdefault("weight_decay", args.weight_decay)
    params.setdefault("total_steps", "auto")
    config.fill_match("optimizer.params.total_steps", num_training_steps, "num_training_steps (calculated)")
    optimizer, scheduler = deepspeed_init(trainer, num_training_steps)
    names = {parameter: name for name, parameter in trainer.model.named_parameters()}
    decayed = set(trainer.get_decay_parameter_names(trainer.model))
    groups: list[dict[str, Any]] = [
        {"params": [p for p in optimizer.params if names[p] in decayed]},
        {"params": [p for p in optimizer.params if names[p] not in decayed], "weight_decay": 0.0},
    ]
    optimizer.params = [group for group in groups if group["params"]]
    return optimizer, scheduler


def _follow_scheduler(create: Hook, trainer: Any, num_training_steps: int, optimizer: Any = None) -> Any:
    """For a DECA handed to the trainer. A DeepSpeed engine does this for its own."""
    scheduler = create(trainer, num_training_steps, optimizer)
    deca = status_of(trainer.model).optimizer
    if deca is not None and not trainer.is_deepspeed_enabled:
        deca.fit(num_training_steps)
        deca.follow(scheduler)
    return scheduler


def _on_agreed_model(action: Hook, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    optimizer = status_of(trainer.model).optimizer
    with optimizer.agreed() if optimizer else nullcontext():
        return action(trainer, *args, **kwargs)


def _save_checkpoint(world: World, save: Hook, trainer: Any, model: Any, trial: Any) -> None:
    """Old checkpoints go only once every client has the new one: a resume needs a step that all have."""
    from transformers.trainer_utils import rotate_checkpoints

    if not _uses_deca(trainer):
        save(trainer, model, trial)
        return
    with _replaced(trainer.args, "save_total_limit", None):
        save(trainer, model, trial)
    world.gather(None)
    if trainer.args.should_save:
        rotate_checkpoints(
            output_dir=trainer._get_output_dir(trial),
            save_total_limit=trainer.args.save_total_limit,
            best_model_checkpoint=trainer.state.best_model_checkpoint,
            use_mtime=True,
        )
