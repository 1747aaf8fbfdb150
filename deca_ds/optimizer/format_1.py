"""Optimizer states of version 0.1, which held no settings. Its defaults are spelled out here, and never change."""

from collections.abc import Mapping
from typing import Any

_DEFAULTS = {
    "lr": 5e-5,
    "lr_schedule": "constant",
    "adapter_rank": 0,
    "adapter_lr": None,
    "betas": [0.9, 0.999],
    "eps": 1e-8,
    "weight_decay": 0.0,
    "max_grad_norm": 0.0,
    "signal": "tracking",
    "consensus_betas": [0.9, 0.999],
    "inner_steps": None,
    "fit_schedule": True,
    "gossip_every": 1,
    "stagger": False,
    "compression": "none",
    "closing_average": True,
    "closing_compression": "none",
    "weighting": "equal",
    "epsilon": "off",
    "adapter_depth": 1.0,
    "gradient_rank": 0,
}
_PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {"signal": "paper", "closing_average": False, "fit_schedule": False, "inner_steps": 48},
    "wan": {
        "compression": "int2",
        "closing_compression": "int4",
        "gossip_every": 10,
        "stagger": True,
        "signal": "none",
        "betas": [0.5, 0.999],
    },
}
_BUFFERS = {"master": "x", "exp_avg": "m", "exp_avg_sq": "v", "correction": "c"}


def upgrade(saved: Mapping[str, Any], preset: str, deepspeed: bool) -> dict[str, Any]:
    settings = _DEFAULTS | _PRESETS[preset] | {"preset": preset}
    if deepspeed and preset != "paper":
        settings["max_grad_norm"] = 1.0
    site = saved["deca"]["site"]
    keys = (key.partition("/") for key in saved["slices"])
    return dict(saved) | {
        "deca": saved["deca"]
        | {"version": 2, "settings": settings, "lockstep": False, "adapters": None}
        | {"site": site and site | {"closing": False}},
        "slices": {
            f"{_BUFFERS.get(name, name)}/{rest}": saved["slices"][f"{name}/{rest}"] for name, _, rest in keys
        },
    }
