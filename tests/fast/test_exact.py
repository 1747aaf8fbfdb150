"""The fast step's loss and gradients are the stock forward's."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed._composable import checkpoint
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

from deca_ds import fast_step
from deca_ds.fast import attention, head, ops
from tests.fast.models import (
    CONFIGS,
    OWN,
    assert_same,
    blocks,
    build,
    draw,
    flat,
    outcome,
    padded,
    spy,
    stock_loss,
    stock_losses,
    train_only,
)


def pair(*args, **kwargs):
    stock = build(*args, **kwargs)
    model = copy.deepcopy(stock)
    fast_step(model)
    return model, stock


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("name", CONFIGS)
def test_every_block_gets_the_stock_loss_and_gradients(name, tied):
    model, stock = pair(name, tied)
    examples = draw()
    expected = outcome(stock, stock(**padded(examples)).loss)
    for names in [*blocks(model), list(expected)[:-1]]:
        train_only(model, names)
        for batch in (flat(examples), padded(examples)):
            output = model(**batch)
            assert output.logits is None
            assert_same(outcome(model, output.loss), {key: expected[key] for key in (*names, "loss")})


@given(st.lists(st.integers(1, 130), min_size=1, max_size=5), st.integers(0, 40), st.integers(0, 9))
def test_any_lengths_and_shared_prefixes_are_exact(lengths, shared, seed):
    model, stock = pair("mistral", num_hidden_layers=2, sliding_window=60)
    examples = draw(lengths, seed, shared)
    assert_same(outcome(model, model(**flat(examples)).loss), outcome(stock, stock_loss(stock, examples)))


@pytest.mark.parametrize("name", ["llama", "gpt2", "neox", *OWN])
def test_nothing_attends_across_examples(name):
    model, stock = pair(name)
    examples = draw()
    examples += [examples[0], (examples[1][0], torch.full((3,), -100)), (examples[2][0], examples[2][0])]
    with torch.no_grad():
        assert_same(model(**flat(examples), per_example=True).loss, stock_losses(stock, examples))


@pytest.mark.parametrize("name", ["llama", "gpt2", "phi3", "lfm2"])
def test_left_padding_keeps_the_stock_positions(name):
    model, stock = pair(name)
    batch = padded(draw(), "left") | {"num_items_in_batch": torch.tensor(40)}
    assert_same(outcome(model, model(**batch).loss), outcome(stock, stock(**batch).loss))


@pytest.mark.parametrize("name", ["phi", "gpt2", "gemma2"])
def test_small_chunks_onednn_and_weighted_examples_are_exact(name, monkeypatch):
    monkeypatch.setitem(head.MOST_LOGITS, "cpu", 5 * 600)
    monkeypatch.setattr(head, "_CACHED", 2 * 600)
    monkeypatch.setattr(ops, "_LARGE", 0)
    monkeypatch.setattr(attention, "_QUERIES", 4)
    model, stock = pair(name, vocab_size=600)
    examples, weights = draw(), torch.tensor([0.1, -0.2, 0.05, 0.0])
    actual = outcome(model, model(**flat(examples), per_example=True).loss @ weights)
    assert_same(actual, outcome(stock, stock_losses(stock, examples) @ weights))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["llama", "neox", "gemma3"])
def test_bf16_is_as_close_to_fp32_as_the_stock_forward_is(name, autocast):
    model, stock = pair(name)
    batch = padded(draw())
    exact = outcome(stock, stock(**batch).loss)

    def error(model):
        with torch.autocast("cpu", enabled=autocast):
            loss = (model if autocast else model.bfloat16())(**batch).loss
        return sum((value - exact[key]).square().sum() for key, value in outcome(model, loss).items()).sqrt()

    assert 0 < error(model) < 1.5 * error(stock)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_backward_stops_at_the_active_block(checkpointing):
    model, stock = pair()
    if checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": True})
    seen = []
    for layer in model.model.layers:
        layer.register_forward_hook(spy(lambda _, args, output: seen.append(output.requires_grad)))
    for each in (model, stock):
        train_only(each, blocks(each)[2])
    assert_same(outcome(model, model(**flat(draw())).loss), outcome(stock, stock_loss(stock, draw())))
    assert seen == [False, True, True]


@pytest.mark.parametrize("name", ["llama", "gemma3", "lfm2"])
def test_a_batch_without_labels_has_zero_loss_and_gradients(name):
    model, _ = pair(name)
    batch = flat(draw())
    found = outcome(model, model(**batch | {"labels": torch.full_like(batch["labels"], -100)}).loss)
    assert len(found) == 1 + len(list(model.parameters()))
    assert not any(value.any() for value in found.values())


@pytest.mark.parametrize("how", ["transformers", "reentrant", "torch"])
@pytest.mark.parametrize("name", ["gemma2", "lfm2"])
def test_a_models_own_layers_run_again_as_at_first_under_checkpointing(name, how):
    model, stock = pair(name)
    if how == "torch":
        apply_activation_checkpointing(model, check_fn=lambda module: module in model.model.layers)
    else:
        model.activation_checkpointing_enable({"use_reentrant": how == "reentrant"})
    output = model(**flat(draw()))
    assert output.logits is None
    model.generate(draw()[0][0][None], max_new_tokens=2)
    found, expected = outcome(model, output.loss), outcome(stock, stock_loss(stock, draw()))
    assert_same([*found.values()], [*expected.values()])


def test_torchs_composable_checkpointing_gives_the_stock_gradients():
    model, stock = pair("gemma3")
    for layer in model.model.layers:
        checkpoint(layer)
    batch = flat(draw()) | {"use_cache": False}
    assert_same(outcome(model, model(**batch).loss), outcome(stock, stock_loss(stock, draw())))


@pytest.mark.parametrize("name", ["llama", "phi3"])
def test_a_pickled_model_is_fast_again_when_asked(name):
    model, stock = pair(name)
    model = pickle.loads(pickle.dumps(model))
    fast_step(model)
    output = model(**flat(draw()))
    assert output.logits is None
    assert_same(output.loss, stock_loss(stock, draw()))


def test_rotary_positions_that_go_by_the_longest_example_do_so_here_too():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model, stock = pair(rope_parameters=rope, max_position_embeddings=20)
    batch = padded(draw((9, 40)))
    batch["labels"][:, 10:] = -100
    assert_same(outcome(model, model(**batch).loss), outcome(stock, stock(**batch).loss))
    assert fast_step(model).is_fast and not fast_step(model).padded


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_that_mixes_tokens_unannounced_is_found_however_slightly_it_does(dtype):
    class Smoothed(torch.nn.Module):
        def forward(self, x):
            return x + 1e-9 * torch.nn.functional.pad(x, (0, 0, 1, -1))

    model = build("phi3").to(dtype)
    model.model.layers[1].resid_mlp_dropout = Smoothed()
    step = fast_step(model)
    assert model(**flat(draw())).logits is None
    assert step.padded == "its layers carry state from one example to the next"


def test_a_model_that_takes_the_plain_step_says_why(caplog):
    model, stock = pair("gemma2")
    model.lm_head = torch.nn.Sequential(model.lm_head)
    assert_same(model(**flat(draw())).loss, stock(**padded(draw())).loss)
    assert not fast_step(model).is_fast
    assert "plain step, not the fast one: its output head is not a plain linear layer" in caplog.text
