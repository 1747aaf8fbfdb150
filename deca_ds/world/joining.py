"""Joining the other ranks of a launch."""

import atexit
import os
import socket
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from deca_ds.transport import messages
from deca_ds.transport.lone import LoneTransport
from deca_ds.transport.roster import Roster
from deca_ds.transport.torch_dist import GlooTransport
from deca_ds.world.layout import divide
from deca_ds.world.view import World

_joined: World | None = None


def join(
    clients: int,
    shards: int | Sequence[int] | None = None,
    transport: str = "torch",
    timeout: float = messages.DEFAULT_TIMEOUT,
) -> World:
    global _joined
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    peers = messages.all_peers(divide(size, clients, shards))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    port, limit = int(os.environ.get("MASTER_PORT", 0)), timedelta(seconds=timeout)
    listener = socket.create_server(("127.0.0.1", port)) if rank == 0 else None
    store = dist.TCPStore(
        "127.0.0.1",
        listener.getsockname()[1] if listener else port,
        None,
        rank == 0,
        limit,
        master_listen_fd=listener.detach() if listener else None,
    )
    device = torch.device("cpu")
    world = World(GlooTransport(Roster(store, rank, peers, timeout, True), device), device)
    os.environ.setdefault("LOCAL_RANK", "0")
    os.environ.update(
        RANK=str(world.shard),
        WORLD_SIZE=str(world.shards),
        LOCAL_SIZE=str(world.shards),
        LOCAL_WORLD_SIZE=str(world.shards),
    )
    dist.init_process_group(
        "gloo",
        store=dist.PrefixStore(f"client/{world.client}", store.clone()),
        rank=world.shard,
        world_size=world.shards,
        timeout=limit,
    )
    world.gather(None)
    atexit.register(world.close)
    _joined = world
    return world


def current_world() -> World:
    if _joined is not None:
        return _joined
    return World(LoneTransport(torch.device("cpu")), torch.device("cpu"))
