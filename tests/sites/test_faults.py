"""Whatever befalls some sites, nothing hangs and all end with the same, trained model."""

import copy
import random
from contextlib import closing

import networkx as nx
import pytest
import torch

import deca_ds
from benchmarks.loopback_sites import write_sites
from tests import toys
from tests.sites.faults import DEADLINE, STEPS, Fault, Killed, Story
from tests.sites.network import site_world
from tests.threads import in_threads

GRAPHS = [
    nx.cycle_graph(4),
    nx.complete_graph(4),
    nx.path_graph(3),
    nx.star_graph(3),
    nx.cycle_graph(5),
    nx.path_graph(2),
]
SETTINGS = [
    {"adapter_rank": 2},
    {"overlap": True},
    toys.THRIFTY | {"inner_steps": 6},
    {"signal": "tracking", "overlap": True},
    {"compression": "int8", "inner_steps": 5},
]
#: The default rule, with short visits and with visits in which most faults begin and end.
ADAPTERS = {"adapter_rank": 2}
EXACT = [
    ADAPTERS,
    {"overlap": True},
    {"inner_steps": 6, "max_grad_norm": 0.5} | ADAPTERS,
    {"inner_steps": 6, "overlap": True},
]


def loss(weights):
    model = toys.toy()
    model.load_state_dict(weights)
    return sum(toys.loss_of(model, client, 999).item() for client in range(4)) / 4


def assert_one_trained_model(results):
    for weights in results[1:]:
        assert all(torch.equal(weights[name], results[0][name]) for name in weights)
    assert loss(results[0]) < loss(toys.toy().state_dict()) - 0.3


@pytest.mark.parametrize("settings", SETTINGS[:4], ids=["default", "overlap", "thrifty", "tracking"])
def test_links_that_lose_messages_give_the_model_of_one_launch(tmp_path, settings):
    """To the bit, but for the rounding of a masked sum."""
    story = Story(tmp_path, nx.cycle_graph(4), loss=0.004, deadline=5, dial_only=[1], **settings)

    def train(model, world):
        client = toys.Client(model, "plain", world=world, **story.settings).train(STEPS)
        client.optimizer.finish()
        return client.weights()

    expected = deca_ds.simulate(toys.toy(), 4, train)[0]
    for weights in story.run():
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-4 * (settings in EXACT))


@pytest.mark.parametrize("kind", ["kill", "leave", "hang", "cut"])
def test_the_others_go_on_without_a_site_and_it_comes_back(tmp_path, kind):
    story = Story(tmp_path, nx.cycle_graph(4), [Fault(kind, 0, 14, 6 * DEADLINE, group=(0,))], **ADAPTERS)
    assert_one_trained_model(story.run())
    story.assert_sums_were_whole()
    assert all(len(taken) >= STEPS - 2 for taken in story.taken[1:])
    assert len(set(story.taken[0])) < STEPS


@pytest.mark.parametrize("piece", range(17, 29))
@pytest.mark.parametrize("settings", EXACT[:2], ids=["adapters", "overlap"])
def test_a_sum_in_which_a_site_dies_holds_for_all_who_stay_or_for_none(tmp_path, piece, settings):
    """On a ring of four, each site's messages of two steps: the last of them reach only some of the others."""
    fault = Fault("kill", 0, piece, 3 * DEADLINE)
    story = Story(tmp_path, nx.cycle_graph(4), [fault], inner_steps=STEPS, blocks=[["*"]], **settings)
    assert_one_trained_model(story.run())
    story.assert_sums_were_whole()


def test_a_site_drops_out_and_comes_back_within_one_visit(tmp_path):
    fault, length = Fault("leave", 0, 9, DEADLINE), {"inner_steps": 150, "total_steps": 150, "pause": 0.02}
    story = Story(tmp_path, nx.cycle_graph(4), [fault], blocks=[["*"]], **length, **ADAPTERS)
    assert_one_trained_model(story.run())
    story.assert_sums_were_whole()
    members = [len(sites) for _, sites in sorted(story.sums.items())]
    assert members[0] == members[-1] == 4 and 3 in members


