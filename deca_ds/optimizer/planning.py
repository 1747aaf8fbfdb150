"""What clients settle before the first step: the trained parameters, the settings and the blocks."""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np
from torch import nn

from deca_ds.algorithm.blocks import Block, find_layers, plan_blocks
from deca_ds.config import DecaConfig
from deca_ds.errors import ConfigError
from deca_ds.sharding.base import Shards
from deca_ds.world import World
from deca_ds.world.agreement import require_same

RATES = ("lr", "betas", "eps", "weight_decay")
#: Keys of a parameter group that torch and its schedulers add, or that only label it.
PASSIVE_KEYS = ("params", "name", "param_names", "initial_lr")
_OWN_CONFIG = re.compile(
    r"_.*|transformers_version|architectures|(torch_)?dtype|use_cache|return_dict|output_.*|.*_token_id|.*drop.*"
)


def group_indices(shards: Shards, groups: list[dict[str, Any]]) -> dict[str, int]:
    """The group of each trained parameter, in model order. Frozen ones stay out, in a group or not."""
    for group in groups:
        if unknown := [key for key in group if key not in RATES + PASSIVE_KEYS]:
            raise ConfigError(
                f"unknown setting '{unknown[0]}' in a parameter group; known: {', '.join(RATES)}"
            )
        DecaConfig.parse({key: group[key] for key in RATES})
    homes = {id(parameter): index for index, group in enumerate(groups) for parameter in group["params"]}
    if homes.keys() - set(map(id, shards.parameters.values())):
        raise ConfigError(
            "some of the given parameters are not the model's; list them after sharding or moving it"
        )
    return {name: homes[id(p)] for name, p in shards.parameters.items() if id(p) in homes and p.requires_grad}


def require_same_model(
    world: World, shards: Shards, groups: list[dict[str, Any]], group_of: Mapping[str, int]
) -> None:
    # By parameter, since scripts may cut the same rates into other groups.
    rates = [", ".join(f"{key} {np.array(group[key], float).tolist()}" for key in RATES) for group in groups]
    described = {
        name: f"{list(shape)}, {shards.read(name).dtype}, "
        + (rates[group_of[name]] if name in group_of else "frozen")
        for name, shape in shards.shapes.items()
    }
    remedy = "Use the same model, dtype, frozen parameters and parameter groups everywhere"
    require_same(world, "their models", described, remedy, sites=True)
    facts = config_facts(getattr(shards.model, "config", None))
    require_same(
        world, "their models' configs", facts, "Use the same config.json everywhere", sites=True, common=True
    )


def config_facts(config: Any) -> dict[str, Any]:
    """What a config of transformers says that changes the model's output. Each version adds keys of its own."""

    def kept(values: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if not _OWN_CONFIG.fullmatch(key)}

    text = config.to_json_string(use_diff=False) if hasattr(config, "to_json_string") else "{}"
    return dict(json.loads(text, object_hook=kept))


def other_plans(
    model: nn.Module, shapes: Mapping[str, tuple[int, ...]], config: DecaConfig, capacity: int, largest: int
) -> Iterator[list[Block]]:
    """What these settings give for runs of any length, on this device or on one that fits `largest` elements."""
    counts = (
        [config.layers_per_block] if config.layers_per_block else range(1, len([*find_layers(model)]) + 2)
    )
    # A block may pass the capacity by 1%.
    for fitting, count in product((capacity, largest, -(-largest * 100 // 101)), counts):
        yield plan_blocks(model, shapes, config.model_copy(update={"layers_per_block": count}), fitting)
