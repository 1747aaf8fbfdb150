"""DECA in the shape that DeepSpeed's engine expects of a ZeRO optimizer."""

from typing import Any

import torch.distributed as dist
from deepspeed.checkpoint import constants as keys
from deepspeed.runtime.base_optimizer import ZeROOptimizer
from torch import Tensor

from deca_ds.optimizer import DECA
from deca_ds.optimizer.saving import upgraded


class DecaZeroOptimizer(ZeROOptimizer):
    custom_loss_scaler = False
    torch_autocast_gradscaler = None
    #: The parameters that DeepSpeed would keep in flat buffers. Checkpoints hold all of them as frozen ones.
    round_robin_bit16_groups = ()

    def __init__(self, deca: DECA, stage: int, loss_scaler: Any, partitioner: Any) -> None:
        """`loss_scaler` is None except for fp16, and `partitioner` except at stage 3."""
        super().__init__()
        # DeepSpeed's schedulers look for the torch optimizer under `optimizer`.
        self.deca = self.optimizer = deca
        self.stage = stage
        self.loss_scaler = loss_scaler
        self.parameter_offload = partitioner
        self.dp_process_group = dist.group.WORLD
        self.overflow = False

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.deca.param_groups

    @property
    def state(self) -> Any:
        return self.deca.state

    @property
    def cur_scale(self) -> float:
        return float(self.loss_scaler.cur_scale) if self.loss_scaler else 1.0

    loss_scale = cur_scale

    @property
    def _global_grad_norm(self) -> Tensor:
        return self.deca.grad_norm

    def needs_scaler(self) -> bool:
        return self.loss_scaler is not None

    def backward_epilogue(self) -> None:
        self.deca.accumulate()

    def step(self) -> None:
        # An overflow leaves out this client's own update; it still gossips, so that nobody waits for it.
        self.deca.loss_scale = self.cur_scale
        self.deca.step(accumulated=True)
        if self.loss_scaler:
            self.overflow = not self.deca.grad_norm.isfinite()
            self.loss_scaler.update_scale(self.overflow)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Nothing to do: backward's epilogue empties `.grad`, and `step` uses up the sum."""

    def state_dict(self) -> dict[str, Any]:
        # The keys that zero_to_fp32 reads. It finds no flat groups, and takes every weight from the model file.
        return {
            keys.ZERO_STAGE: self.stage,
            keys.PARTITION_COUNT: self.deca.world.shards,
            keys.SINGLE_PARTITION_OF_FP32_GROUPS: [],
            keys.FP32_FLAT_GROUPS: [],
            "deca": self.deca.state_dict(),
            "loss_scaler": vars(self.loss_scaler) if self.loss_scaler else None,
        }

    def load_state_dict(self, state_dict_list: Any, load_optimizer_states: bool = True, **_: Any) -> None:
        """Takes this rank's state, or DeepSpeed's list with an entry for each rank."""
        if not load_optimizer_states:
            return
        saved = (
            state_dict_list[self.deca.world.shard] if isinstance(state_dict_list, list) else state_dict_list
        )
        self.deca.load_state_dict(upgraded(saved.get("deca", {}), self.deca.config.preset, deepspeed=True))
        if self.loss_scaler and saved["loss_scaler"]:
            vars(self.loss_scaler).update(saved["loss_scaler"])

    def checkpoint_event_prologue(self) -> None:
        self.deca.settle()
        self.empty_partition_cache()

    def empty_partition_cache(self) -> None:
        if self.parameter_offload:
            self.parameter_offload.partition_all_parameters()

    def destroy(self) -> None:
        if self.parameter_offload:
            self.parameter_offload.destroy()
