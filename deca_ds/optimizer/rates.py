"""The learning rate: its default, and its value for each parameter group at each step."""

import copy
import math
import random
import statistics
import warnings
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from deca_ds.algorithm.blocks import enclosing, find_layers
from deca_ds.algorithm.schedule import Schedule, rate_factor
from deca_ds.algorithm.tiles import tiles
from deca_ds.config import OF_PRIVACY, PRESETS, DecaConfig

#: The block's rate, in units of rms / sqrt(width): when it learns alone, and beside adapters.
_ALONE, _BESIDE_ADAPTERS = 0.13, 0.02
#: The rate of the adapters' output factors, in units of rms.
_ADAPTERS = 0.025
#: The sum of several clients' gradients is less noisy, and bears a rate that is higher by up to this.
_MOST_GAIN = 2
#: Their rate in a private run, whose batch is the same for any number of clients.
_PRIVATE_ADAPTERS = 0.08
#: The rate of their input factors, as a share of that. Clipping lets a private run bear the whole.
INPUT_SHARE = 1 / 4
_SAMPLED = 15
#: The settings that follow from the model and the data.
FITTED = {"lr", "lr_scale", "adapter_rank", "adapter_lr", "epsilon", *OF_PRIVACY}


class Scale(NamedTuple):
    """What the default rates follow from. Adam moves each weight by about its rate, whatever the weight's size."""

    #: The median over the layers' matrices.
    rms: float
    #: The hidden size, if the model says it.
    width: int | None

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        """Collective within a client that shards its model."""
        layers, config = set(find_layers(model)), getattr(model, "config", None)
        config = config.get_text_config() if config and hasattr(config, "get_text_config") else config
        matrices = [
            p
            for name, p in model.named_parameters()
            if len(getattr(p, "ds_shape", p.shape)) == 2 and p.is_floating_point() and enclosing(name, layers)
        ]
        sampled = random.Random(0).sample(matrices, min(len(matrices), _SAMPLED))
        sizes = [size for matrix in sampled if not matrix.is_meta and 0 < (size := _rms(matrix)) < math.inf]
        return cls(statistics.median(sizes or [0.02]), getattr(config, "hidden_size", None))

    def block_rate(self, adapters: bool) -> float:
        if not self.width:
            return float(PRESETS["paper"]["lr"])
        return _rounded((_BESIDE_ADAPTERS if adapters else _ALONE) * self.rms / math.sqrt(self.width))

    def fill(self, config: DecaConfig, clients: int = 1) -> DecaConfig:
        """With the rates that it leaves unset. One that suits a block alone would be too high for the adapters."""
        default, scale = self.block_rate(bool(config.rank)), config.lr_scale or 1
        found: dict[str, Any] = {"adapter_rank": config.rank}
        if config.lr is None:
            found |= {"lr": _rounded(default * scale), "lr_schedule": config.lr_schedule or "linear"}
        if config.rank and config.adapter_lr is None:
            share = scale if config.lr is None else min(scale, config.lr / default)
            usual = _PRIVATE_ADAPTERS if config.private else _ADAPTERS * min(math.sqrt(clients), _MOST_GAIN)
            found["adapter_lr"] = _rounded(usual * self.rms) * share
        return config.model_copy(update=found)


def _rounded(rate: float) -> float:
    """Also so that clients agree, whose sums differ by round-off."""
    return float(f"{rate:.1e}")


@torch.no_grad()
def _rms(matrix: Any) -> float:
    own: Tensor = matrix.to_local() if isinstance(matrix, DTensor) else getattr(matrix, "ds_tensor", matrix)
    size = getattr(matrix, "ds_numel", matrix.numel())
    if hasattr(matrix, "ds_tensor"):  # the last partitions are padded
        own = own[: max(0, size - dist.get_rank() * len(own))]
    total = torch.stack([tile.double().square_().sum() for (tile,) in tiles(own.reshape(-1))]).sum()
    if own is not matrix and dist.get_world_size() > 1:
        total = total.cuda() if dist.get_backend() == "nccl" else total
        dist.all_reduce(total)
    return math.sqrt(float(total) / max(1, size))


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
    step: int,
    schedule: Schedule,
    config: DecaConfig,
    groups: list[dict[str, Any]],
    table: np.ndarray | None,
    own_time: bool,
) -> list[float]:
    """From the `table` of a scheduler, from the setting 'lr_schedule', or else as the groups have them.

    With `own_time`, they are as far along as the active block is in its own steps.
    """
    if schedule.total_steps is None or (table is None and config.lr_schedule in (None, "constant")):
        return [float(group["lr"]) for group in groups]
    at = schedule.own_time(step) if own_time else min(step, schedule.total_steps - 1)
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
