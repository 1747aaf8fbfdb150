import ipaddress
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from deca_ds.errors import ConfigError, DecaError, LinkError
from deca_ds.transport import roster
from deca_ds.transport.base import Peer, Stamp
from deca_ds.world import current_world, join
from tests.ranks import run_ranks

STAMP = Stamp(0, 0, 0, 0)


def _unequal_clients():
    import deepspeed
    from accelerate import PartialState

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    rank = int(os.environ["RANK"])
    os.environ.update(PMI_RANK=str(rank), PMI_SIZE="4")
    world = join(2, shards=[1, 3])
    assert join(2, shards=(1, 3)) is world is current_world()
    with pytest.raises(ConfigError, match="already joined"):
        join(4)
    total = torch.tensor(rank)
    dist.all_reduce(total)
    deepspeed.init_distributed()
    state = PartialState(cpu=True)
    views = {
        (world.shard, world.shards),
        (deepspeed.comm.get_rank(), deepspeed.comm.get_world_size()),
        (state.process_index, state.num_processes),
        (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])),
    }
    world.close()
    if world.client == 1:
        time.sleep(0.5)
        dist.barrier(dist.new_group([0, 1, 2]))  # needs a store, after client 0 has left
    return world.client, views, int(total)


def test_every_library_sees_only_its_own_client():
    assert run_ranks(4, _unequal_clients) == [
        (0, {(0, 1)}, 0),
        (1, {(0, 3)}, 6),
        (1, {(1, 3)}, 6),
        (1, {(2, 3)}, 6),
    ]


def _refusal(*requests):
    with pytest.raises(DecaError) as caught:
        join(**requests[int(os.environ["RANK"]) % len(requests)], timeout=100)
    return str(caught.value)


@pytest.mark.parametrize(
    ("requests", "words"),
    [
        ([{"clients": 3}], "2 ranks cannot be divided evenly among 3 clients"),
        ([{"clients": 2}, {"clients": 3}], "2 ranks cannot be divided evenly among 3 clients"),
        (
            [{"clients": 2}, {"clients": 1}],
            "clients=2, shards=1, transport='torch', but rank 1 with clients=1",
        ),
        ([{"clients": 2}, {"clients": 2, "transport": "gloo"}], "transport='gloo'"),
        ([{"clients": 2, "transport": "nccl"}], "unknown transport 'nccl'"),
        ([{"clients": 2, "transport": "mpi"}], "Type `mpiexec -n 2 "),
    ],
)
def test_a_bad_request_is_refused_on_every_rank(requests, words):
    assert all(words in message for message in run_ranks(2, _refusal, *requests))


def _port_in_use():
    with socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"]))):
        os.environ["WORLD_SIZE"] = "2"
        with pytest.raises(ConfigError, match="choose another with --master_port"):
            join(2)


def test_a_port_in_use_is_named():
    run_ranks(1, _port_in_use)


def _two_runs_on_one_port(folder):
    rank = int(os.environ["RANK"])
    os.environ.update(RANK=str(min(rank, 1)), WORLD_SIZE="2")
    if rank == 2:
        _await(folder / "joined")
        with pytest.raises(ConfigError, match="another run uses that port"):
            join(2)
        return (folder / "refused").touch()
    world = join(2)
    (folder / "joined").touch()
    _await(folder / "refused")
    return list(world.gather(rank).values())


def _await(path):
    while not path.exists():
        time.sleep(0.01)


def test_a_rank_of_another_run_is_turned_away_and_does_no_harm(tmp_path):
    assert run_ranks(3, _two_runs_on_one_port, tmp_path) == [[0, 1], [0, 1], None]


def _without_join():
    alone = current_world()
    assert (alone.clients, alone.shards, alone.gather("me")) == (1, 1, {Peer(0, 0): "me"})
    dist.init_process_group("gloo")
    with pytest.raises(ConfigError, match="in place of deepspeed"):
        join(2)
    return current_world().gather("x" * dist.get_rank())


def test_without_joining_the_default_group_is_a_lone_client():
    assert run_ranks(2, _without_join) == [{Peer(0, 0): "", Peer(0, 1): "x"}] * 2


def _many_gathers():
    world, counts = join(2), []
    for _ in range(2):
        for turn in range(50):
            world.gather(turn)
        counts.append(world.transport._roster.store.num_keys())
    with pytest.raises(DecaError, match="client 1: cannot gather"):
        world.gather("x" * 2**23 * world.client)
    return counts[1] - counts[0]


def test_gathers_leave_no_keys_behind_and_have_a_size_limit():
    assert max(run_ranks(2, _many_gathers)) <= 6  # two gathers may be under way


