"""Between DeepSpeed's JSON and the run's settings, in both directions."""

import copy
from collections.abc import Mapping
from typing import Any

from deca_ds.errors import ConfigError
from deca_ds.integrations.deepspeed_options import refuse_unhonoured
from deca_ds.training.config import RunConfig
from deca_ds.training.monitors import SECTIONS as MONITORS

AUTO = "auto"
_SETTINGS = {
    "train_micro_batch_size_per_gpu": "batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "warmup_max_lr": "lr",
}
_DTYPES = {"bf16": "bfloat16", "bfloat16": "bfloat16", "fp16": "float16"}


def stated_settings(config: Mapping[str, Any], path: str) -> dict[str, Any]:
    """The run's settings to which the file gives a value other than "auto"."""
    for name in ("optimizer", "scheduler", "zero_optimization", *_DTYPES, *MONITORS):
        section = config.get(name, {})
        if not isinstance(section, dict) or not isinstance(section.get("params", {}), dict):
            raise ConfigError(f"{path}: '{name}' and its 'params' must be JSON objects")
    optimizer = config.get("optimizer", {})
    if str(optimizer.get("type", "DECA")).upper() != "DECA":
        raise ConfigError(
            f'{path} asks for the optimizer {optimizer["type"]}; make its type "DECA", or remove the section'
        )
    refuse_unhonoured(fill(config, {}))
    stated = {"max_steps" if k == "total_steps" else k: v for k, v in optimizer.get("params", {}).items()}
    others = {**config.get("scheduler", {}).get("params", {}), **config}
    for key, name in _SETTINGS.items():
        if others.get(key, AUTO) != AUTO:
            if stated.get(name, AUTO) not in (AUTO, others[key]):
                raise ConfigError(
                    f"{path} gives '{key}' and the optimizer's '{name}' different values; keep one"
                )
            stated[name] = others[key]
    enabled = {dtype: config[name].get("enabled", False) for name, dtype in _DTYPES.items() if name in config}
    chosen = [dtype for dtype, on in enabled.items() if on and on != AUTO]
    if len(chosen) > 1:
        raise ConfigError(f"{path} enables both bf16 and fp16; keep one")
    if chosen or enabled.get("bfloat16") is False:
        stated["dtype"] = chosen[0] if chosen else AUTO if AUTO in enabled.values() else "float32"
    return {name: value for name, value in stated.items() if value != AUTO}


def fit_batch(config: Mapping[str, Any], run: RunConfig, shards: int) -> dict[str, int]:
    """The factor of a client's batch that the file's `train_batch_size` leaves open, as a setting."""
    total, factors = config.get("train_batch_size", AUTO), ("batch_size", "gradient_accumulation_steps")
    if total in (AUTO, shards * run.batch_size * run.gradient_accumulation_steps):
        return {}
    for free, other in (factors, factors[::-1]):
        rest = shards * getattr(run, other)
        if free not in run.model_fields_set and isinstance(total, int) and total > 0 and total % rest == 0:
            return {free: total // rest}
    raise ConfigError(
        f"{run.deepspeed_config}: train_batch_size is one client's batch, and {total} is not {shards} ranks x "
        f'batch size {run.batch_size} x {run.gradient_accumulation_steps} micro-batches; make it "auto"'
    )


def engine_config(
    config: Mapping[str, Any], run: RunConfig, optimizer: Mapping[str, Any], shards: int, hidden: int
) -> dict[str, Any]:
    """The file with the run's settings in place, and without the scheduler and monitors, which the run makes."""
    result = copy.deepcopy({name: config[name] for name in config if name not in ("scheduler", *MONITORS)})
    usual = _streaming(hidden) if run.stream_weights else {"stage": 3 if shards > 1 else 0}
    result.setdefault("zero_optimization", usual)
    result |= {
        "train_micro_batch_size_per_gpu": run.batch_size,
        "gradient_accumulation_steps": run.gradient_accumulation_steps,
        "train_batch_size": shards * run.batch_size * run.gradient_accumulation_steps,
        "gradient_clipping": optimizer["max_grad_norm"],
        "optimizer": {"type": "DECA", "params": {k: v for k, v in optimizer.items() if k != "max_grad_norm"}},
        "bf16": result.pop("bfloat16", {}) | result.get("bf16", {}) | {"enabled": run.dtype == "bfloat16"},
        "fp16": result.get("fp16", {}) | {"enabled": run.dtype == "float16"},
    }
    # The values that transformers' Trainer gives them.
    sizes = {
        "reduce_bucket_size": hidden * hidden,
        "stage3_prefetch_bucket_size": int(0.9 * hidden * hidden),
        "stage3_param_persistence_threshold": 10 * hidden,
    }
    return fill(result, sizes)


def _streaming(hidden: int) -> dict[str, Any]:
    """Only weights leave the GPU. It holds the layer that it computes, and the next."""
    layer = 14 * hidden * hidden
    return {
        "stage": 3,
        "offload_param": {"device": "cpu", "pin_memory": True},
        "stage3_prefetch_bucket_size": layer,
        "stage3_max_live_parameters": 2 * layer,
        "stage3_max_reuse_distance": 0,
    }


def fill(section: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each "auto" by its entry in `values`, or drop it so that DeepSpeed's default holds."""
    return {
        key: fill(value, values) if isinstance(value, dict) else values[key] if value == AUTO else value
        for key, value in section.items()
        if value != AUTO or key in values
    }
