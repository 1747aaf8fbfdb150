"""The learning rate: its default, and its value for each parameter group at each step."""

import copy
import math
import warnings
from typing import Any

import numpy as np
from torch import nn

from deca_ds.algorithm.schedule import Schedule, rate_factor
from deca_ds.config import PRESETS, DecaConfig

#: Wider models need lower rates. This is near the best found at width 128, and the paper's 5e-5 at its widths.
_RATE_TIMES_ROOT_OF_WIDTH = 0.0025


def default_rate(hidden_size: int | None) -> float:
    return (
        float(f"{_RATE_TIMES_ROOT_OF_WIDTH / math.sqrt(hidden_size):.1e}")
        if hidden_size
        else PRESETS["paper"]["lr"]
    )


def hidden_size_of(model: nn.Module) -> int | None:
    config: Any = getattr(model, "config", None)
    return getattr(
        config.get_text_config() if hasattr(config, "get_text_config") else config, "hidden_size", None
    )


def tabulate_rates(scheduler: Any, groups: list[dict[str, Any]], steps: int) -> np.ndarray:
    """Each group's learning rate at each of the scheduler's next `steps` steps. Leaves both as they were."""
    state, settings = copy.deepcopy(scheduler.state_dict()), [dict(group) for group in groups]
    rates = np.empty((steps, len(groups)))
    with warnings.catch_warnings(action="ignore"):  # about stepping the scheduler before the optimizer
        for step in range(steps):
            if step:
                scheduler.step()
            rates[step] = [float(group["lr"]) for group in groups]
    scheduler.load_state_dict(state)
    for group, saved in zip(groups, settings, strict=True):
        group.update(saved)
    return rates


def rates_at(
    step: int, schedule: Schedule, config: DecaConfig, groups: list[dict[str, Any]], table: np.ndarray | None
) -> list[float]:
    """From the `table` of a scheduler, from the setting 'lr_schedule', or else as the groups have them."""
    if schedule.total_steps is None or (table is None and config.lr_schedule in (None, "constant")):
        return [float(group["lr"]) for group in groups]
    at = schedule.own_time(step) if config.fit_schedule else min(step, schedule.total_steps - 1)
    if table is not None:
        return list(map(float, table[at]))
    factor = rate_factor(str(config.lr_schedule), schedule.total_steps, at)
    return [float(group.get("initial_lr", group["lr"])) * factor for group in groups]


def rebased(
    table: np.ndarray, peaks: list[Any], groups: list[dict[str, Any]], default: float, saved: float
) -> np.ndarray:
    """A table that a scheduler made from today's `default` rate, for a run that began at the `saved` one.

    torch's schedulers keep what they began from in the groups. DeepSpeed's do not, but they rise to just that rate.
    """
    if all(peaks):
        return table * [
            group.get("initial_lr", saved) / peak for group, peak in zip(groups, peaks, strict=True)
        ]
    return table * (saved / default if math.isclose(table.max(), default, rel_tol=1e-3) else 1)
