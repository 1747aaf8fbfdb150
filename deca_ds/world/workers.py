"""A worker that a rank has spawned, such as a data loader's, knows its rank's place but never joins the run."""

import json
import multiprocessing.reduction
import os
from functools import cache
from typing import Any, NoReturn

import torch

from deca_ds.errors import ConfigError
from deca_ds.transport.base import Peer, Transport
from deca_ds.world.view import World

_VARIABLE = "DECA_DS_WORKER_OF"


class _NoLinks(Transport):
    def __init__(self, me: Peer, shards: tuple[int, ...]) -> None:
        self.me, self.shards = me, shards

    def gather(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError(
            "a worker process cannot reach the other clients. Unless workers start by fork, they run the script "
            'again, so put its training under `if __name__ == "__main__":`'
        )

    connect = post = background = gather

    def close(self) -> None:
        pass


def announce(world: World) -> None:
    os.environ[_VARIABLE] = json.dumps([*world.transport.me, world.transport.shards, world.local_client])
    multiprocessing.reduction.register(World, lambda _: (inherited, ()))


@cache
def inherited() -> World | None:
    """In a spawned worker, its rank's world without the links. A forked one keeps the cached None."""
    # The attribute is set while a new process imports the script, before it knows its parent.
    starting = getattr(multiprocessing.current_process(), "_inheriting", False)
    if _VARIABLE not in os.environ or not (starting or multiprocessing.parent_process()):
        return None
    client, shard, shards, local_client = json.loads(os.environ[_VARIABLE])
    world = World(_NoLinks(Peer(client, shard), tuple(shards)), torch.device("cpu"))
    world.local_client, world.is_leader = local_client, False
    return world
