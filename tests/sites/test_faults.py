"""Whatever befalls some sites, nothing hangs and all end with the same, trained model."""

import random
from contextlib import closing

import networkx as nx
import pytest
import torch

import deca_ds
from benchmarks.loopback_sites import write_sites
from tests import toys
from tests.sites.faults import DEADLINE, STEPS, Fault, Story
from tests.sites.network import in_threads, site_world

GRAPHS = [
    nx.cycle_graph(4),
    nx.complete_graph(4),
    nx.path_graph(3),
    nx.star_graph(3),
    nx.cycle_graph(5),
    nx.path_graph(2),
]
SETTINGS = [
    {},
    {"overlap": True},
    {"preset": "wan", "gossip_every": 2, "inner_steps": 6},
    {"compression": "int8", "inner_steps": 5},
]


def loss(weights):
    model = toys.toy()
    model.load_state_dict(weights)
    return sum(toys.loss_of(model, client, 999).item() for client in range(4)) / 4


def assert_one_trained_model(results):
    for weights in results[1:]:
        assert all(torch.equal(weights[name], results[0][name]) for name in weights)
    assert loss(results[0]) < loss(toys.toy().state_dict()) - 0.3


@pytest.mark.parametrize("settings", SETTINGS[:3], ids=["default", "overlap", "wan"])
def test_links_that_lose_messages_give_the_bits_of_one_launch(tmp_path, settings):
    story = Story(tmp_path, nx.cycle_graph(4), loss=0.004, deadline=5, dial_only=[1], **settings)

    def train(model, world):
        client = toys.Client(model, "plain", world=world, **story.settings).train(STEPS)
        client.optimizer.finish()
        return client.weights()

    expected = deca_ds.simulate(toys.toy(), 4, train)[0]
    for weights in story.run():
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["kill", "leave", "hang", "cut"])
def test_the_others_go_on_without_a_site_and_it_comes_back(tmp_path, kind):
    story = Story(tmp_path, nx.cycle_graph(4), [Fault(kind, 0, 14, 6 * DEADLINE, group=(0,))])
    assert_one_trained_model(story.run())
    assert all(len(taken) >= STEPS for taken in story.taken[1:])
    assert len(set(story.taken[0])) < STEPS


def test_after_a_split_the_majority_goes_on_and_the_rest_save_and_wait(tmp_path):
    story = Story(tmp_path, nx.cycle_graph(5), [Fault("cut", 0, 14, 6 * DEADLINE, group=(0, 1))])
    assert_one_trained_model(story.run())
    assert [bool(saves) for saves in story.saves] == [True, True, False, False, False]
    assert [len(set(taken)) == STEPS for taken in story.taken] == [False, False, True, True, True]


def test_after_an_even_split_nobody_goes_on_until_it_heals(tmp_path):
    story = Story(tmp_path, nx.cycle_graph(4), [Fault("cut", 0, 14, 6 * DEADLINE, group=(0, 1))])
    assert_one_trained_model(story.run())
    assert all(story.saves) and all(taken == list(range(STEPS)) for taken in story.taken)


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 200))]
)
def test_a_random_schedule_of_faults(tmp_path, seed):
    chance = random.Random(seed)
    graph = chance.choice(GRAPHS)
    faults = [
        Fault(
            chance.choice(["kill", "leave", "hang", "cut"]),
            chance.randrange(len(graph)),
            chance.randint(1, 36),
            chance.uniform(0, 3 * DEADLINE),
            tuple(chance.sample(sorted(graph), chance.randint(1, len(graph) - 1))),
        )
        for _ in range(chance.randint(1, 4))
    ]
    options = {"loss": chance.choice([0, 0.01]), "seed": seed, "dial_only": [chance.randrange(len(graph))]}
    assert_one_trained_model(Story(tmp_path, graph, faults, **options, **chance.choice(SETTINGS)).run())


def test_a_site_that_stops_early_keeps_the_last_agreed_model_and_says_so(tmp_path, caplog):
    files, models = write_sites(tmp_path, nx.path_graph(2), deadline=2), [toys.toy() for _ in range(2)]

    def train(site):
        with closing(site_world(files[site])) as world:
            client = toys.Client(models[site], "plain", world=world, total_steps=STEPS)
            agreed, own = client.train(3).weights(), client.train(2).weights()
            with client.optimizer.agreed():
                torch.testing.assert_close(client.weights(), agreed, rtol=0, atol=0)
            torch.testing.assert_close(client.weights(), own, rtol=0, atol=0)
            client.optimizer.finish()
            return client.weights(), own

    (first, first_own), (second, second_own) = in_threads(train, range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not any(
        torch.equal(own["body.0.up.weight"], first["body.0.up.weight"]) for own in (first_own, second_own)
    )
    assert f"leaves at step 5 of {STEPS}" in caplog.text
