"""The settings that the user left unset, fitted to the model, the hardware and the data."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from deca_ds.algorithm.schedule import INNER_STEPS, Schedule, tabulate_rates
from deca_ds.data.batches import Batches
from deca_ds.errors import ConfigError
from deca_ds.optimizer import DECA
from deca_ds.training import zero_config
from deca_ds.training.config import PASSES, Dtype, RunConfig, TrainConfig

#: Wider models need lower rates. This is near the best found at width 128, and the paper's 5e-5 at its widths.
_RATE_TIMES_ROOT_OF_WIDTH = 0.0025
#: Moments start anew at each visit, and a long memory would give its first gradients much of a short visit.
BETAS = (0.5, 0.999)
#: In narrower models bfloat16 saves little, and its round-off shows.
_WIDE = 1024
#: Steps that each block gets at the least, in a run whose length nobody chose.
_SHORTEST_VISIT = 12
_WARM_UP = 0.1


def fit_settings(config: TrainConfig, hidden_size: int, native_bfloat16: bool, shards: int) -> TrainConfig:
    run, paper = config.run, config.optimizer.preset == "paper"
    defaults = {
        "lr": config.optimizer.lr if paper else learning_rate(hidden_size),
        "max_grad_norm": 0.0,  # clipping client by client biases the mean gradient on skewed data
        "lr_schedule": None if "scheduler" in config.deepspeed else "constant" if paper else "linear",
        # Without tracking, a light client would be a bottleneck of the graph.
        "weighting": "examples" if config.optimizer.mixes_every_gradient else "equal",
        "dtype": dtype_for(hidden_size, native_bfloat16),
    }
    unset = {name: value for name, value in defaults.items() if getattr(run, name) is None}
    batch = zero_config.fit_batch(config.deepspeed, run, shards)
    given = paper or "betas" in config.optimizer.model_fields_set
    optimizer = config.optimizer if given else config.optimizer.model_copy(update={"betas": BETAS})
    return replace(config, run=run.model_copy(update=unset | batch), optimizer=optimizer)


def learning_rate(hidden_size: int) -> float:
    return float(f"{_RATE_TIMES_ROOT_OF_WIDTH / math.sqrt(hidden_size):.1e}")


def dtype_for(hidden_size: int, native_bfloat16: bool) -> Dtype:
    return "bfloat16" if native_bfloat16 and hidden_size >= _WIDE else "float32"


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def optimizer_settings(config: TrainConfig, sizes: list[int], client: int) -> dict[str, Any]:
    run = config.run
    share = sizes[client] * len(sizes) / sum(sizes) if run.weighting == "examples" else 1.0
    shared = {"lr", "max_grad_norm", "topology", "seed"}
    return (
        config.optimizer.model_dump(mode="json", exclude_unset=True)
        | run.model_dump(mode="json", include=shared)
        | {"client_weight": config.optimizer.client_weight * share}
        | ({"total_steps": run.max_steps} if run.max_steps and not run.rounds else {})
    )


def run_length(run: RunConfig, blocks: int, inner_steps: int | None, steps_per_pass: float) -> int:
    """Under a limit of `max_steps`, only a length that the user chose can end the run sooner."""
    if run.rounds:
        steps = run.rounds * blocks * (inner_steps or INNER_STEPS)
    elif run.passes:
        steps = math.ceil(run.passes * steps_per_pass)
    elif run.max_steps:
        steps = run.max_steps
    elif inner_steps:
        steps = blocks * inner_steps * max(1, round(PASSES * steps_per_pass / (blocks * inner_steps)))
    else:
        steps = max(math.ceil(PASSES * steps_per_pass), blocks * _SHORTEST_VISIT)
    return min(steps, run.max_steps or steps)


def repeats_in_a_round(schedule: Schedule, batches: Batches) -> bool:
    """Whether the prefix cache, which every round empties, can hit often enough to pay for its memory."""
    return batches.passes(schedule.blocks * schedule.at(0).length) > 0.25


def schedule_rate(config: TrainConfig, optimizer: DECA, steps: int) -> None:
    """Make the learning rate a function of the step, so that a resume has no scheduler to restore."""
    if config.run.lr_schedule == "constant":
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
    run = config.run
    warm_up = max(1, round(_WARM_UP * steps))
    if run.lr_schedule is not None:
        return LambdaLR(optimizer, partial(_factor, run.lr_schedule, warm_up, steps))

    from deepspeed.runtime import lr_schedules

    section = config.deepspeed["scheduler"]
    name, params = str(section.get("type")), section.get("params", {})
    automatic = {"warmup_min_lr": 0, "warmup_num_steps": warm_up, "total_num_steps": steps}
    params = zero_config.fill(params, automatic) | (
        {"warmup_max_lr": run.lr} if "warmup_max_lr" in params else {}
    )
    try:
        kind = getattr(lr_schedules if hasattr(lr_schedules, name) else torch.optim.lr_scheduler, name)
        return kind(optimizer, **params)
    except (AttributeError, TypeError, ValueError) as error:
        raise ConfigError(f"{run.deepspeed_config}: cannot make the scheduler {name}: {error}") from None


def _factor(decay: str, warm_up: int, steps: int, step: int) -> float:
    if step < warm_up:
        return (step + 1) / warm_up
    done = (step - warm_up) / max(1, steps - warm_up)
    return 1 - done if decay == "linear" else (1 + math.cos(math.pi * done)) / 2
