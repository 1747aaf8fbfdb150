import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import networkx as nx
import pytest
import torch
import torch.distributed as dist

from benchmarks.loopback_sites import write_sites
from deca_ds.algorithm.topology import build_topology
from deca_ds.errors import LinkError
from deca_ds.transport.base import Peer
from deca_ds.world import join, local_worlds
from tests.contract import scenarios
from tests.contract.scenarios import CLIENTS, SCENARIOS, STAMP
from tests.contract.strict_nccl import join_strictly
from tests.ranks import run_ranks
from tests.sites.network import site_world
from tests.threads import in_threads

# NCCL has no answer to a wrong size but the timeout.
NOT_FOR_NCCL = ["a_wrong_size_is_refused_by_name_and_overruns_nothing"]
# Each site is a launch of its own.
NOT_FOR_SITES = [
    "gather_returns_every_value_in_rank_order",
    "an_error_of_one_client_is_raised_on_all_even_past_a_gather",
]


def launch_scenarios(launcher, transport, skipped=()):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [*launcher, "tests.contract.scenarios", folder, transport, *skipped], check=True, timeout=300
        )
        return [json.loads(Path(folder, f"{client}.json").read_text()) for client in range(CLIENTS)]


def _over_gloo():
    return scenarios.run_all(join(CLIENTS, timeout=120))


def _over_strict_nccl():
    return scenarios.run_all(join_strictly(CLIENTS), NOT_FOR_NCCL)


@cache
def outcomes(transport):
    if transport == "in-process":
        with ThreadPoolExecutor(CLIENTS) as pool:
            return list(pool.map(scenarios.run_all, local_worlds(CLIENTS, timeout=120)))
    if transport == "sites":
        with tempfile.TemporaryDirectory() as folder:
            files = write_sites(Path(folder), nx.complete_graph(CLIENTS), dial_only=[2], deadline=30)
            return in_threads(lambda file: scenarios.run_all(site_world(file), NOT_FOR_SITES), files)
    if transport == "mpi":
        return launch_scenarios(["mpiexec.gforker", "-n", str(CLIENTS), sys.executable, "-m"], "mpi")
    return run_ranks(CLIENTS, _over_gloo if transport == "gloo" else _over_strict_nccl)


@pytest.mark.parametrize(
    ("transport", "name"),
    [
        (transport, name)
        for transport in ("in-process", "gloo", "mpi", "strict-nccl", "sites")
        for name in SCENARIOS
        if name not in {"strict-nccl": NOT_FOR_NCCL, "sites": NOT_FOR_SITES}.get(transport, ())
    ],
)
def test_contract(transport, name):
    for client, outcome in enumerate(outcomes(transport)):
        assert outcome[name] is None, f"client {client}: {outcome[name]}"


def _gossip_between_collectives():
    world = join_strictly(3)
    topology, value = build_topology("one-peer-exponential", 3), torch.full((100_000,), float(world.client))
    world.transport.connect(Peer(client, world.shard) for client in topology.neighbours(world.client))
    for t in range(4):
        sends = {Peer(client, world.shard): value for client in topology.targets(world.client, t)}
        receives = {Peer(client, world.shard): value.clone() for client in topology.sources(world.client, t)}
        pending = world.transport.background(lambda: world.transport.post(STAMP, sends, receives).wait())  # noqa: B023
        dist.all_reduce(torch.ones(1))
        pending.wait()
        value = (value + sum(receives.values())) / 2

    # From here on the GPU never reaches the end of a transfer, and the host must not wait for it.
    world.transport._mark = lambda: SimpleNamespace(query=lambda: False)
    world.transport.post(STAMP, sends, receives).wait()
    world.transport._receipts[0] = world.transport._receipts[0]._replace(deadline=0)
    with pytest.raises(LinkError, match="no answer from client"):
        world.gather(None)
    return value[0].item()


def test_nccl_order_holds_on_directed_cycles_beside_a_clients_collectives_and_stalls_are_found_late():
    topology, expected = build_topology("one-peer-exponential", 3), [0.0, 1.0, 2.0]
    for t in range(4):
        expected = topology.matrix(t) @ expected
    assert run_ranks(6, _gossip_between_collectives) == pytest.approx(expected.repeat(2))


HUGE = """
import sys, torch
from deca_ds.transport.base import Peer, Stamp
from deca_ds.world import join
world = join(2, transport=sys.argv[1])
peer, data = Peer(1 - world.client, 0), torch.zeros(2**31 + 4099, dtype=torch.uint8)
marks = [0, 2**30 - 1, 2**30, 2**31 - 1, 2**31, len(data) - 1]
world.transport.connect([peer])
if world.client == 0:
    data[marks] = torch.arange(1, 7, dtype=torch.uint8)
    world.transport.post(Stamp(0, 0, 0, 0), {peer: data}, {}).wait()
else:
    world.transport.post(Stamp(0, 0, 0, 0), {}, {peer: data}).wait()
assert data[marks].tolist() == [1, 2, 3, 4, 5, 6] and data.count_nonzero() == 6
"""


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["gloo", "mpi"])
def test_a_message_past_2_gib_arrives(transport):
    subprocess.run(
        ["mpiexec.gforker", "-n", "2", sys.executable, "-c", HUGE, transport], check=True, timeout=300
    )
