"""The one call that a script makes in place of `deepspeed.init_distributed()`."""

import inspect
import multiprocessing
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch.distributed as dist

from deca_ds import patches
from deca_ds.errors import ConfigError
from deca_ds.integrations.loops import loop_of
from deca_ds.transport.messages import DEFAULT_TIMEOUT
from deca_ds.world import World, join, join_sites, workers
from deca_ds.world.agreement import require_same_program


def init_distributed(
    clients: int | None = None,
    shards: int | Sequence[int] | None = None,
    transport: str = "torch",
    timeout: float = DEFAULT_TIMEOUT,
    *,
    site: str | Path | None = None,
) -> World:
    """Divide the launcher's ranks into clients, and make `"type": "DECA"` known to DeepSpeed.

    Afterwards torch's default process group is this rank's client alone. `shards` gives the ranks of every
    client, or of each; `timeout` is how many seconds a neighbour may stay silent. Given a `site` file in
    place of `clients`, the launcher's ranks are one client of a run between sites.
    """
    if world := workers.inherited():
        return world
    if site is not None and (clients, shards, transport) == (None, None, "torch"):
        world = join_sites(site, timeout)
        require_same_program(world, "a script")
    elif site is None and clients is not None:
        world = join(clients, shards, transport, timeout)
    else:
        raise ConfigError(
            "give either 'clients', or a 'site' file without 'clients', 'shards' and 'transport'"
        )
    workers.announce(world)
    if find_spec("deepspeed"):
        prepare_deepspeed()
    patches.apply(patches.SCRIPTS)
    if world.clients > 1:
        loop_of(world)
        patches.apply(patches.CLIENTS)
    return world


def prepare_deepspeed() -> None:
    """Start DeepSpeed on the client's process group, which must exist."""
    deepspeed = import_module("deepspeed")  # which a plain PyTorch script need not have
    patches.apply(patches.DEEPSPEED)
    deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False)


def unless_joined(init_process_group: patches.Original, *args: Any, **kwargs: Any) -> None:
    if not dist.is_initialized():
        init_process_group(*args, **kwargs)


def fork_by_default(_: Any) -> Any:
    """Workers from a fork server run the script again, which most training scripts are not written for."""
    source = ""
    with suppress(OSError, TypeError):
        source = inspect.getsource(sys.modules["__main__"])
    # A progress bar's lock is enough to settle on Python's default without the script having asked for it.
    if multiprocessing.get_start_method(allow_none=True) == "forkserver" and "forkserver" not in source:
        multiprocessing.set_start_method(None, force=True)
    return multiprocessing.get_context("fork")
