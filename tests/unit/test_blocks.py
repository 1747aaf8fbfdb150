import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from deca_ds.algorithm.blocks import plan_blocks
from deca_ds.algorithm.pieces import Piece
from deca_ds.config import DecaConfig
from deca_ds.errors import ConfigError
from deca_ds.sharding.base import Layout
from deca_ds.sharding.common_ranges import arrange
from tests import toys

layouts = st.builds(Layout, st.sampled_from(["elements", "rows"]), st.integers(1, 5))


@st.composite
def pieces(draw):
    stride = draw(st.integers(1, 4))
    shape = tuple(draw(st.lists(st.integers(1, 9), min_size=1, max_size=3)))
    return Piece("p", shape, stride, draw(st.integers(0, stride - 1)))


def plan(model, **options):
    shapes = {name: tuple(p.shape) for name, p in model.named_parameters() if p.requires_grad}
    capacity, own = options.pop("capacity", None), options.pop("own", None)
    return plan_blocks(model, shapes, DecaConfig(blocks=own, **options), capacity)


def llama_8b():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **sizes))


@given(pieces(), layouts)
def test_the_ranks_parts_of_a_piece_are_its_rows_in_order(piece, layout):
    whole = torch.arange(math.prod(piece.shape))
    marked, parts = whole.clone(), []
    for rank in range(layout.ranks):
        start, stop = layout.span(piece.shape, rank)
        parts.append(piece.take(whole[start:stop], start))
        piece.put(marked[start:stop], start, -1 - parts[-1])
    wanted = whole.view(piece.shape)[piece.offset :: piece.stride].flatten()
    assert torch.equal(torch.cat(parts), wanted)
    assert torch.equal(-1 - marked[marked < 0], wanted)


@given(pieces(), layouts, layouts)
def test_both_ends_of_a_lane_hold_the_same_elements(piece, first, second):
    def ranges(layout):
        found = {}
        for rank in range(layout.ranks):
            segments, mine = arrange([piece], [first, second], layout, rank)
            elements = [index for segment in segments for index in range(segment.low, segment.high)]
            assert sorted(elements) == list(range(*layout.part(piece, rank)))
            found |= {
                (common.holders[first], common.holders[second]): elements[common.place] for common in mine
            }
        return found

    assert ranges(first) == ranges(second)


@given(
    st.booleans(),
    st.none() | st.integers(1, 4),
    st.none() | st.integers(11, 600),
    st.sets(st.integers(0, 20)),
)
def test_every_trainable_element_is_in_exactly_one_block(tied, layers, cap, frozen):
    model = toys.toy(tied)
    for index, parameter in enumerate(model.parameters()):
        parameter.requires_grad_(index not in frozen)
    counts = {name: torch.zeros(p.shape) for name, p in model.named_parameters()}
    for block in plan(model, layers_per_block=layers, max_block_size=cap):
        assert 0 < block.size <= (cap or math.inf) * 1.01
        assert len(set(block.names)) == len(block.names)
        for piece in block.pieces:
            counts[piece.name][piece.offset :: piece.stride] += 1
    assert all((counts[name] == p.requires_grad).all() for name, p in model.named_parameters())


def test_blocks_come_from_structure_whatever_the_names():
    assert [block.name for block in plan(toys.toy())] == ["table.weight", "body.0-1", "body.2", "out.weight"]
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 4)
    nested = nn.Sequential(nn.Embedding(99, 8), encoder, nn.Linear(8, 99))
    assert [block.name for block in plan(nested)] == ["0.weight", "1.layers.0-1", "1.layers.2-3", "2"]


def test_a_huge_embedding_is_no_larger_than_a_block_of_layers_and_spreads_evenly():
    blocks = plan(llama_8b())
    assert [block.name for block in blocks[:3]] == [
        "model.embed_tokens.weight[0::2]",
        "model.embed_tokens.weight[1::2]",
        "model.layers.0-1",
    ]
    assert max(block.size for block in blocks) <= blocks[2].size * 1.01
    parts = [Layout("elements", 8).part(blocks[0].pieces[0], rank) for rank in range(8)]
    assert len({high - low for low, high in parts}) == 1


def test_default_blocks_shrink_to_the_device_and_grow_for_a_short_run():
    model = llama_8b()
    assert max(block.size for block in plan(model, capacity=250_000_000)) <= 250_000_000
    assert len(plan(model, total_steps=40)) <= 10
    assert max(block.size for block in plan(model, total_steps=40, capacity=250_000_000)) <= 250_000_000


def test_users_list_their_own_blocks_by_any_name_of_a_tied_weight():
    blocks = plan(toys.toy(tied=True), own=[["body.[12]"], ["out", "body.0"]])
    assert [{name.rpartition(".")[0][:6] for name in b.names} for b in blocks] == [
        {"body.1", "body.2"},
        {"table", "body.0"},
    ]


@pytest.mark.parametrize(
    ("own", "words"),
    [([["table"], ["body"]], "out.weight"), ([["*"], ["out"]], "blocks 0 and 1"), ([["*", "bdy"]], "'bdy'")],
)
def test_lists_with_a_gap_an_overlap_or_a_typo_are_refused(own, words):
    with pytest.raises(ConfigError, match=words):
        plan(toys.toy(), own=own)
