"""What clients settle before the first step: the trained parameters, the settings and the blocks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from deca_ds.algorithm.blocks import Block, plan_blocks
from deca_ds.algorithm.schedule import Schedule
from deca_ds.config import DecaConfig
from deca_ds.errors import ConfigError
from deca_ds.gossip.network import Network
from deca_ds.optimizer import saving
from deca_ds.sharding.base import Shards
from deca_ds.sharding.capacity import block_capacity
from deca_ds.world import World
from deca_ds.world.agreement import require_same, require_same_weights

RATES = ("lr", "betas", "eps", "weight_decay")
#: Keys of a parameter group that torch and its schedulers add, or that only label it.
PASSIVE_KEYS = ("params", "name", "param_names", "initial_lr")
#: Settings in which clients may differ.
OWN_SETTINGS = {"client_weight", "overlap"}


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


def check_for_sites(config: DecaConfig) -> None:
    if not config.closing_average:
        raise ConfigError(
            "sites agree on their members and weights at the closing average; turn 'closing_average' on"
        )
    if config.topology != DecaConfig.model_fields["topology"].default:
        raise ConfigError("the site files say who gossips with whom; drop 'topology'")


def agree_with_sites(
    world: World, schedule: Schedule, blocks: list[Block], network: Network, origin: Mapping[str, int]
) -> None:
    """A site that returns is held to what the run began with, whatever it has worked out since."""
    if schedule.total_steps is None:
        raise ConfigError("sites must know when the run ends; set 'total_steps', the same at all of them")
    plan = {
        "steps": [schedule.total_steps, schedule.steps, schedule.visits],
        "blocks": saving.plan(blocks),
        "sharding and weighting": [network.layouts, network.shares],
    }
    remedy = "Give them the same length and blocks. A site must return to a run as it began it"
    require_same(world, "their plans", plan, remedy, sites=True)
    require_same_weights(world, origin, sites=True)


def agree_on_blocks(
    world: World,
    config: DecaConfig,
    shards: Shards,
    groups: list[dict[str, Any]],
    group_of: Mapping[str, int],
    state_device: torch.device,
) -> list[Block]:
    """Check that all clients have the same settings and model, and cut it to fit the smallest device."""
    settings = config.model_dump(mode="json", exclude=OWN_SETTINGS)
    require_same(world, "their settings", settings, "Give every client the same ones", sites=True)
    # By parameter, since scripts may cut the same rates into other groups.
    rates = [", ".join(f"{key} {np.array(group[key], float).tolist()}" for key in RATES) for group in groups]
    described = {
        name: f"{list(shape)}, {shards.read(name).dtype}, "
        + (rates[group_of[name]] if name in group_of else "frozen")
        for name, shape in shards.shapes.items()
    }
    remedy = "Use the same model, dtype, frozen parameters and parameter groups everywhere"
    require_same(world, "their models", described, remedy, sites=True)
    capacity = min(world.gather(block_capacity(shards, state_device, config, world.clients)).values())
    return plan_blocks(
        shards.model,
        {name: shards.shapes[name] for name in group_of},
        layers_per_block=config.layers_per_block,
        max_block_size=config.max_block_size,
        capacity=min(world.survey("their memory", capacity)),
        total_steps=config.total_steps,
        own=config.blocks,
    )
