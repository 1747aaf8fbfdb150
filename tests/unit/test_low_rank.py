"""The sum for slow links."""

import copy

import networkx as nx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import deca_ds
from deca_ds.errors import ConfigError
from deca_ds.rules.exact import Exact
from deca_ds.sites.transport import SiteTransport
from deca_ds.transport.base import FETCH
from tests import toys
from tests.fast.models import build, draw, flat
from tests.ranks import run_ranks
from tests.reference import distance
from tests.sites.faults import Fault, Story
from tests.sites.test_masks import SIZE, eavesdrop, write_sites


def summed(gradients, rank):
    """`gradients` are [step, client, row, column]. Gives each client's totals, and what it has left unsent."""
    steps, clients, *shape = gradients.shape

    def client(model, world):
        totals = []

        class Recording(Exact):
            def step(self, block, exchange):
                exchange.sum(block.g)
                totals.append(block.g.view(shape).clone())

        optimizer = deca_ds.DECA(
            model, world=world, rule=Recording, gradient_rank=rank, inner_steps=steps + 1
        )
        for gradient in gradients[:, world.client]:
            model.weight.grad = gradient.clone()
            optimizer.step()
        return torch.stack(totals), optimizer._visits.state.lasting["unsent"].view(shape)

    return zip(*deca_ds.simulate(nn.Linear(shape[1], shape[0], bias=False), clients, client), strict=True)


@given(
    st.sampled_from([1, 3, 8, 9]),
    st.sampled_from([(1, 1), (3, 100), (40, 30), (300, 20)]),
    st.sampled_from([1, 4]),
    st.integers(-8, 3),
)
def test_all_get_the_same_bits_and_nothing_is_lost(clients, shape, rank, power):
    gradients = torch.randn(5, clients, *shape, generator=torch.Generator().manual_seed(0)) * 10.0**power
    totals, unsent = summed(gradients, rank)
    assert all(torch.equal(totals[0], other) for other in totals)
    torch.testing.assert_close(
        totals[0].sum(0) + sum(unsent), gradients.sum((0, 1)), atol=10.0 ** (power - 4), rtol=0
    )


@pytest.mark.parametrize("size", [1e-7, 1e-3, 10])
def test_a_gradient_of_low_rank_soon_goes_nearly_whole(size):
    torch.manual_seed(0)
    shares = size * torch.randn(200, 2) @ torch.randn(4, 2, 2) @ torch.randn(2, 90)
    shares[:, 7] = 0
    (totals, *_), _ = summed(shares.expand(20, -1, -1, -1), 4)
    assert (totals[12:].mean(0) - shares.sum(0)).norm() < 0.1 * shares.sum(0).norm()
    assert not totals[:, 7].any()


def test_sites_mask_the_code(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.sites.test_masks.SIZE", SIZE // 128)
    sent, results = eavesdrop(write_sites(tmp_path, nx.path_graph(3)), gradient_rank=1)
    lanes = torch.cat(sent[0] + sent[2]).view(torch.uint8).float()
    assert lanes.std() > 70 and torch.equal(results[0][2], results[2][2]) and (results[0][2] != 1).any()


def trained(model, world, **settings):
    deca_ds.fast_step(model)
    optimizer = deca_ds.DECA(model, world=world, preset="wan", total_steps=12, inner_steps=3, **settings)
    for step in range(12):
        model(**flat(draw(seed=10 * step + world.client))).loss.backward()
        optimizer.step()
    optimizer.finish()
    return copy.deepcopy(model.state_dict())


def test_a_sum_that_travels_during_the_next_pass_gives_the_same_model(monkeypatch):
    pending, real = [], deca_ds.DECA.settle
    monkeypatch.setattr(
        deca_ds.DECA, "settle", lambda self: pending.append(bool(self._pending)) or real(self)
    )
    found = deca_ds.simulate(build(num_hidden_layers=5), 3, trained)
    assert any(pending)
    step = deca_ds.DECA.step
    monkeypatch.setattr(deca_ds.DECA, "step", lambda self: (step(self), real(self)))
    expected = deca_ds.simulate(build(num_hidden_layers=5), 3, trained)
    assert distance(found[0], expected[0]) == distance(found[0], found[2]) == 0
    assert all(
        (found[0][name] != start).any() for name, start in build(num_hidden_layers=5).state_dict().items()
    )


def unlike_clients():
    world = toys.start(3, [1, 2, 2])
    model = build(num_hidden_layers=5)
    deca_ds.fast_step(model)
    settings = {"preset": "wan", "total_steps": 9, "inner_steps": 3}
    if world.client == 1:
        call = toys.engine(model, 3, settings)
        optimizer, backward, step = call.optimizer.deca, call.backward, call.step
    else:
        call = toys.shard(model, model.model.layers) if world.client else model
        optimizer, backward = deca_ds.DECA(model, **settings), torch.Tensor.backward
        step = optimizer.step
    averaged, average = [], optimizer._network.mixer.average
    for number in range(9):
        backward(call(**flat(draw(seed=10 * number + world.client))).loss)
        optimizer._network.mixer.average = lambda x, ranges, *rest: (
            averaged.extend(ranges) or average(x, ranges, *rest)
        )
        step()
    optimizer.finish()
    return {name: optimizer.shards.full(name).clone() for name in optimizer.shards.parameters}, averaged


def test_clients_that_shard_differently_keep_the_same_bits_without_an_average():
    (first, _), *others = found = run_ranks(5, unlike_clients)
    assert not any(distance(first, other) for other, _ in others) and not any(
        averaged for _, averaged in found
    )


@pytest.mark.parametrize(
    "fault", [Fault("kill", 1, 20, 1.0), Fault("cut", 2, 8, 2.0, (2,))], ids=["kill", "cut"]
)
def test_sites_keep_one_model_through_a_fault_and_lend_nothing_unsent(tmp_path, monkeypatch, fault):
    asked, post = set(), SiteTransport.post

    def noting(transport, stamp, sends, receives):
        asked.update([stamp.step] * (stamp.phase == FETCH))
        return post(transport, stamp, sends, receives)

    monkeypatch.setattr(SiteTransport, "post", noting)
    story = Story(tmp_path, nx.cycle_graph(4), [fault], preset="wan", overlap=True, inner_steps=6, pause=0.05)
    first, *others = story.run()
    story.assert_sums_were_whole()
    assert not any(distance(first, other) for other in others)
    assert asked == {0, 1, 2, 3, 4}  # x, m, v, the past totals, and the adapters' steps


def test_gossip_has_no_such_code():
    with pytest.raises(ConfigError, match="codes the exact sum"):
        deca_ds.DECA(toys.toy(), preset="wan", gossip_every=20)
