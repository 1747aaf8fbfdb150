"""The one call that a script makes in place of `deepspeed.init_distributed()`."""

from collections.abc import Sequence
from importlib.util import find_spec

from deca_ds.transport.messages import DEFAULT_TIMEOUT
from deca_ds.world import World, join


def init_distributed(
    clients: int,
    shards: int | Sequence[int] | None = None,
    transport: str = "torch",
    timeout: float = DEFAULT_TIMEOUT,
) -> World:
    """Divide the launcher's ranks into clients, and make `"type": "DECA"` known to DeepSpeed.

    Afterwards torch's default process group is this rank's client alone. `shards` gives the ranks of every
    client, or of each; `timeout` is how many seconds a neighbour may stay silent.
    """
    from deca_ds.integrations import scripts

    world = join(clients, shards, transport, timeout)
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
