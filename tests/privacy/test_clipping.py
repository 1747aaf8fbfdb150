"""What one unit can add to a step's sum."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer

import deca_ds
from deca_ds.errors import ConfigError
from tests import toys
from tests.fast import zoo
from tests.fast.models import CONFIGS, VOCAB, build, draw, flat, padded
from tests.privacy.steps import (
    CLIP,
    SETTINGS,
    begin,
    clip,
    clipped_sum,
    expected_sum,
    factors_of,
    private,
    stir_adapters,
)  # fmt: skip
from tests.ranks import run_ranks

EXAMPLES, UNITS = draw((9, 4, 14, 7, 4)), [0, 1, 1, 2, 3]
ONE_BY_ONE = {"mixtral", "lfm2", "doge"}


def check_every_block(plain, rank, norm=CLIP, checkpointing=False):
    model = copy.deepcopy(plain)
    if checkpointing:
        model.activation_checkpointing_enable()
    optimizer, mixed = private(model, rank, clip_norm=norm)
    for at, block in enumerate(optimizer.blocks):
        optimizer._visits.state = None
        optimizer._visits.go_to(at)
        expected = expected_sum(plain, block.names, factors_of(model), EXAMPLES, UNITS, norm)
        found = clipped_sum(optimizer, EXAMPLES, UNITS, mixed)
        assert (found - expected).norm() < 2e-4 * expected.norm(), block.name
    return mixed


@pytest.mark.parametrize(("tied", "rank"), [(True, 2), (False, 0)])
@pytest.mark.parametrize("name", CONFIGS)
def test_the_sum_is_that_of_each_unit_s_own_clipped_gradient(name, tied, rank):
    assert check_every_block(build(name, tied), rank) == (name not in ONE_BY_ONE)


@pytest.mark.parametrize("name", ["llama-bias", "gemma3"])
def test_small_gradients_stay_whole_also_when_layers_are_computed_again(name):
    check_every_block(build(name, tied=True), 2, norm=1e4, checkpointing=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", zoo.KINDS)
def test_every_family_that_takes_several_units_in_a_pass(kind):
    if not deca_ds.fast_step(zoo.build(kind)).separates_examples():
        pytest.skip("it takes one unit in a pass")
    optimizer, _ = private(zoo.build(kind))
    for at in range(len(optimizer.blocks)):
        optimizer._visits.state = None
        optimizer._visits.go_to(at)
        found, expected = (clipped_sum(optimizer, EXAMPLES, UNITS, mixed) for mixed in (True, False))
        assert (found - expected).norm() <= 1e-3 * expected.norm()


def test_the_sum_is_the_one_that_opacus_clips():
    plain = build("neox")
    optimizer, _ = private(copy.deepcopy(plain), 0, blocks=[["*"]])
    found = clipped_sum(optimizer, EXAMPLES, [*range(len(EXAMPLES))], True)

    batch, wrapped = padded(EXAMPLES), GradSampleModule(plain, loss_reduction="sum")
    logits = wrapped(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    torch.nn.functional.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], reduction="sum").backward()
    settings = {
        "noise_multiplier": 0,
        "max_grad_norm": CLIP,
        "expected_batch_size": 1,
        "loss_reduction": "sum",
    }
    DPOptimizer(torch.optim.SGD(plain.parameters(), 0), **settings).clip_and_accumulate()
    torch.testing.assert_close(found, torch.cat([p.summed_grad.flatten() for p in plain.parameters()]))


@given(
    st.lists(st.integers(2, 20), min_size=2, max_size=6), st.integers(0, 3), st.booleans(), st.integers(0, 99)
)
def test_one_example_moves_the_sum_by_at_most_the_clip(lengths, block, half, seed):
    model = build(tied=True).to(torch.bfloat16 if half else torch.float32)
    optimizer, _ = private(model)
    optimizer._visits.go_to(block)
    examples = draw(lengths, seed)
    whole, rest, alone = (
        clipped_sum(optimizer, some, [*range(len(some))], True)
        for some in (examples, examples[1:], examples[:1])
    )
    assert 0.5 * CLIP < alone.norm() <= CLIP
    # In 16 bits, the others' round-off depends on the shape of the batch.
    assert (whole - rest).norm() <= CLIP * (1.02 if half else 1.00001)


@pytest.mark.parametrize("mixed", [True, False])
def test_a_unit_that_is_not_finite_adds_nothing_and_spoils_no_other(mixed):
    model = build()
    model.model.embed_tokens.weight.data[VOCAB - 1] = torch.nan
    optimizer, _ = private(model)
    sound = [(ids % (VOCAB - 1), labels) for ids, labels in EXAMPLES[:3]]
    spoiled = (torch.full((6,), VOCAB - 1), torch.ones(6, dtype=torch.long))
    for block in range(len(optimizer.blocks)):
        optimizer._visits.state = None
        optimizer._visits.go_to(block)
        found = clipped_sum(optimizer, [sound[0], spoiled, *sound[1:]], [0, 1, 2, 3], mixed)
        torch.testing.assert_close(found, clipped_sum(optimizer, sound, [0, 1, 2], mixed))


def test_only_what_was_clipped_is_summed():
    model = build()
    optimizer, _ = private(model)
    expected = clipped_sum(optimizer, EXAMPLES, UNITS, True)
    model(**flat(EXAMPLES)).loss.backward()
    optimizer.accumulate()
    assert torch.equal(optimizer._visits.state.gradient, expected)
    optimizer.step()
    model(**flat(EXAMPLES)).loss.backward()
    with pytest.raises(ConfigError, match="without a clipped batch"):
        optimizer.step()


def test_a_batch_that_leaves_the_fast_step_is_refused():
    model = build()
    optimizer, _ = private(model)
    with pytest.raises(ConfigError, match="takes the plain step"):
        clip(optimizer, EXAMPLES, UNITS, True, lambda **inputs: model(**inputs, output_hidden_states=True))


def sharded_sums(sharding, name):
    """Of each block, with all units and without the first. The second rank then has none in its last pass."""
    world, model = toys.start(1), build(name, tied=True)
    step, settings = deca_ds.fast_step(model), SETTINGS | {"adapter_rank": 2}
    if sharding == "fsdp2":
        call, backward = toys.shard(model, model.model.layers), torch.Tensor.backward
        optimizer = deca_ds.DECA(model, **settings)
    else:
        call = toys.engine(model, sharding, settings)
        backward, optimizer = call.backward, call.optimizer.deca
    begin(optimizer)
    stir_adapters(optimizer)
    mixed, sums = step.separates_examples(), []
    for block in range(len(optimizer.blocks)):
        for passes in ([[0], [1, 2], [3], [4]], [[1, 2], [3], [4], []]):
            optimizer._visits.state = None
            optimizer._visits.go_to(block)
            for own in passes[world.shard :: 2]:
                clip(optimizer, [EXAMPLES[i] for i in own or [0]], [0] * len(own), mixed, call, backward)
            state = optimizer._visits.state
            parts = [(part.flat.segments, part.gradient) for part in (state, state.adapters)]
            sums.append(
                {s.piece.name: values[s.place].clone() for segments, values in parts for s in segments}
            )
    return sums, [block.names for block in optimizer.blocks], factors_of(model)


@pytest.mark.parametrize(
    ("sharding", "name"),
    [(3, "llama"), ("fsdp2", "llama"), (2, "gemma3"), (3, "mixtral"), ("fsdp2", "mixtral")],
)
def test_ranks_that_shard_a_model_clip_whole_units(sharding, name):
    (first, blocks, factors), (second, *_) = run_ranks(2, sharded_sums, sharding, name)
    for at, names in enumerate(blocks):
        whole, rest = (
            torch.cat(
                [rank[i][key] for key in (*names, "adapters_a", "adapters_b") for rank in (first, second)]
            )
            for i in (2 * at, 2 * at + 1)
        )
        expected = expected_sum(build(name, tied=True), names, factors, EXAMPLES, UNITS)
        assert (whole - expected).norm() < 2e-4 * expected.norm()
        assert 0.5 * CLIP < (whole - rest).norm() <= CLIP * 1.00001
