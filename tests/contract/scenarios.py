"""What every transport must do, as functions that each of four clients runs in turn.

One launch runs them all. Those that break a link come last, each on an edge of its own.
"""

import json
import sys
import threading
import time
import traceback
from pathlib import Path

import pytest
import torch

from deca_ds.algorithm.topology import build_topology
from deca_ds.errors import DataError, LinkError
from deca_ds.transport.base import Peer, Stamp
from deca_ds.transport.messages import HEADER_BYTES
from deca_ds.world import join

CLIENTS = 4
STAMP = Stamp(epoch=0, block=1, step=2, phase=0)
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def others(world):
    return [Peer(client, 0) for client in range(CLIENTS) if client != world.client]


def values(world, sender, receiver, size, dtype=torch.float32):
    """A message that either end can work out by itself."""
    generator = torch.Generator().manual_seed(sender * 100 + receiver)
    return (torch.rand(size, generator=generator) * 255).to(world.device, dtype)


def set_timeout(world, seconds):
    if hasattr(world.transport, "_roster"):
        world.transport._roster.timeout = seconds
    elif world.site:
        world.site._thread.timeout = seconds
    else:
        world.transport._timeout = seconds


def settle(world, pending):
    """Wait for the host to know the outcome, which on a GPU it otherwise learns later."""
    pending.wait()
    getattr(world.transport, "_drain", lambda: None)()


@scenario
def gather_returns_every_value_in_rank_order(world):
    for turn in range(3):
        answers = world.gather({"turn": turn, "text": f'ü\n"{world.client} '})
        assert list(answers.items()) == [
            (Peer(client, 0), {"turn": turn, "text": f'ü\n"{client} '}) for client in range(CLIENTS)
        ]


@scenario
def an_error_of_one_client_is_raised_on_all_even_past_a_gather(world):
    with pytest.raises(DataError, match=r"^client 2: no such column$"), world.together(), world.together():
        if world.client == 2:
            raise DataError("no such column")
        world.gather("never answered")
    with pytest.raises(DataError, match=r"^same everywhere$"), world.together():
        raise DataError("same everywhere")
    assert set(world.gather("in step").values()) == {"in step"}


@scenario
def a_survey_gives_every_clients_answer_in_order(world):
    assert world.survey("a question", {"from": world.client}) == [
        {"from": client} for client in range(CLIENTS)
    ]


@scenario
def messages_of_any_size_and_type_arrive_intact(world):
    for size, dtype in [
        (0, torch.float32),
        (1, torch.uint8),
        (1001, torch.uint8),
        (1_000_003, torch.float32),
    ]:
        sends = {peer: values(world, world.client, peer.client, size, dtype) for peer in others(world)}
        receives = {peer: torch.empty(size, dtype=dtype, device=world.device) for peer in others(world)}
        before = world.transport.sent_bytes
        world.transport.post(STAMP, sends, receives).wait()
        for peer, got in receives.items():
            assert torch.equal(got, values(world, peer.client, world.client, size, dtype))
        assert world.transport.sent_bytes - before == 3 * (size * dtype.itemsize + HEADER_BYTES)


@scenario
def a_view_is_sent_and_received_without_touching_its_surroundings(world):
    peer = Peer(world.client ^ 1, 0)
    for device in {world.device, torch.device("cpu")}:  # the CPU stands for an offloaded block
        source, target = torch.arange(10.0, device=device), torch.zeros(10, device=device)
        world.transport.post(STAMP, {peer: source[3:6]}, {peer: target[5:8]}).wait()
        assert target.tolist() == [0, 0, 0, 0, 0, 3, 4, 5, 0, 0]


@scenario
def an_empty_post_returns_and_may_be_awaited_twice(world):
    pending = world.transport.post(STAMP, {}, {})
    pending.wait()
    pending.wait()


@scenario
def chunked_gossip_with_two_posts_in_flight_follows_the_matrix_on_any_graph(world):
    start = torch.stack([values(world, client, 0, 300_000) for client in range(CLIENTS)])
    for name in ("ring", "star", "complete", "one-peer-exponential"):
        topology = build_topology(name, CLIENTS)
        mine, expected = start[world.client].clone(), start.double()
        for t in range(3):
            world.transport.background(lambda: _mix(world, topology, t, mine)).wait()  # noqa: B023
            expected = torch.from_numpy(topology.matrix(t)).to(world.device) @ expected
        torch.testing.assert_close(mine, expected[world.client].float())


