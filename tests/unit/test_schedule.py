from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deca_ds.algorithm.schedule import Schedule


@given(st.integers(1, 30), st.integers(0, 2000))
def test_a_fitted_run_gives_all_blocks_nearly_equal_steps_and_ends_with_a_round(blocks, extra):
    total = blocks + extra
    schedule = Schedule.fit(blocks, None, total)
    positions = [schedule.at(step) for step in range(total)]
    lengths = Counter(position.visit for position in positions)
    assert max(lengths.values()) - min(lengths.values()) <= 1
    assert all(position.length == lengths[position.visit] <= 72 for position in positions)
    assert positions[-1].last and positions[-1].block == blocks - 1


@pytest.mark.parametrize("inner_steps", [None, 7])
def test_under_linear_decay_every_block_gets_a_like_mean_rate(inner_steps):
    schedule, rates = Schedule.fit(5, inner_steps, 84), [[] for _ in range(5)]
    for step in range(84):
        rates[schedule.at(step).block].append(1 - schedule.own_time(step) / 84)
    assert [sum(own) / len(own) for own in rates] == pytest.approx([0.5] * 5, abs=0.02)
