"""Joining a launch: the ranks agree on the clients, and each client becomes torch's whole world."""

import atexit
import logging
import math
import os
import socket
import sys
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import torch
import torch.distributed as dist

from deca_ds import launcher
from deca_ds.errors import ConfigError, DisagreementError
from deca_ds.launcher import Placement
from deca_ds.layout import divide
from deca_ds.sites.job import Job, read_site
from deca_ds.sites.transport import SiteTransport
from deca_ds.transport import messages, mpi_library
from deca_ds.transport.base import Peer, Transport
from deca_ds.transport.lone import LoneTransport
from deca_ds.transport.nccl import NcclTransport
from deca_ds.transport.roster import Roster
from deca_ds.transport.torch_dist import GlooTransport
from deca_ds.world import devices, rendezvous, workers
from deca_ds.world.view import World

TransportName = Literal["torch", "gloo", "mpi"]

log = logging.getLogger("deca_ds")
_joined: tuple[World, str] | None = None


class _Member(NamedTuple):
    """What a rank tells the others about itself."""

    request: str
    hostname: str
    route: tuple[str, str]
    gpu: str | None


def join(
    clients: int,
    shards: int | Sequence[int] | None = None,
    transport: str = "torch",
    timeout: float = messages.DEFAULT_TIMEOUT,
) -> World:
    """Divide the launcher's ranks into clients. Every rank calls this, before any other distributed set-up.

    `shards` is the number of ranks of every client, or of each. `timeout` is the most seconds that a rank
    waits for another. Afterwards the default process group, RANK and WORLD_SIZE describe this client alone.
    """
    global _joined
    if _joined is not None:
        return _rejoin(*_joined, clients, shards, transport)
    if dist.is_initialized():
        raise ConfigError(
            "torch.distributed is already set up across all ranks, so they cannot become separate clients: "
            "call deca_ds.init_distributed() in place of deepspeed.init_distributed() or "
            "init_process_group(), and before creating TrainingArguments or an Accelerator"
        )
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise ConfigError(f"timeout must be a positive number of seconds, not {timeout!r}")
    atexit.register(_leave)
    place = launcher.discover()
    device = devices.claim(place.local_rank)
    meeting = rendezvous.meet(place, timeout)
    try:
        sizes, problem = divide(place.size, clients, shards), None
    except ConfigError as error:
        # Meet all the same: ranks that were given other settings must hear why nobody starts.
        sizes, problem = (1,) * place.size, error
    roster = Roster(meeting.store, place.rank, messages.all_peers(sizes), timeout, meeting.hosted)
    try:
        me = _Member(
            _request(sizes, transport), socket.gethostname(), meeting.route, devices.identity(device)
        )
        members = _agree(roster, me, problem or _transport_problem(transport, place))
        obstacle = devices.nccl_obstacle({peer: member.gpu for peer, member in members.items()})
        _confine(roster, members, place, device)
        world = World(_open(transport, roster, place, device, obstacle), device)
    except BaseException:
        roster.close()
        raise
    _joined = world, transport
    return world


def join_sites(path: str | Path, timeout: float = messages.DEFAULT_TIMEOUT, job: Job | None = None) -> World:
    """Make all of the launcher's ranks one client, and meet the other sites that the site file, or a job, leads to."""
    global _joined
    if _joined is not None and _joined[0].site:
        return _joined[0]
    home = join_own_site(timeout)
    with home.together():
        config = read_site(Path(path), job)
    site = SiteTransport(config, home.transport, os.environ["MASTER_ADDR"], home.device, timeout)
    _joined = World(site, home.device), "sites"
    return _joined[0]


def join_own_site(timeout: float) -> World:
    """All of the launcher's ranks as the only client. Leaves the other sites, if it has met them."""
    global _joined
    if _joined is not None and (site := _joined[0].site):
        _joined = World(site.leave(), _joined[0].device), "gloo"
    return join(1, transport="gloo", timeout=timeout)


def current_world() -> World:
    """The joined world. Without one, a lone client: the default process group, or else this process."""
    if _joined is not None:
        return _joined[0]
    if world := workers.inherited():
        return world
    on_gpu = torch.cuda.is_initialized() or (dist.is_initialized() and "nccl" in dist.get_backend_config())
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    return World(LoneTransport(device), device)


def _rejoin(
    world: World, joined_by: str, clients: int, shards: int | Sequence[int] | None, transport: str
) -> World:
    before = _request(world.transport.shards, joined_by)
    if world.closed:
        raise ConfigError("this process has left its run, and cannot join again")
    if _request(divide(sum(world.transport.shards), clients, shards), transport) != before:
        raise ConfigError(f"this process has already joined a run of {before}, and cannot join another")
    return world


