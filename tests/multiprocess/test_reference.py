"""Real processes, under every sharding, follow the plain reference."""

import functools

import pytest
import torch

from tests import reference, toys
from tests.ranks import run_ranks
from tests.reference import distance

SHARDINGS = ["plain", 0, 1, 2, 3, "fsdp2"]
TWO_ROUNDS = 24
PAPER = toys.SETTINGS | {"eps": 1e-8, "preset": "paper"}


def _paper():
    toys.start(clients=4)
    results = {}
    for sharding in ("plain", 0):
        client = toys.Client(toys.toy(), sharding, **PAPER).train(TWO_ROUNDS)
        own = client.weights()
        client.optimizer.finish()
        results[sharding] = own, client.weights()
    return results


@functools.cache
def paper_run():
    return run_ranks(4, _paper)


@pytest.mark.parametrize("sharding", ["plain", 0])
def test_four_clients_on_a_ring_follow_the_paper_and_end_on_their_average(sharding):
    expected = toys.expected(toys.toy(), 4, TWO_ROUNDS, rule="paper", settings=PAPER)
    assert distance(expected[0], expected[2]) > 1e-3
    for results, wanted in zip(paper_run(), expected, strict=True):
        own, final = results[sharding]
        assert distance(own, wanted) < 1e-5
        assert distance(final, reference.average(expected)) < 1e-5
        assert distance(final, paper_run()[0][sharding][1]) == 0


@pytest.mark.parametrize("line", reference.LINES["paper"])
def test_every_line_of_the_rule_matters_to_that_comparison(line):
    damaged = toys.expected(toys.toy(), 4, TWO_ROUNDS, rule="paper", settings=PAPER, without=line)
    assert distance(paper_run()[0]["plain"][0], damaged[0]) > 5e-5


def test_rows_that_no_client_sees_stay_bit_identical():
    table = paper_run()[0]["plain"][1]["table.weight"]
    assert torch.equal(table[toys.SEEN :], toys.toy().table.weight[toys.SEEN :])
    assert (table[: toys.SEEN] != toys.toy().table.weight[: toys.SEEN]).all()


# The last steps stop in the middle of a block, where clients that gossip still differ.
CASES = {
    "exact": {"tied": False, "steps": TWO_ROUNDS + 5},
    "exact, tied, overlapped": {"tied": True, "steps": 18 + 5, "overlap": True},
    "tracking": {"tied": False, "steps": TWO_ROUNDS + 5},
    "tracking, tied, overlapped": {"tied": True, "steps": 18 + 5, "overlap": True},
}
# With a smaller eps, Adam turns the round-off of a gradient near zero into 1e-5, in the reference too.
RATES = toys.SETTINGS | {"eps": 1e-4}
SHARES = [1.0, 3.0, 0.5]


def _sharded(shards, mixes):
    world = toys.start(clients=len(shards), shards=shards)
    results = {}
    for mix in mixes:
        for case, options in CASES.items():
            own = {"client_weight": SHARES[world.client]}
            if case.startswith("tracking"):
                own = {"topology": {"matrix": reference.one_way(len(shards))}, "signal": "tracking"}
            client = toys.Client(
                toys.toy(options["tied"]),
                mix[world.client],
                accumulation=2,
                grouped=True,
                max_grad_norm=0.3,
                overlap=options.get("overlap", False),
                **own | RATES,
            )
            results[mix, case] = client.train(options["steps"]).weights()
    return world.client, results


@functools.cache
def sharded_run(shards, mixes):
    return run_ranks(sum(shards), _sharded, shards, mixes)


@functools.cache
def sharded_reference(clients, case, without=None):
    options = CASES[case]
    return toys.expected(
        toys.toy(options["tied"]),
        clients,
        options["steps"],
        rule=case.partition(",")[0],
        settings=RATES,
        shares=SHARES[:clients],
        clip=0.3,
        graph=reference.one_way,
        group_of=toys.group_of,
        without=without,
    )


LAUNCHES = {
    (2, 2): tuple((sharding, sharding) for sharding in SHARDINGS),
    (3, 3): ((1, 1), (3, 3), ("fsdp2", "fsdp2")),
    (1, 2, 3): ((3, "fsdp2", 2), ("plain", 3, "fsdp2")),
}
every_mix = pytest.mark.parametrize(
    ("shards", "mix"), [(s, mix) for s in LAUNCHES for mix in LAUNCHES[s]], ids=str
)


@pytest.mark.parametrize("case", CASES)
@every_mix
def test_sharded_clients_equal_the_unsharded_reference(shards, mix, case):
    expected = sharded_reference(len(shards), case)
    assert (distance(expected[0], expected[1]) > 1e-3) == case.startswith("tracking")
    for client, results in sharded_run(shards, LAUNCHES[shards]):
        assert distance(results[mix, case], expected[client]) < 1e-5


@every_mix
def test_clients_that_sum_hold_the_same_bits_in_the_middle_of_a_block(shards, mix):
    (_, first), *others = sharded_run(shards, LAUNCHES[shards])
    for _, results in others:
        assert distance(results[mix, "exact"], first[mix, "exact"]) == 0


@pytest.mark.parametrize(
    ("rule", "line"), [(r, line) for r in ("exact", "tracking") for line in reference.LINES[r]]
)
def test_every_line_of_the_other_rules_matters_too(rule, line):
    shards = (1, 2, 3)
    _, results = sharded_run(shards, LAUNCHES[shards])[0]
    assert distance(results[LAUNCHES[shards][0], rule], sharded_reference(3, rule, line)[0]) > 5e-5
