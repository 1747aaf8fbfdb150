"""The settings that the user left unset, fitted to the model, the hardware and the data."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from deca_ds.algorithm.blocks import FEWEST_STEPS
from deca_ds.algorithm.schedule import INNER_STEPS, Schedule, warm_up_steps
from deca_ds.data.batches import Batches
from deca_ds.errors import ConfigError
from deca_ds.optimizer import DECA
from deca_ds.optimizer.rates import FITTED, tabulate_rates
from deca_ds.privacy.terms import Terms
from deca_ds.rules import RULES
from deca_ds.training import zero_config
from deca_ds.training.config import PASSES, Dtype, TrainConfig

#: In narrower models bfloat16 saves little, and its round-off shows.
_WIDE = 1024
#: Steps at the least, in a run whose length nobody chose.
_SHORTEST_RUN = 60
_EVALUATIONS = 10
#: Of a GPU's memory. Beside more weights than this, a step has no room.
_MOST_WEIGHTS = 0.8


def fit_settings(config: TrainConfig, hidden_size: int, native_bfloat16: bool, shards: int) -> TrainConfig:
    """With the defaults written out that need no weights, for the run's folder to keep."""
    config.check_privacy()
    run, optimizer = config.run, config.optimizer
    decay = "constant" if optimizer.preset == "paper" else "linear"
    defaults = {
        "lr_schedule": None if "scheduler" in config.deepspeed else decay,
        "epsilon": config.epsilon or "off",
        "weighting": RULES[optimizer.signal](optimizer).weighting,
    }
    unset = {name: value for name, value in defaults.items() if getattr(optimizer, name) is None}
    fitted: dict[str, Any] = {"dtype": run.dtype or dtype_for(hidden_size, native_bfloat16)}
    fitted |= zero_config.fit_batch(config.deepspeed, run, shards)
    return replace(config, run=run.model_copy(update=fitted), optimizer=optimizer.model_copy(update=unset))


def fit_streaming(config: TrainConfig, model: Any, gpu_bytes: int | None, shards: int) -> TrainConfig:
    """For settings that have been fitted. `model` is its config. What follows from the device is not stored."""
    run = config.run
    if run.stream_weights is not None or not (gpu_bytes and run.may_stream):
        return config
    with torch.device("meta"):
        count = AutoModelForCausalLM.from_config(model, trust_remote_code=False).num_parameters()
    crowded = count * getattr(torch, str(run.dtype)).itemsize / shards > _MOST_WEIGHTS * gpu_bytes
    return replace(config, run=run.model_copy(update={"stream_weights": True})) if crowded else config


def with_rates(config: TrainConfig, optimizer: DECA) -> TrainConfig:
    """With those too that the optimizer has taken from the weights."""
    found = optimizer.config.model_dump(include=FITTED)
    return replace(config, optimizer=config.optimizer.model_copy(update=found))


def dtype_for(hidden_size: int, native_bfloat16: bool) -> Dtype:
    return "bfloat16" if native_bfloat16 and hidden_size >= _WIDE else "float32"


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def optimizer_settings(config: TrainConfig) -> dict[str, Any]:
    run = config.run
    length = {"total_steps": run.max_steps} if run.max_steps and not run.rounds else {}
    return config.optimizer.model_dump(mode="json") | length


def run_length(config: TrainConfig, blocks: int, sizes: Sequence[int], batches: Sequence[int]) -> int:
    """Of clients with so many examples, and so many in a step. A length that the user chose may be under a limit."""
    run, inner_steps = config.run, config.optimizer.inner_steps
    passes = PASSES * steps_per_pass(config, sizes, batches)
    if run.rounds:
        steps = run.rounds * blocks * (inner_steps or INNER_STEPS)
    elif run.passes and config.epsilon:
        steps = math.ceil(run.passes * steps_per_pass(config, sizes, batches))
    elif run.passes:
        steps = math.ceil(run.passes * (sum(sizes) / sum(batches)))
    elif run.max_steps:
        steps = run.max_steps
    elif inner_steps:
        steps = blocks * inner_steps * max(1, round(passes / (blocks * inner_steps)))
    else:
        steps = max(math.ceil(passes), blocks * FEWEST_STEPS, _SHORTEST_RUN)
    return min(steps, run.max_steps or steps)


def steps_per_pass(config: TrainConfig, sizes: Sequence[int], batches: Sequence[int]) -> float:
    """Where clients count by their examples, the batches of a tiny one add little: a pass is the mean example's."""
    if config.epsilon and sum(sizes):
        return 1 / Terms.fit(config.optimizer, sum(sizes)).rate
    if config.optimizer.weighting != "examples" or not sum(sizes):
        return sum(sizes) / sum(batches)
    return sum(size * size / batch for size, batch in zip(sizes, batches, strict=True)) / sum(sizes)


def eval_every(config: TrainConfig, steps: int, sizes: Sequence[int], batches: Sequence[int]) -> int:
    """Overfitting begins with the second pass, so no pass goes unwatched."""
    if config.run.eval_every is not None or not config.validates:
        return config.run.eval_every or 0
    return math.ceil(min(steps / _EVALUATIONS, max(steps_per_pass(config, sizes, batches), FEWEST_STEPS)))


def repeats_in_a_round(schedule: Schedule, batches: Batches) -> bool:
    """Whether the prefix cache, which every round empties, can hit often enough to pay for its memory."""
    return batches.passes(schedule.blocks * schedule.at(0).length) > 0.25


def follow_scheduler(config: TrainConfig, optimizer: DECA, steps: int) -> None:
    """Make the rate of DeepSpeed's scheduler a function of the step, so that a resume has none to restore."""
    if config.optimizer.lr_schedule:
        return
    scheduler = _scheduler(config, optimizer, steps)
    if optimizer.config.fit_schedule:
        optimizer.follow(scheduler)
    else:
        rates = tabulate_rates(scheduler, optimizer.param_groups, steps)[:, 0].tolist()
        optimizer.register_step_pre_hook(
            lambda *_: optimizer.param_groups[0].update(lr=rates[optimizer.steps])
        )


def _scheduler(config: TrainConfig, optimizer: DECA, steps: int) -> Any:
    from deepspeed.runtime import lr_schedules

    section = config.deepspeed["scheduler"]
    name, params = str(section.get("type")), section.get("params", {})
    automatic = {"warmup_min_lr": 0, "warmup_num_steps": warm_up_steps(steps), "total_num_steps": steps}
    params = zero_config.fill(params, automatic) | (
        {"warmup_max_lr": optimizer.config.lr} if "warmup_max_lr" in params else {}
    )
    try:
        kind = getattr(lr_schedules if hasattr(lr_schedules, name) else torch.optim.lr_scheduler, name)
        return kind(optimizer, **params)
    except (AttributeError, TypeError, ValueError) as error:
        raise ConfigError(
            f"{config.run.deepspeed_config}: cannot make the scheduler {name}: {error}"
        ) from None
