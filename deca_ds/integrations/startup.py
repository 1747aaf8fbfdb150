"""The one call that a script makes in place of `deepspeed.init_distributed()`."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from deca_ds.errors import ConfigError
from deca_ds.transport.messages import DEFAULT_TIMEOUT
from deca_ds.world import World, join, join_sites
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
    from deca_ds.integrations import scripts

    if site is not None and (clients, shards, transport) == (None, None, "torch"):
        world = join_sites(site, timeout)
        require_same_program(world, "a script")
    elif site is None and clients is not None:
        world = join(clients, shards, transport, timeout)
    else:
        raise ConfigError(
            "give either 'clients', or a 'site' file without 'clients', 'shards' and 'transport'"
        )
    if find_spec("deepspeed"):
        prepare_deepspeed()
    scripts.install(world)
    return world


def prepare_deepspeed() -> None:
    """Start DeepSpeed on the client's process group, which must exist."""
    import deepspeed

    from deca_ds.integrations.deepspeed_engine import register

    register()
    deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False)
