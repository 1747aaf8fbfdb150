"""The two ways into a run: be one rank of a launch, or run every client as a thread."""

import copy
import logging
import os
from functools import partial
from typing import Any

import torch
from transformers.utils import logging as transformers_logging

from deca_ds.errors import FinishedError
from deca_ds.sharding.capacity import device_memory
from deca_ds.simulation import simulate
from deca_ds.training import defaults
from deca_ds.training.after_the_run import OwnSite, is_finished
from deca_ds.training.checks import check_inputs
from deca_ds.training.config import TrainConfig
from deca_ds.training.engines import TorchEngine, engine_for
from deca_ds.training.interrupts import Interrupts
from deca_ds.training.job_terms import require_job
from deca_ds.training.launch import threads_for
from deca_ds.training.pretrained import Pretrained, load_model
from deca_ds.training.rank_run import RankRun
from deca_ds.training.resolve import began_with, continuing
from deca_ds.world import World, devices, join, join_own_site, join_sites
from deca_ds.world.agreement import require_same_program

logger = logging.getLogger("deca_ds")

#: However many clients run as threads, their prefix caches together take this part of the device.
_CACHE_SHARE = 16


def run_rank(config: TrainConfig) -> None:
    run, interrupts = config.run, Interrupts()
    world = (
        join_own_site(run.timeout) if run.site else join(run.clients, run.sizes, run.transport, run.timeout)
    )
    _prepare(config, world.is_leader, int(os.environ["LOCAL_SIZE"]))
    with world.together():
        check_inputs(config, [world.client])
        pretrained = Pretrained.open(run.model)
    with interrupts.installed():
        if run.site:
            _run_site(config, pretrained, world, interrupts)
        else:
            _set_up(config, pretrained, world).execute(interrupts)


def _run_site(config: TrainConfig, pretrained: Pretrained, own: World, interrupts: Interrupts) -> None:
    run, missed, began = config.run, False, config.run.resume
    assert run.site
    if any(own.gather(own.is_leader and is_finished(config)).values()):
        if own.is_leader:
            logger.info(f"{run.output} already holds this run, finished.")
    else:
        try:
            world = join_sites(run.site, run.timeout, config.job)
            require_same_program(world, "deca-ds train")
            require_job(config.job, config, pretrained, world)
            joint, began = [_set_up(config, pretrained, world)], True
            joint.pop().execute(interrupts)  # so that its engine does not outlive the call
        except FinishedError:
            if not began:
                raise
            missed = True
    interrupts.listening = False
    own = join_own_site(run.timeout)
    site = OwnSite(continuing(config, began_with(run)), pretrained, own)
    if missed:
        site.fetch_the_result()
    if run.compare_alone:
        site.compare(lambda alone, labels: _set_up(alone, pretrained, own, labels).execute(interrupts))


def _set_up(
    config: TrainConfig, pretrained: Pretrained, world: World, labels: list[str] | None = None
) -> RankRun:
    run, size = config.run, pretrained.hidden_size
    native = all(world.gather(defaults.has_native_bfloat16(world.device)).values())
    native = all(world.survey("their hardware", native))
    with world.together():
        earlier, given = zip(*world.gather([began_with(run), list(config.given)]).values(), strict=True)
        config = continuing(config, began_with(run) or max(earlier, key=len), set().union(*given))
        config = defaults.fit_settings(config, size, native, world.shards)
    return RankRun(config, pretrained, world, partial(engine_for, config, size, world), labels)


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
        RankRun(config, copy.deepcopy(pretrained), world, make_engine).execute(interrupts)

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
