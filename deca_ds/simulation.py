"""Many clients on one device, as threads of one process."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from torch import nn

from deca_ds.errors import LinkError
from deca_ds.sharding.aliased import alias
from deca_ds.world import World, local_worlds


def simulate[Result](
    model: nn.Module, clients: int, run: Callable[[nn.Module, World], Result]
) -> list[Result]:
    """Call `run(copy, world)` for each client, which makes its optimizer with `DECA(copy, world=world)`.

    The copies share the memory of every block that they agree on, and `model` receives each such block.
    """
    worlds = local_worlds(clients, next(model.parameters()).device)

    def client(copy: nn.Module, world: World) -> Result:
        try:
            return run(copy, world)
        finally:
            world.close()

    with ThreadPoolExecutor(clients, thread_name_prefix="client") as pool:
        try:
            futures = [pool.submit(client, alias(model), world) for world in worlds]
            errors = [error for future in futures if (error := future.exception())]
        finally:
            # On Ctrl-C, this stops each client at its next exchange.
            for world in worlds:
                world.close()
    if errors:
        # A client that fails breaks its neighbours' links; its own error is the cause.
        raise min(errors, key=lambda error: isinstance(error, LinkError))
    return [future.result() for future in futures]
