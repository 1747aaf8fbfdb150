"""Finding the other ranks: the stores through which they meet, and the interfaces on which they listen."""

import os
import socket
import time
from datetime import timedelta
from typing import NamedTuple

import psutil
import torch.distributed as dist

from deca_ds import launcher
from deca_ds.errors import ConfigError, LinkError
from deca_ds.launcher import Placement

LOOPBACK = "127.0.0.1"
# Gloo, NCCL, and what MPI libraries run on: libfabric and Open MPI's own TCP.
_INTERFACE_VARIABLES = (
    "GLOO_SOCKET_IFNAME",
    "NCCL_SOCKET_IFNAME",
    "FI_TCP_IFACE",
    "FI_SOCKETS_IFACE",
    "OMPI_MCA_btl_tcp_if_include",
)


class Meeting(NamedTuple):
    store: dist.Store
    hosted: bool  # by rank 0, not by the launcher
    route: tuple[str, str]  # this rank's address on the way to the store, and the store's


def meet(place: Placement, timeout: float) -> Meeting:
    """Open the store that all ranks of the launch share."""
    if place.one_host:
        prefer_interface(LOOPBACK, _INTERFACE_VARIABLES)
        # UCX listens on every interface that it may use, and on one host shared memory is all it needs.
        os.environ.setdefault("UCX_TLS", "^tcp")
    point = launcher.meeting_point(place) if place.size > 1 else (LOOPBACK, 0)
    hosted = place.size == 1 or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    host, port = point or (socket.gethostname(), 0)
    if place.one_host and hosted:
        host = LOOPBACK
    store = None
    if hosted and place.rank == 0:
        store = serve(port, place.one_host, timeout)
        port = store.port
    if point is None:
        from deca_ds.transport import mpi_library

        host, port = mpi_library.broadcast([host, port], place)
    route = _await_listener(host, port, timeout)
    store = store or reach(route[1], port, timeout)
    # torchrun keeps its store when it restarts the ranks.
    shared = dist.PrefixStore(f"deca/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    if shared.add(f"seat/{place.rank}", 1) > 1:
        raise ConfigError(
            f"rank {place.rank} is already taken at {host}:{port}: another run uses that port (choose "
            "another with --master_port or MASTER_PORT), or two hosts were given the same node rank"
        )
    return Meeting(shared, hosted, route)


def serve(port: int, loopback: bool, timeout: float) -> dist.TCPStore:
    """Host a store. Left to itself, a TCPStore listens on every interface, whatever address it is given."""
    try:
        if loopback:
            listener = socket.create_server((LOOPBACK, port))
        elif socket.has_dualstack_ipv6():
            listener = socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        else:
            listener = socket.create_server(("", port))
    except (OSError, OverflowError) as error:
        raise ConfigError(
            f"cannot listen on port {port} ({error}); choose another with --master_port or MASTER_PORT"
        ) from None
    port, limit = listener.getsockname()[1], timedelta(seconds=timeout)
    return dist.TCPStore(LOOPBACK, port, is_master=True, timeout=limit, master_listen_fd=listener.detach())


def reach(host: str, port: int, timeout: float) -> dist.TCPStore:
    return dist.TCPStore(host, port, timeout=timedelta(seconds=timeout))


def reachable_addresses(routes: list[tuple[str, str]]) -> list[str]:
    """Each rank's address for the others. Ranks beside the store may know themselves only as loopback."""
    outside = next((far for _, far in routes if not launcher.is_loopback(far)), LOOPBACK)
    return [outside if launcher.is_loopback(near) else near for near, _ in routes]


def prefer_interface(address: str, variables: tuple[str, ...]) -> None:
    """Point the libraries at the interface that has `address`, unless the user has chosen one."""
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            for name in variables:
                os.environ.setdefault(name, interface)


def _await_listener(host: str, port: int, timeout: float) -> tuple[str, str]:
    """Wait for the store quietly: TCPStore's own retries back off for long, and print C++ stack traces."""
    start = time.monotonic()
    while True:
        try:
            with socket.create_connection((host, port), min(timeout, 10)) as probe:
                # On loopback, a socket can connect to itself while nobody listens.
                if probe.getsockname() != probe.getpeername():
                    return probe.getsockname()[0], probe.getpeername()[0]
        except OSError as error:
            unknown = isinstance(error, socket.gaierror)
            # Some schedulers publish a host's name only once it is up, so even an unknown name gets a minute.
            if time.monotonic() - start > (min(timeout, 60) if unknown else timeout):
                raise LinkError(
                    f"cannot reach rank 0 (client 0) at {host}:{port}: {error}. Check that it has started, "
                    "and that --master_addr or MASTER_ADDR names it"
                ) from None
        time.sleep(min(0.02 + (time.monotonic() - start) / 10, 1))