def _mix(world, topology, t, vector):
    sources, flying = topology.sources(world.client, t), []

    def land():
        pending, chunk, receives = flying.pop(0)
        pending.wait()
        chunk += sum(sources[peer.client] * (got - chunk) for peer, got in receives.items())

    for chunk in vector.split(70_000):
        receives = {Peer(client, 0): torch.empty_like(chunk) for client in sources}
        sends = {Peer(client, 0): chunk for client in topology.targets(world.client, t)}
        flying.append((world.transport.post(STAMP._replace(step=t), sends, receives), chunk, receives))
        if len(flying) == 2:
            land()
    land()


@scenario
def a_job_keeps_the_grad_mode_and_raises_at_wait(world):
    modes = []
    with torch.no_grad():
        world.transport.background(lambda: modes.append(torch.is_grad_enabled())).wait()
    assert modes == [False]
    pending = world.transport.background(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pending.wait()


@scenario
def data_moves_while_the_caller_does_not_wait(world):
    peer, size = Peer(world.client ^ 1, 0), 4_000_000
    got, arrived = torch.zeros(size, device=world.device), threading.Event()
    pending = world.transport.post(STAMP, {peer: torch.ones(size, device=world.device)}, {peer: got})
    deadline = time.monotonic() + 60
    while not got.all():
        assert time.monotonic() < deadline
        time.sleep(0.01)
    pending.wait()

    def job():
        world.transport.post(STAMP, {peer: got.clone()}, {peer: got}).wait()
        arrived.set()

    pending = world.transport.background(job)
    assert arrived.wait(60)
    pending.wait()


@scenario
def waiting_for_a_slow_neighbour_does_not_spin(world):
    peer, data = Peer(world.client ^ 1, 0), torch.zeros(2, 1000, device=world.device)
    _barrier(world, "idle")
    before = time.process_time()
    time.sleep(world.client % 2)
    world.transport.post(STAMP, {peer: data[0]}, {peer: data[1]}).wait()
    assert time.process_time() - before < 0.25


@scenario
def a_wrong_stamp_is_refused_by_name(world):
    data = torch.zeros(5, device=world.device)
    if world.client == 0:
        world.transport.post(STAMP._replace(step=3), {Peer(1, 0): data}, {}).wait()
    if world.client == 1:
        with pytest.raises(LinkError, match=r"client 0 .* out of step.*step=3.*step=2"):
            settle(world, world.transport.post(STAMP, {}, {Peer(0, 0): data}))


@scenario
def a_wrong_size_is_refused_by_name_and_overruns_nothing(world):
    data = torch.zeros(100, device=world.device)
    if world.client == 2:
        world.unanswered = world.transport.post(STAMP, {Peer(3, 0): data + 1}, {})
    if world.client == 3:
        with pytest.raises(LinkError, match=r"client 2 .* sent 400 bytes.* 20 bytes"):
            settle(world, world.transport.post(STAMP, {}, {Peer(2, 0): data[:5]}))
        assert not data[5:].any()


@scenario
def a_silent_neighbour_is_named_at_the_timeout(world):
    if world.client == 0:
        set_timeout(world, 0.5)
        try:
            with pytest.raises(LinkError, match=r"no answer from client 2 .* in 0.5 s"):
                settle(
                    world, world.transport.post(STAMP, {}, {Peer(2, 0): torch.zeros(5, device=world.device)})
                )
        finally:
            set_timeout(world, 120)


@scenario
def a_client_that_has_left_is_named_without_waiting_for_the_timeout(world):
    if world.client == 3:
        world.close()
        return
    if world.client == 2:
        with pytest.raises(LinkError, match=r"lost client 3"):
            settle(world, world.transport.post(STAMP, {}, {Peer(3, 0): torch.zeros(5, device=world.device)}))
    if not world.site:  # where the others go on
        with pytest.raises(LinkError, match=r"lost .*client"):
            _barrier(world, "after")


def run_all(world, skipped=()):
    """Return each scenario's traceback on this client, or None."""
    outcomes = {}
    world.transport.connect(others(world)[:1] if world.client < 2 else [])
    world.transport.connect(others(world))
    for name, function in SCENARIOS.items():
        if name not in skipped:
            _barrier(world, name)
            try:
                function(world)
                outcomes[name] = None
            except (Exception, pytest.fail.Exception):
                outcomes[name] = traceback.format_exc()
    world.close()
    return outcomes


def _barrier(world, name):
    if hasattr(world.transport, "_roster"):
        # Past the transport's own gather, which over NCCL repeats the error of a broken link.
        world.transport._roster.gather(None)
    else:
        world.survey(name, None)


if __name__ == "__main__":
    folder, transport, *skipped = sys.argv[1:]
    world = join(CLIENTS, transport=transport, timeout=120)
    Path(folder, f"{world.client}.json").write_text(json.dumps(run_all(world, skipped)))
