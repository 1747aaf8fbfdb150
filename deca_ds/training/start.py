"""The two ways into a run: be one rank of a launch, or run every client as a thread."""

import copy
import logging
import os
from functools import partial
from typing import Any

import torch
from transformers.utils import logging as transformers_logging

from deca_ds.sharding.capacity import device_memory
from deca_ds.simulation import simulate
from deca_ds.training import defaults
from deca_ds.training.checks import check_inputs
from deca_ds.training.config import TrainConfig, of_client
from deca_ds.training.engines import Engine, TorchEngine, ZeroEngine
from deca_ds.training.interrupts import Interrupts
from deca_ds.training.job import Job
from deca_ds.training.launch import threads_for
from deca_ds.training.pretrained import Pretrained, load_model
from deca_ds.training.resolve import began_with, continuing
from deca_ds.world import World, devices, join, join_sites
from deca_ds.world.agreement import require_same_program

logger = logging.getLogger("deca_ds")

#: However many clients run as threads, their prefix caches together take this part of the device.
_CACHE_SHARE = 16


def run_rank(config: TrainConfig) -> None:
    run = config.run
    world = (
        join_sites(run.site, run.timeout)
        if run.site
        else join(run.clients, run.sizes, run.transport, run.timeout)
    )
    _prepare(config, world.is_leader, int(os.environ["LOCAL_SIZE"]))
    with world.together():
        check_inputs(config, [world.client])
        pretrained = Pretrained.open(run.model)
    require_same_program(world, "deca-ds train")
    native = all(world.gather(defaults.has_native_bfloat16(world.device)).values())
    native = all(world.survey("their hardware", native))
    with world.together():
        earlier, given = zip(*world.gather([began_with(run), list(config.given)]).values(), strict=True)
        config = continuing(config, began_with(run) or max(earlier, key=len), set().union(*given))
        config = defaults.fit_settings(config, pretrained.hidden_size, native, world.shards)

    def make_engine(settings: dict[str, Any]) -> Engine:
        if of_client(run.sharding, world.client) == "fsdp2":
            return TorchEngine.fully_sharded(config, settings, world)
        return ZeroEngine(config, settings, pretrained.hidden_size, world)

    interrupts = Interrupts()
    with interrupts.installed():
        Job(config, pretrained, world, make_engine).execute(interrupts)


def run_threads(config: TrainConfig) -> None:
    _prepare(config, True, config.run.clients)
    pretrained, device = Pretrained.open(config.run.model), devices.claim(0)
    config = continuing(config, began_with(config.run))
    config = defaults.fit_settings(config, pretrained.hidden_size, defaults.has_native_bfloat16(device), 1)
    cache_bytes = config.run.cache_bytes
    if cache_bytes is None:
        cache_bytes = device_memory(device, 1) // (_CACHE_SHARE * config.run.clients)
    interrupts = Interrupts()

    def client(model: Any, world: World) -> None:
        make_engine = partial(TorchEngine, model, world=world, cache_bytes=cache_bytes)
        Job(config, copy.deepcopy(pretrained), world, make_engine).execute(interrupts)

    with interrupts.installed():
        simulate(load_model(config.run).to(device), config.run.clients, client)


def _prepare(config: TrainConfig, leader: bool, sharers: int) -> None:
    """Share the host's cores, and let one rank do the talking."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(threads_for(sharers))
    devices.skip_gpu_search()
    transformers_logging.disable_progress_bar()
    if leader:
        for notice in config.notices:
            logger.warning(notice)
    else:
        logger.setLevel(logging.WARNING)
        transformers_logging.set_verbosity_error()