def test_after_a_split_the_majority_goes_on_and_the_rest_save_and_wait(tmp_path):
    story = Story(tmp_path, nx.cycle_graph(5), [Fault("cut", 0, 14, 6 * DEADLINE, group=(0, 1))])
    assert_one_trained_model(story.run())
    assert [bool(saves) for saves in story.saves] == [True, True, False, False, False]
    assert [len(set(taken)) >= STEPS - 2 for taken in story.taken] == [False, False, True, True, True]


def test_after_an_even_split_nobody_goes_on_until_it_heals(tmp_path):
    story = Story(tmp_path, nx.cycle_graph(4), [Fault("cut", 0, 14, 6 * DEADLINE, group=(0, 1))])
    assert_one_trained_model(story.run())
    assert all(story.saves) and all(len(taken) >= STEPS - 1 for taken in story.taken)


@pytest.mark.parametrize(
    ("rule", "seed"),
    [
        pytest.param(rule, seed, marks=[pytest.mark.slow] * (seed >= 2))
        for rule, count in (("exact", 200), ("gossip", 40))
        for seed in range(count)
    ],
)
def test_a_random_schedule_of_faults(tmp_path, rule, seed):
    chance = random.Random(seed)
    graph = chance.choice(GRAPHS)
    faults = [
        Fault(
            chance.choice(["kill", "leave", "hang", "cut"]),
            chance.randrange(len(graph)),
            chance.randint(1, 120 if rule == "exact" else 36),
            chance.uniform(0, 3 * DEADLINE),
            tuple(chance.sample(sorted(graph), chance.randint(1, len(graph) - 1))),
        )
        for _ in range(chance.randint(1, 4))
    ]
    options = {"loss": chance.choice([0, 0.01]), "seed": seed, "dial_only": [chance.randrange(len(graph))]}
    story = Story(
        tmp_path, graph, faults, **options, **chance.choice(EXACT if rule == "exact" else SETTINGS[2:])
    )
    assert_one_trained_model(story.run())
    if rule == "exact":
        story.assert_sums_were_whole()


def test_a_site_that_stops_early_keeps_the_last_agreed_model_and_says_so(tmp_path, caplog):
    files, models = write_sites(tmp_path, nx.path_graph(2), deadline=2), [toys.toy() for _ in range(2)]

    def train(site):
        with closing(site_world(files[site])) as world:
            client = toys.Client(models[site], "plain", world=world, total_steps=STEPS, signal="tracking")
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


def test_a_checkpoint_made_while_a_visit_closes_does_not_take_its_last_step_again(tmp_path):
    files, settings = (
        write_sites(tmp_path, nx.path_graph(2), deadline=0.5),
        {"total_steps": 6, "blocks": [["*"]]},
    )
    models, saved = [toys.toy() for _ in range(2)], {}

    def stop(site, client):
        saved[site] = copy.deepcopy(client.optimizer.state_dict())
        raise Killed

    def first_life(site):
        with closing(site_world(files[site])) as world, pytest.raises(Killed):
            client = toys.Client(models[site], "plain", world=world, **settings).train(2)
            if site:  # it has its part in the visit's last sum, and dies before the closing
                before = copy.deepcopy(client.optimizer.state_dict())
                client.optimizer.membership.close = lambda state: (
                    saved.update({site: before}) or stop(None, client)
                )
            client.optimizer.membership.while_waiting = lambda need: need == "now" and stop(site, client)
            client.train(1)

    def second_life(site):
        with closing(site_world(files[site])) as world:
            client = toys.Client(models[site], "plain", world=world, **settings)
            client.optimizer.load_state_dict(saved[site])
            client.optimizer.meet()
            return client.optimizer.steps, client.train(3).weights()

    in_threads(first_life, range(2))
    expected = deca_ds.simulate(
        toys.toy(),
        2,
        lambda model, world: toys.Client(model, "plain", world=world, **settings).train(6).weights(),
    )
    for steps, weights in in_threads(second_life, range(2)):
        assert steps == 3
        torch.testing.assert_close(weights, expected[0], rtol=0, atol=0)
