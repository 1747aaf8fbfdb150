"""The prefix cache never changes a result, whatever happens to the weights."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deca_ds import fast_step
from deca_ds.model_status import status_of
from tests.fast.models import assert_same, blocks, build, draw, flat, outcome, spy, stock_loss, train_only

EXAMPLES = draw((9, 4, 14, 7, 11, 6))


def activate(model, block):
    names = blocks(model)[block]
    train_only(model, names)
    status_of(model).active = frozenset(names)


def write(model, names):
    """As the optimizer does: behind autograd's back, and announced."""
    for name in names:
        model.get_parameter(name).data.mul_(0.9).add_(0.01)
    status_of(model).changed(names)


def check(model, examples=EXAMPLES):
    """Compare with the stock forward, and return the rows that the first layer computed."""
    rows = []
    hook = model.model.layers[0].register_forward_pre_hook(spy(lambda _, args: rows.append(len(args[0]))))
    actual = outcome(model, model(**flat(examples)).loss)
    hook.remove()
    assert_same(actual, outcome(model, stock_loss(model, examples)))
    return sum(rows)


def warm(**settings):
    model = build(num_hidden_layers=5, **settings)
    cache = fast_step(model).cache
    activate(model, 3)
    assert check(model) > 0
    return model, cache


@given(
    st.booleans(),
    st.sampled_from([0, 3000, 10**6]),
    st.lists(
        st.tuples(st.sampled_from([0, 1, 1, 2, -1]), st.lists(st.integers(0, 5), min_size=1, max_size=3)),
        max_size=6,
    ),
)
def test_gradients_are_exact_while_it_fills_evicts_and_is_invalidated(tied, budget, steps):
    model = build(tied=tied, num_hidden_layers=4)
    cache, block = fast_step(model, budget).cache, 2
    for move, chosen in steps:
        block = (block + move) % len(blocks(model))
        activate(model, block)
        check(model, [EXAMPLES[index] for index in chosen])
        write(model, blocks(model)[block])
        assert cache.bytes <= budget


def test_examples_seen_before_resume_from_their_own_depths():
    model, cache = warm()
    activate(model, 4)
    assert check(model, EXAMPLES[:2]) == 0
    activate(model, 5)
    assert check(model, [*EXAMPLES, *draw((8,), seed=1)]) == 7
    assert (cache.hits, cache.misses) == (8, 7)


@pytest.mark.parametrize("cause", ["announced", "tied head", "load_state_dict", "in place", "dtype"])
def test_a_change_below_an_entry_drops_it(cause):
    model, _ = warm(tied=True)
    assert check(model) == 0
    if cause == "announced":
        write(model, blocks(model)[2])
    elif cause == "tied head":
        write(model, ["lm_head.weight"])
    elif cause == "load_state_dict":
        model.load_state_dict({name: 0.9 * value for name, value in model.state_dict().items()}, assign=True)
    elif cause == "in place":
        model.model.layers[1].mlp.up_proj.weight.mul_(2)
    else:
        model.double()
    assert check(model) > 0


def test_a_full_cache_keeps_its_entries_until_far_deeper_ones_come():
    model = build(num_hidden_layers=6)
    cache = fast_step(model, 2000).cache  # room for one
    first, second = ([example] for example in draw((9, 9)))
    activate(model, 2)
    assert [check(model, each) for each in (first, second, first, second)] == [8, 8, 0, 8]
    activate(model, 5)
    assert [check(model, each) for each in (second, second, first)] == [8, 0, 8]
    assert 0 < cache.bytes <= 2000


def test_dropout_is_drawn_afresh_for_every_step_and_example():
    model = build(attention_dropout=0.5)
    cache = fast_step(model).cache
    activate(model, -1)
    batch = flat([EXAMPLES[0]] * 2)
    losses = torch.cat([model(**batch, per_example=True).loss for _ in range(2)])
    assert len(losses.unique()) == 4
    assert cache.bytes == 0


def test_nothing_is_cached_without_an_optimizer_that_announces_its_writes():
    model, _ = warm()
    twin = copy.deepcopy(model)
    train_only(twin, blocks(twin)[3])
    assert [check(twin) > 0 for _ in range(2)] == [True, True]


def test_a_restored_cache_serves_the_same_bits():
    model, cache = warm()
    twin = build(num_hidden_layers=5)
    activate(twin, 3)
    fast_step(twin).load_cache(dict(sorted(cache.state_dict().items(), reverse=True)))
    assert list(fast_step(twin).cache.state_dict()) == list(cache.state_dict())
    assert check(twin) == 0
    results = (outcome(each, each(**flat(EXAMPLES[1:4])).loss) for each in (model, twin))
    torch.testing.assert_close(*results, atol=0, rtol=0)
    twin.model.layers[0].mlp.up_proj.weight.mul_(2)
    assert check(twin) > 0