def _request(sizes: Sequence[int], transport: str) -> str:
    shards = sizes[0] if len(set(sizes)) == 1 else list(sizes)
    return f"clients={len(sizes)}, shards={shards}, transport={transport!r}"


def _transport_problem(transport: str, place: Placement) -> ConfigError | None:
    if transport not in get_args(TransportName):
        return ConfigError(f"unknown transport {transport!r} (known: {', '.join(get_args(TransportName))})")
    if transport == "mpi":
        try:
            mpi_library.load(place)
        except ConfigError as error:
            return error
    return None


def _agree(roster: Roster, me: _Member, problem: ConfigError | None) -> dict[Peer, _Member]:
    size = int(roster.store.compare_set("size", "", str(len(roster.peers))))
    if size != len(roster.peers):
        raise DisagreementError(
            f"this host's launcher counts {len(roster.peers)} ranks in all, but another's counts {size}; "
            "give every host the same hostfile"
        )
    answers = roster.gather(messages.fault(problem) if problem else me)
    members = {peer: _Member(*answer) for peer, answer in answers.items()}
    requests = [member.request for member in members.values()]
    for rank, request in enumerate(requests):
        if request != requests[0]:
            raise DisagreementError(
                f"rank 0 was started with {requests[0]}, but rank {rank} with {request}; "
                "start every rank with the same"
            )
    return members


def _confine(roster: Roster, members: dict[Peer, _Member], place: Placement, device: torch.device) -> None:
    """Make this client the default process group, so that no collective of any library can leave it."""
    me = roster.peers[roster.rank]
    addresses = rendezvous.reachable_addresses([member.route for member in members.values()])
    hosts = {
        peer: (members[peer].hostname, address) for peer, address in zip(members, addresses, strict=True)
    }
    own = [host for peer, host in hosts.items() if peer.client == me.client]
    own_hosts = list(dict.fromkeys(own))
    # Gloo would take the address of the host's name, which is often loopback or a slow network.
    rendezvous.prefer_interface(hosts[me][1], ("GLOO_SOCKET_IFNAME",))

    # Each client has a store of its own: groups are made lazily, possibly after client 0 has finished.
    store = rendezvous.serve(0, len(own_hosts) == 1, roster.timeout) if me.shard == 0 else None
    port = roster.gather(store.port if store else None)[Peer(me.client, 0)]
    address = rendezvous.LOOPBACK if len(own_hosts) == 1 else own[0][1]
    store = store or rendezvous.reach(address, port, roster.timeout)

    # DeepSpeed and accelerate read these before PMI_* and OMPI_*, so those can stay as MPI needs them.
    # LOCAL_* go on describing the host: they choose the GPU and divide the cores.
    local_size = list(hosts.values()).count(hosts[me])
    variables = {
        "RANK": me.shard,
        "WORLD_SIZE": len(own),
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
        "CROSS_RANK": own_hosts.index(hosts[me]),
        "CROSS_SIZE": len(own_hosts),
        "LOCAL_RANK": place.local_rank if device.index is None else device.index,
        "LOCAL_SIZE": local_size,
        "LOCAL_WORLD_SIZE": local_size,
    }
    if "OMPI_COMM_WORLD_LOCAL_RANK" in os.environ:
        variables["OMPI_COMM_WORLD_LOCAL_RANK"] = variables["LOCAL_RANK"]  # DeepSpeed insists that they agree
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
        store=store,
        rank=me.shard,
        world_size=len(own),
        timeout=timedelta(seconds=roster.timeout),
    )


def _open(
    transport: str, roster: Roster, place: Placement, device: torch.device, nccl_obstacle: str | None
) -> Transport:
    if transport == "mpi":
        from deca_ds.transport.mpi import MpiTransport

        return MpiTransport(roster, device, mpi_library.start(place))
    if transport == "torch" and device.type == "cuda":
        if nccl_obstacle is None:
            return NcclTransport(roster, device)
        if place.rank == 0:
            log.info("Gossip goes over gloo, not NCCL, because %s.", nccl_obstacle)
    return GlooTransport(roster, device)


def _leave() -> None:
    if _joined is not None:
        _joined[0].close()
    # Set when the interpreter is ending on an uncaught exception, or has merely shown one at a prompt.
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        launcher.report_failure()
    elif _joined is not None and _joined[0].device.type == "cuda" and dist.is_initialized():
        dist.destroy_process_group()  # after an error, it could wait for a rank that is gone
