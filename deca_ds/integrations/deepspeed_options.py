"""Which DeepSpeed settings DECA honours. Any other that is switched on is refused by name."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from deca_ds.config import DecaConfig
from deca_ds.errors import ConfigError

ANY = object()

#: Tuning of DeepSpeed's own gradient buckets, which DECA replaces. No result depends on them.
_BUCKET_TUNING = (
    "contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce allgather_partitions "
    "allgather_bucket_size sub_group_size round_robin_gradients load_from_fp32_weights ignore_unused_parameters"
)
_PARTITIONING = (
    "stage overlap_comm stage3_prefetch_bucket_size stage3_param_persistence_threshold "
    "stage3_model_persistence_threshold stage3_max_live_parameters stage3_max_reuse_distance "
    "stage3_gather_16bit_weights_on_model_save stage3_module_granularity_threshold "
    "stage3_use_all_reduce_for_fetch_params memory_efficient_linear override_module_apply "
    "log_trace_cache_warnings leaf_module"
)
_GENERAL = (
    "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping scheduler "
    "steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers flops_profiler comms_logger "
    "tensorboard wandb comet csv_monitor activation_checkpointing dataloader_drop_last disable_python_gc "
    "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer"
)
_LOSS_SCALING = (
    "enabled auto_cast loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis "
    "min_loss_scale"
)


def _free(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), ANY)


_OFFLOAD = {"device": ("cpu", "none"), "pin_memory": ANY, "ratio": (1.0,)}

#: For each key: ANY, the values that are honoured, or the keys of its section.
HONOURED: dict[str, Any] = _free(_GENERAL) | {
    "optimizer": _free("type params"),
    "fp16": _free(_LOSS_SCALING),
    "bf16": _free("enabled check_grad_overflow"),
    "bfloat16": _free("enabled check_grad_overflow"),
    "communication_data_type": ("fp32",),
    "gradient_predivide_factor": (1.0,),
    "gradient_allreduce_op": ("mean",),
    "managed_gradient_accumulation": (True,),
    "data_types": {"grad_accum_dtype": ("fp32",)} | _free("buffer_dtype keep_in_fp32_modules"),
    "checkpoint": _free("tag_validation use_node_local_storage"),
    "zero_optimization": _free(f"{_BUCKET_TUNING} {_PARTITIONING}")
    | {"offload_optimizer": _OFFLOAD, "offload_param": _OFFLOAD, "zero_hpz_partition_size": (1,)},
}


def names_deca(config: Mapping[str, Any]) -> bool:
    return str((config.get("optimizer") or {}).get("type")).upper() == "DECA"


def refuse_unhonoured(
    config: Mapping[str, Any], honoured: Mapping[str, Any] = HONOURED, section: str = ""
) -> None:
    for key, value in config.items():
        rule, name = honoured.get(key), section + key
        if rule is ANY or _is_off(value, known=rule is not None):
            continue
        if rule is None:
            close = get_close_matches(key, list(honoured), n=1, cutoff=0.85)
            remedy = f"did you mean '{close[0]}'?" if close else "remove it from the DeepSpeed config"
            raise ConfigError(f"DeepSpeed option '{name}' is unknown or cannot be honoured by DECA; {remedy}")
        if isinstance(rule, dict) and isinstance(value, Mapping):
            refuse_unhonoured(value, rule, f"{name}.")
        elif isinstance(rule, dict) or value not in rule:
            remedy = "a section" if isinstance(rule, dict) else " or ".join(map(repr, rule))
            raise ConfigError(f"DECA cannot honour DeepSpeed option '{name}' = {value!r}; use {remedy}")


def _is_off(value: Any, known: bool) -> bool:
    if isinstance(value, Mapping):
        return value.get("enabled") is False or value.get("device") == "none"
    return value is None or (value is False and not known)


def optimizer_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """DECA's settings: the optimizer's "params", with what DeepSpeed keeps elsewhere in the config."""
    settings = dict(config["optimizer"].get("params") or {})
    DecaConfig.parse({name: value for name, value in settings.items() if name != "rule"})
    clipping = config.get("gradient_clipping")
    if clipping is not None and settings.setdefault("max_grad_norm", clipping) != clipping:
        raise ConfigError("'gradient_clipping' and the optimizer's 'max_grad_norm' differ; give one of them")
    if total_steps := ((config.get("scheduler") or {}).get("params") or {}).get("total_num_steps"):
        settings.setdefault("total_steps", total_steps)
    return settings
