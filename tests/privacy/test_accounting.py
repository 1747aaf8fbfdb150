"""Sampling, noise and the account, each by itself."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from deca_ds.config import DecaConfig
from deca_ds.errors import ConfigError
from deca_ds.privacy.accounting import Mechanism, epsilon_of, noise_for
from deca_ds.privacy.ledger import Ledger
from deca_ds.privacy.randomness import Secret
from deca_ds.privacy.sampling import Sampler
from deca_ds.privacy.terms import Terms


def test_without_sampling_epsilon_is_that_of_the_gaussian_mechanism():
    """Balle and Wang's exact formula."""
    mu = math.sqrt(30) / 4

    def delta(epsilon):
        return stats.norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * stats.norm.cdf(
            -mu / 2 - epsilon / mu
        )

    exact = optimize.brentq(lambda epsilon: delta(epsilon) - 1e-5, 0, 50)
    assert exact <= epsilon_of({Mechanism(1, 4): 30}, 1e-5) <= 1.01 * exact


@pytest.mark.parametrize(("epsilon", "rate", "steps"), [(8, 0.04, 60), (0.5, 0.01, 200), (100, 1, 20)])
def test_the_noise_is_the_least_that_keeps_the_budget(epsilon, rate, steps):
    noise = noise_for(epsilon, 1e-5, rate, steps)
    spent, with_less = (epsilon_of({Mechanism(rate, x): steps}, 1e-5) for x in (noise, 0.9 * noise))
    assert spent <= epsilon < with_less


def test_the_noise_is_gaussian_and_no_seed_repeats_it():
    torch.manual_seed(0)
    first = Secret().normal(400_001, torch.device("cpu"))
    torch.manual_seed(0)
    second = Secret().normal(400_001, torch.device("cpu"))
    assert stats.kstest(first, "norm").pvalue > 1e-9 and 4 < first.abs().max() < 9.5
    for one, other in ((first, second), first[:-1].square().chunk(2)):
        assert abs(np.corrcoef(one, other)[0, 1]) < 0.015


@given(
    st.lists(st.integers(0, 15), min_size=1, max_size=60), st.integers(1, 5), st.integers(1, 3), st.booleans()
)
def test_hands_hold_whole_units_and_every_rank_gets_one(units, size, ranks, mixed):
    units = np.array(units)
    passes = Sampler(units, np.arange(len(units)) % 7, 1.0, bytes(32)).draw(size, ranks, mixed=mixed)
    assert {len(hands) for hands in passes} == {ranks}
    hands = [hand for hands in passes for hand in hands if hand.units]
    drawn = [example for hand in hands for example in hand.examples]
    assert len(set(drawn)) == len(drawn)
    assert np.array_equal(np.bincount(units[drawn]), np.bincount(units).clip(max=size))
    assert sum(len(set(hand.units)) for hand in hands) == len(set(units))
    for examples, own in hands:
        assert len(examples) <= size and own == sorted(own) and (mixed or not any(own))
        assert len(set(zip(own, units[examples], strict=True))) == len(set(own)) == own[-1] + 1


def test_each_unit_is_drawn_by_itself():
    sampler, taken = Sampler(np.arange(200), np.ones(200, int), 0.1, bytes(32)), np.zeros((1000, 200))
    for row in taken:
        row[[index for (hand,) in sampler.draw(8, 1, mixed=True) for index in hand.examples]] = 1
    assert taken.mean() == pytest.approx(0.1, abs=0.003) and taken.mean(0).min() > 0.05
    assert taken.sum(1).var() == pytest.approx(200 * 0.1 * 0.9, rel=0.2)


def test_an_empty_draw_is_still_a_step():
    ((hand,),) = Sampler(np.arange(3), np.ones(3, int), 1e-12, bytes(32)).draw(4, 1, mixed=True)
    assert hand.examples and not hand.units


@given(st.integers(1, 10**8))
def test_delta_is_below_one_over_the_units(units):
    assert Terms.fit(DecaConfig(), units).delta <= min(1e-5, 0.1001 / units)


def test_a_delta_that_protects_nobody_is_refused():
    with pytest.raises(ConfigError, match="would let one of 1,000 rows out"):
        Terms.fit(DecaConfig(delta=1e-3), 1000)


def test_the_ledger_outlives_a_crash_and_refuses_damage(tmp_path):
    ledger, one, other = Ledger(tmp_path / "ledger"), Mechanism(0.1, 1.5), Mechanism(0.2, 2)
    for job, mechanism in (("a", one), ("a", one), ("b", other)):
        ledger.charge(job, mechanism)
    ledger.path.write_bytes(ledger.path.read_bytes() + b'{"job":"a","ra')
    assert ledger.steps() == {one: 2, other: 1}
    ledger.charge("b", other)
    assert ledger.steps(["b"]) == {other: 2} and not ledger.path.stat().st_mode & 0o077
    ledger.path.write_bytes(ledger.path.read_bytes()[5:])
    with pytest.raises(ConfigError, match="a line is damaged"):
        ledger.steps()
    with pytest.raises(ConfigError, match="name a lasting file as 'ledger'"):
        Ledger(tmp_path / "absent/ledger").charge("a", one)
