"""Makes `deepspeed.initialize` understand `"optimizer": {"type": "DECA"}`.

DeepSpeed has no registry of optimizers, and wraps any that it knows in buffers for the whole model. So an
engine whose config names DECA becomes a `DecaEngine` before it initializes; other engines are not touched.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.checkpoint.constants import FROZEN_PARAM_FRAGMENTS
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.fp16.loss_scaler import CreateLossScaler
from deepspeed.utils import set_z3_leaf_module

from deca_ds.adapters.adapter import adapters_in
from deca_ds.algorithm.blocks import find_layers
from deca_ds.errors import CheckpointError, ConfigError, DecaError
from deca_ds.integrations.deepspeed_optimizer import DecaZeroOptimizer
from deca_ds.integrations.deepspeed_options import names_deca, optimizer_settings, refuse_unhonoured
from deca_ds.integrations.loaders import ACCUMULATION
from deca_ds.integrations.sampling import align, client_order
from deca_ds.optimizer import DECA
from deca_ds.patches import CPU_ZERO3, Original, apply
from deca_ds.sharding.gathering import all_gather
from deca_ds.sharding.zero3 import Zero3
from deca_ds.world import current_world

#: The releases whose private names this module and `sharding.zero3` were checked against.
OLDEST, FIRST_UNSUPPORTED = (0, 20, 4), (0, 21, 0)


def initialize(stock: Original, engine: Any, *args: Any, **kwargs: Any) -> None:
    optimizer = kwargs.get("optimizer")
    if isinstance(optimizer, DECA) or names_deca(kwargs.get("config") or {}):
        with _shared_errors():
            _check(engine, kwargs["config"], optimizer, kwargs.get("mpu") or kwargs.get("mesh_device"))
        engine.__class__ = DecaEngine
        if "timers" not in kwargs["config"] and kwargs.get("config_class"):
            kwargs["config_class"].timers_config.synchronized = False  # or every step would wait for the GPU
    if (parsed := kwargs.get("config_class")) and (csv := parsed.monitor_config.csv_monitor).enabled:
        csv.output_path, csv.job_name = str(current_world().own_path(Path(csv.output_path, csv.job_name))), ""
    stock(engine, *args, **kwargs)


def no_shared_memory_op(_: Original) -> None:
    return None


def gather_by_broadcasts(_: Original, *args: Any, **kwargs: Any) -> Any:
    return all_gather(*args, **kwargs)


@contextmanager
def _shared_errors() -> Iterator[None]:
    """Like `World.together`, but silent on success: clients without DeepSpeed make no matching call."""
    try:
        yield
    except DecaError:
        with current_world().together():
            raise


def _check(engine: Any, config: dict[str, Any], optimizer: Any, model_parallelism: Any) -> None:
    version = (deepspeed.__version_major__, deepspeed.__version_minor__, deepspeed.__version_patch__)
    if not OLDEST <= version < FIRST_UNSUPPORTED:
        low, high = (".".join(map(str, bound)) for bound in (OLDEST, FIRST_UNSUPPORTED))
        raise ConfigError(
            f"DECA does not support DeepSpeed {deepspeed.__version__}; install 'deepspeed>={low},<{high}'"
        )
    if optimizer is not None:
        raise ConfigError(
            'deepspeed.initialize builds DECA itself from "optimizer": {"type": "DECA"} in the config; pass '
            "parameters or groups as `model_parameters`, and no `optimizer`"
        )
    refuse_unhonoured(config)
    if type(engine) is not DeepSpeedEngine or model_parallelism is not None:
        raise ConfigError("DECA shards by ZeRO only; drop the PipelineModule, `mpu` or `mesh_param`")


class DecaEngine(DeepSpeedEngine):
    optimizer: DecaZeroOptimizer
    _excludes_frozen = False

    def _is_supported_optimizer(self, optimizer_name: str) -> bool:
        return True

    def _configure_optimizer(self, client_optimizer: None, model_parameters: list[Any]) -> None:
        world, stage = current_world(), self.zero_optimization_stage()
        with _shared_errors():
            if self.has_moe_layers:
                raise ConfigError(
                    "DECA cannot honour DeepSpeed's expert parallelism; use the model's own experts"
                )
            settings = optimizer_settings(self.config)
        partitioner = self._partition() if stage == 3 else None
        shards = Zero3(self.module, world.shard, world.shards, partitioner) if partitioner else None
        deca = DECA(
            self.module, model_parameters, shards=shards, offload=self.zero_use_cpu_optimizer(), **settings
        )
        scaler = None
        if self.fp16_enabled():
            scaler = CreateLossScaler(
                torch.half, self.loss_scale(), self.dynamic_loss_scale(), self.dynamic_loss_scale_args()
            )
        self.basic_optimizer = deca
        self.optimizer = DecaZeroOptimizer(deca, stage, scaler, partitioner)
        self.enable_backward_allreduce = False
        ACCUMULATION[deca] = self.gradient_accumulation_steps()
        # From `training_data=`. This loader samples examples, not batches.
        if (loader := self.training_dataloader) is not None and world.clients > 1:
            order = loader.data_sampler = client_order(loader.data_sampler, world)
            align(order, world, loader.batch_size * ACCUMULATION[deca])
            whole, rest = divmod(len(order), loader.batch_size)
            loader.len = whole + bool(rest and not loader.dataloader_drop_last)

    def _partition(self) -> Any:
        for layer in map(self.module.get_submodule, find_layers(self.module)):
            # One gather for each layer, not for each matrix, and the same on all ranks whichever experts run.
            if not isinstance(layer, torch.nn.ModuleDict):
                set_z3_leaf_module(layer, True)
        if self.device.type == "cpu":
            apply(CPU_ZERO3)
        # Without an optimizer, stage 3 gives just the partitioning of parameters.
        return self._configure_zero_optimizer(None)

    def _configure_lr_scheduler(self) -> None:
        super()._configure_lr_scheduler()
        deca = self.optimizer.deca
        plateau = isinstance(self.lr_scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)
        if self.lr_scheduler is not None and deca.config.total_steps and not plateau:
            deca.follow(self.lr_scheduler)

    def clip_fp32_gradients(self) -> None:
        """Stage 0 would clip `.grad` here. DECA clips its own sum."""

    def backward(self, loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if isinstance(loss, torch.Tensor) and not loss.requires_grad:
            deca = self.optimizer.deca
            raise ConfigError(
                f"the loss does not depend on the active block, {deca.blocks[deca.schedule.at(deca.steps).block].name}"
                ". Freeze parameters that the forward pass never uses, and checkpoint with use_reentrant=False"
            )
        return super().backward(loss, *args, **kwargs)

    # What is saved is the agreed model, at a path of the client's own. The optimizer's files, one for each
    # rank at every stage, hold what it takes to return to the client's own weights.

    def save_checkpoint(
        self,
        save_dir: Any,
        tag: str | None = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> Any:
        with self._saving(exclude_frozen_parameters):
            return super().save_checkpoint(
                self._own(save_dir), tag, client_state or {}, save_latest, exclude_frozen_parameters
            )

    # DeepSpeed keeps trained weights in its optimizer's files and frozen ones in the model's. Here all are "frozen".

    def _common_checkpoint_state(self, module_state_dict: Any, *_: bool) -> Any:
        return super()._common_checkpoint_state(module_state_dict, True, True)

    def _get_zero_frozen_param_attributes(self, attr_func: Any) -> dict[str, Any]:
        kept = (p for p in self.module.parameters() if p.requires_grad or not self._excludes_frozen)
        return {self.param_names[p]: attr_func(p) for p in kept}

    def load_module_state_dict(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        super().load_module_state_dict(checkpoint | {FROZEN_PARAM_FRAGMENTS: None}, *args, **kwargs)
        saved = checkpoint.get(FROZEN_PARAM_FRAGMENTS) or {}
        for parameter, name in self.param_names.items():
            if name in saved:
                self._restore_frozen_param_fragment(parameter, saved[name])

    def load_checkpoint(
        self,
        load_dir: Any,
        tag: str | None = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Any = None,
    ) -> tuple[Any, Any]:
        deca = self.optimizer.deca
        folder = str(deca.world.saved_path(load_dir, "latest" if tag is None else str(tag)))
        deca.settle()
        path, client_state = super().load_checkpoint(
            folder, tag, load_module_strict, False, load_lr_scheduler_states, load_module_only, custom_load_fn
        )
        if path is not None:
            deca.reread_weights()
            for adapter in adapters_in(self.module).values():
                adapter.clear()
            client_state.pop("optimizer", None)
            if load_optimizer_states and not load_module_only:
                self._load_zero_checkpoint(folder, Path(path).parent.name, load_optimizer_states=True)
        steps = {peer.client: step for peer, step in deca.world.gather(deca.steps).items()}
        if len(set(steps.values())) > 1:
            raise CheckpointError(
                f"clients resumed at different steps, {steps}; pass a tag that all of them have"
            )
        return path, client_state

    def save_16bit_model(
        self, save_dir: Any, save_filename: str = "pytorch_model.bin", exclude_frozen_parameters: bool = False
    ) -> Any:
        with self._saving(exclude_frozen_parameters):
            return super().save_16bit_model(self._own(save_dir), save_filename, exclude_frozen_parameters)

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> Any:
        with self._saving(exclude_frozen_parameters):
            state_dict = super()._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters)
            return state_dict if state_dict is None else _unshare(state_dict, self.module)

    def _own(self, folder: Any) -> str:
        return folder and str(self.optimizer.deca.world.own_path(folder))

    @contextmanager
    def _saving(self, excludes_frozen: bool) -> Iterator[None]:
        """DeepSpeed tells frozen parameters by `requires_grad`, which for now must say what the user froze."""
        deca = self.optimizer.deca
        with deca.agreed(), deca.freezer.thawed():
            self._excludes_frozen = excludes_frozen
            yield


def _unshare(state_dict: dict[str, torch.Tensor], module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """On a CPU with one rank, gathered weights are views of the partitions, which are about to change."""
    live = {p.ds_tensor.data_ptr() for p in module.parameters()}  # type: ignore[attr-defined]
    copies = {t.data_ptr(): t.clone() for t in state_dict.values() if t.data_ptr() in live}
    return {name: copies.get(tensor.data_ptr(), tensor) for name, tensor in state_dict.items()}