def _fail_beside_a_slow_client(folder):
    world, roster._FAULT_PATIENCE = join(2), 0.1
    with pytest.raises(ConfigError) as caught, world.together():
        if world.client == 1:
            raise ConfigError("bad")
        _await(folder / "raised")
    (folder / "raised").touch()
    return str(caught.value)


def test_an_error_does_not_wait_for_a_slow_client_and_still_reaches_it(tmp_path):
    assert run_ranks(2, _fail_beside_a_slow_client, tmp_path) == ["client 1: bad"] * 2


def _lose_a_rank(victim, how):
    """The victim is a child process, so that the rank itself survives to report."""
    if int(os.environ["RANK"]) == victim:
        if not (child := os.fork()):
            _ring()
            os.kill(os.getpid(), how)
            os._exit(1)
        os.waitpid(child, os.WUNTRACED)
        if how == signal.SIGSTOP:
            time.sleep(8)
            os.kill(child, signal.SIGKILL)
        return None
    world = _ring()
    roster._DEAD_AFTER, roster._GRACE = 2.5, 1
    # The others do not gossip with each other, so each can only be waiting for the victim.
    world.transport._roster.timeout = 2 if how == signal.SIGSTOP else 100
    time.sleep(0.5)
    with pytest.raises(LinkError) as in_gather:
        world.gather(None)
    with pytest.raises(LinkError) as in_gossip:
        world.transport.post(STAMP, {}, {Peer(victim, 0): torch.zeros(1)}).wait()
    return str(in_gather.value), str(in_gossip.value)


def _ring():
    world = join(3)
    peers = [Peer(client, 0) for client in range(3) if client != world.client]
    world.transport.connect(peers)
    time.sleep(0.3)
    return world


@pytest.mark.parametrize(("how", "words"), [(signal.SIGKILL, "lost"), (signal.SIGSTOP, "no answer from")])
@pytest.mark.parametrize("victim", [0, 2], ids=["store-host", "other"])
def test_a_killed_or_frozen_rank_is_named(victim, how, words):
    for messages in filter(None, run_ranks(3, _lose_a_rank, victim, how)):
        assert all(f"client {victim} " in message for message in messages), messages
        assert messages[1].startswith(words)


def _host_exits_first():
    rank = int(os.environ["RANK"])
    if rank == 0 and (child := os.fork()):
        return os.waitpid(child, 0)[1]
    world = join(2)
    if rank == 0:
        world.gather("last word")
        world.close()
        os._exit(0)
    lines = roster.Roster._lines
    roster.Roster._lines = lambda *args: time.sleep(1) or lines(*args)
    with tempfile.TemporaryFile() as stderr:
        os.dup2(stderr.fileno(), 2)
        answer = world.gather(None)[Peer(0, 0)]
        time.sleep(1.5)
        world.close()
        return answer, os.fstat(2).st_size


def test_the_stores_host_stays_until_a_slow_rank_has_read_the_last_gather_and_goes_quietly():
    assert run_ranks(2, _host_exits_first) == [0, ("last word", 0)]


LISTENERS = """
import json, sys, psutil, torch
from deca_ds.transport.base import Peer, Stamp
from deca_ds.world import join
world = join(2, transport=sys.argv[1])
peer = Peer(1 - world.client, 0)
world.transport.connect([peer])
world.transport.post(Stamp(0, 0, 0, 0), {peer: torch.ones(99999)}, {peer: torch.ones(99999)}).wait()
sockets = world.gather([s.laddr.ip for s in psutil.Process().net_connections() if s.status == "LISTEN"])
if world.is_leader:
    print(json.dumps([sum(sockets.values(), []), "deepspeed" in sys.modules, "mpi4py" in sys.modules]))
"""


def _listeners():
    os.environ["MASTER_ADDR"] = socket.gethostname()  # as some launchers give it even on one host
    world = join(2, shards=2)
    world.transport.connect([Peer(1 - world.client, world.shard)])
    return [entry.laddr.ip for entry in psutil.Process().net_connections() if entry.status == "LISTEN"]


def all_loopback(addresses):
    return addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses)


def test_a_local_run_listens_on_loopback_only():
    assert all(map(all_loopback, run_ranks(4, _listeners)))


def test_mpi_ranks_on_one_host_listen_on_loopback_only_and_do_not_import_deepspeed():
    command = ["mpiexec.gforker", "-n", "2", sys.executable, "-c", LISTENERS, "mpi"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stderr) == (0, "")
    addresses, deepspeed, mpi = json.loads(result.stdout)
    assert all_loopback(addresses) and mpi and not deepspeed
