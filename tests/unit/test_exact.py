"""The sum over all clients, and the rule that is built on it."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar
from unittest.mock import patch

import networkx as nx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import deca_ds
from deca_ds.algorithm.topology import build_topology
from deca_ds.config import DecaConfig, OwnGraph
from deca_ds.errors import CheckpointError, ConfigError
from deca_ds.exchange.summing import add_up, length, plan_hops
from deca_ds.rules import Exact
from deca_ds.transport.base import Stamp
from deca_ds.world import local_worlds
from tests import reference, toys
from tests.manual import ROOT
from tests.reference import distance


@st.composite
def graphs(draw):
    """The edges of any connected graph: a tree, and some more."""
    clients = draw(st.integers(2, 7))
    edges = [(draw(st.integers(0, client - 1)), client) for client in range(1, clients)]
    more = st.lists(st.sampled_from(list(nx.complete_graph(clients).edges)), max_size=6)
    return clients, edges + draw(more)


def hops(topology, client, sizes):
    return plan_hops(topology, client, [(size, dict.fromkeys(topology.members, 0)) for size in sizes])


@given(
    graphs(),
    st.lists(st.integers(1, 900), min_size=1, max_size=3),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_every_client_gets_the_same_sum_from_its_neighbours_alone(graph, sizes, dtype):
    clients, topology = graph[0], build_topology(OwnGraph(edges=graph[1]), graph[0])
    before = torch.randn(clients, sum(sizes), generator=torch.Generator().manual_seed(sum(sizes)))
    after = before.clone()

    def client(world):
        planned = hops(topology, world.client, sizes)
        assert {peer.client for hop in planned for peer in hop.sends} <= set(
            topology.neighbours(world.client)
        )
        add_up(world.transport, planned, after[world.client].split(sizes), Stamp(0, 0, 0, 0), dtype)
        return sum(length(chunks) for hop in planned for chunks in hop.sends.values())

    with (
        patch("deca_ds.exchange.summing.SMALLEST_CHUNK", 16),
        patch("deca_ds.exchange.mixer.CHUNK_BUDGET", 256),
        ThreadPoolExecutor(clients) as pool,
    ):
        sent = sum(pool.map(client, local_worlds(clients, timeout=20)))
    assert (after == after[0]).all() and sent == 2 * (clients - 1) * sum(sizes)
    assert (after[0] - before.sum(0)).abs().max() < (1e-5 if dtype == torch.float32 else 0.1)


@pytest.mark.parametrize(
    ("graph", "most"), [("ring", 2.2), ("complete", 2), ("torus", 2.6), ("bipartite", 2.2)]
)
def test_on_a_graph_that_looks_alike_from_every_client_none_sends_much_more_than_two_blocks(graph, most):
    topology, size = build_topology(graph, 16), 2**26
    for client in range(16):
        sent = sum(length(chunks) for hop in hops(topology, client, [size]) for chunks in hop.sends.values())
        assert sent <= most * size


@settings(max_examples=10)
@given(graphs(), st.data())
def test_clients_on_any_graph_with_any_weights_train_the_model_of_one_client(graph, data):
    clients, edges = graph
    shares = data.draw(st.lists(st.sampled_from([0.01, 1.0, 7.0]), min_size=clients, max_size=clients))
    rates = toys.SETTINGS | {"eps": 1e-4}

    def run(model, world):
        own = {"topology": {"edges": edges}, "client_weight": shares[world.client], "max_grad_norm": 0.3}
        client = toys.Client(model, "plain", world=world, **rates, **own)
        return [client.train(1).weights() for _ in range(10)]

    first, *others = deca_ds.simulate(toys.toy(), clients, run)
    assert all(distance(mine, theirs) == 0 for own in others for mine, theirs in zip(first, own, strict=True))
    expected = toys.expected(toys.toy(), clients, 10, settings=rates, shares=shares, clip=0.3)[0]
    assert distance(first[-1], expected) < 1e-5


def test_clients_count_by_their_examples_unless_told_otherwise():
    def trained(examples, shares=(1, 1), **given):
        def run(model, world):
            client = toys.Client(model, "plain", world=world, client_weight=shares[world.client], **given)
            client.optimizer.weigh(examples[world.client])
            return client.train(3).weights()

        return deca_ds.simulate(toys.toy(), 2, run)[0]

    equal, heavy = trained([None, 30]), trained([None, None], shares=(0.5, 1.5))
    assert distance(equal, heavy) > 1e-3 and distance(trained([10, 30]), heavy) == 0
    assert distance(trained([10, 30], weighting="equal"), equal) == 0
    assert distance(trained([30, 10], shares=(0.5, 1.5)), heavy) == 0
    with pytest.raises(ConfigError, match=r"optimizer\.weigh"):
        trained([None, 30], weighting="examples")


class OtherHardware(Exact):
    """Rounds half of the elements up and half down, which no plain sum of their bits would show."""

    def step(self, block, exchange):
        super().step(block, exchange)
        if exchange.weight > 1:
            block.x[:100].view(torch.int32).add_(torch.tensor([1, -1], dtype=torch.int32).repeat(50))


def test_round_off_of_unlike_hardware_ends_with_the_visit_and_costs_nothing_on_like_hardware():
    def run(model, world, rule):
        client = toys.Client(model, "plain", world=world, rule=rule, client_weight=1 + world.client // 2)
        return client.train(2).weights(), client.train(10).weights(), world.transport.sent_bytes

    like, unlike = (
        deca_ds.simulate(toys.toy(), 3, lambda *args, r=r: run(*args, r)) for r in (Exact, OtherHardware)
    )
    assert 0 < distance(unlike[0][0], unlike[2][0]) < 1e-6
    assert distance(unlike[0][1], unlike[2][1]) == 0 and distance(unlike[0][1], like[0][1]) < 1e-4
    assert like[0][2] < unlike[0][2]


def test_a_step_in_which_no_client_has_a_finite_gradient_changes_nothing():
    def run(model, world):
        client = toys.Client(model, "plain", world=world, weight_decay=0.1)
        return client.train(1).weights(), client.train(1, lambda step: torch.inf).weights()

    for before, after in deca_ds.simulate(toys.toy(), 3, run):
        assert distance(before, after) == 0


@pytest.mark.parametrize(("dtype", "number"), [(torch.float32, 4), (torch.bfloat16, 2)])
def test_the_mean_client_sends_under_two_numbers_an_element_and_holds_16_bytes(dtype, number):
    def run(model, world):
        optimizer = deca_ds.DECA(model, world=world, inner_steps=4)
        for _ in range(5):
            model.weight.sum().backward()
            optimizer.step()
        held = sum(values.nbytes for values in optimizer.state_dict()["slices"].values())
        return world.transport.sent_bytes / 5, held + optimizer._visits.state.gradient.nbytes

    sent, held = zip(*deca_ds.simulate(nn.Linear(512, 512, bias=False, dtype=dtype), 8, run), strict=True)
    assert sum(sent) / 8 / 512**2 == pytest.approx(2 * 7 / 8 * number, rel=0.01)
    assert set(held) == {16 * 512**2}


@pytest.mark.parametrize(
    "setting",
    [
        {"gossip_every": 2},
        {"stagger": True},
        {"compression": "int8"},
        {"closing_average": False},
        {"closing_compression": "int8"},
        {"topology": "one-peer-exponential"},
        {"topology": {"matrix": reference.one_way(3)}},
    ],
    ids=str,
)
def test_a_setting_of_gossip_selects_tracking_and_is_refused_beside_exact(setting):
    assert DecaConfig.parse(setting).signal == "tracking"
    with pytest.raises(ConfigError, match=f"'{next(iter(setting))}' belongs to gossip"):
        DecaConfig.parse(setting | {"signal": "exact"})

    def run(model, world):
        client = toys.Client(model, "plain", world=world, **setting | {"inner_steps": 6}).train(24)
        client.optimizer.finish()

    deca_ds.simulate(model := toys.toy(), 3, run)
    assert toys.loss_of(model, 0, 99) < toys.loss_of(toys.toy(), 0, 99) - 0.2


def test_other_settings_leave_the_default_rule():
    for given_settings in ({"topology": {"matrix": reference.ring(4)}}, DecaConfig().model_dump()):
        assert DecaConfig.parse(given_settings).signal == "exact"


def test_a_state_from_the_middle_of_gossip_goes_on_under_gossip_and_never_under_exact():
    def run(model, world):
        saved = toys.Client(model, "plain", world=world, signal="tracking").train(4).optimizer.state_dict()
        with pytest.raises(CheckpointError, match="under gossip"):
            toys.Client(model, "plain", world=world, signal="exact").optimizer.load_state_dict(saved)
        optimizer = toys.Client(model, "plain", world=world).optimizer
        optimizer.load_state_dict(saved)
        return optimizer.config.signal

    assert deca_ds.simulate(toys.toy(), 2, run) == ["tracking"] * 2


def test_a_rule_of_ones_own_has_its_buffers_made_and_saved():
    class Momentum(Exact):
        buffers: ClassVar = {"speed": "fp32"}

        def step(self, block, exchange):
            exchange.sum(block.g)
            block.x -= 0.01 * block.speed.lerp_(block.g, 0.5)

    def run(model, world, stop):
        client = toys.Client(model, "plain", world=world, rule=Momentum).train(stop)
        saved = client.optimizer.state_dict()
        client = toys.Client(model, "plain", world=world, rule=Momentum)
        client.optimizer.load_state_dict(saved)
        return {key.partition("/")[0] for key in saved["slices"]}, client.train(9 - stop).weights()

    (_, whole), (names, resumed) = (
        deca_ds.simulate(toys.toy(), 3, lambda *a, s=s: run(*a, s))[0] for s in (0, 4)
    )
    assert names == {"x", "speed"} and distance(whole, resumed) == 0
    with pytest.raises(ConfigError, match="in place of 'signal'"):
        deca_ds.DECA(toys.toy(), rule=Momentum, signal="paper")


def test_the_example_of_a_rule_learns(capsys):
    runpy.run_path(str(ROOT / "examples/own_rule.py"), run_name="__main__")
    before, _, after = capsys.readouterr().out.split()[-3:]
    assert float(after) < float(before) / 20


def test_the_first_clients_learning_rate_holds_for_all():
    def run(model, world, factors):
        client = toys.Client(model, "plain", world=world, grouped=True)
        for group in client.optimizer.param_groups:
            group["lr"] *= factors[world.client]
        return client.train(5).weights()

    same, _ = deca_ds.simulate(toys.toy(), 2, lambda *args: run(*args, [0.5, 0.5]))
    for weights in deca_ds.simulate(toys.toy(), 2, lambda *args: run(*args, [0.5, 3])):
        assert distance(weights, same) == 0


@pytest.mark.parametrize(("graph", "clients"), [("ring", 4), ("ring", 8), ("torus", 16)])
def test_an_8b_model_s_sum_takes_a_few_dozen_nccl_calls(graph, clients):
    topology = build_topology(graph, clients)
    parts = [(size, dict.fromkeys(topology.neighbours(0), 0)) for size in (436 * 10**6, 42 * 10**6, 500, 500)]
    assert sum(len({*hop.sends, *hop.receives}) for hop in plan_hops(topology, 0, parts, nccl=True)) <= 72
