"""Frozen layers replayed from CUDA graphs give what calling them gives.

Without a GPU, a graph is stood in for by calling its job again, and flash attention by a loop.
"""

import contextlib
import copy
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

import deca_ds
from deca_ds.adapters.adapter import adapters_in
from deca_ds.fast import attention, recording, replays
from deca_ds.model_status import status_of
from tests.fast.models import build, draw, flat

GPU = torch.cuda.is_available()
DEVICE, DTYPE, TOLERANCE = ("cuda", torch.float16, 1e-2) if GPU else ("cpu", torch.float32, 1e-5)


def looped(q, k, v, bounds, _, longest, *rest, scale, window_size_left=None, **reach):
    output = torch.full_like(q, torch.nan)
    for low, high in pairwise(bounds.tolist()):
        assert 0 <= high - low <= longest
        mask = (
            torch.ones(high - low, high - low, dtype=torch.bool).tril().triu(-(window_size_left or longest))
        )
        parts = (x[low:high].transpose(0, 1) for x in (q, k, v))
        output[low:high] = F.scaled_dot_product_attention(
            *parts, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)
    return (output,)


@pytest.fixture(autouse=True)
def small_graphs(monkeypatch):
    monkeypatch.setattr(replays, "_LEAST_WORK", 0)
    monkeypatch.setattr(replays, "_FEWEST_TOKENS", 16)
    if not GPU:
        monkeypatch.setattr("deca_ds.fast.step.REPLAYING", {"cpu"})
        monkeypatch.setattr(recording.Pool, "record", lambda self, job: job)
        monkeypatch.setattr(recording, "_aside", lambda device: contextlib.nullcontext())
        monkeypatch.setattr(replays, "most_work", lambda device: replays._MOST_WORK)
        monkeypatch.setattr(attention, "has_flash", lambda v: True)
        monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", looped)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**33, 2**33))


def start(name="llama", rank=2, dtype=DTYPE, at=2):
    model = build(name, num_hidden_layers=5).to(DEVICE, dtype)
    deca_ds.fast_step(model)
    optimizer = deca_ds.DECA(model, adapter_rank=rank, inner_steps=1, layers_per_block=1, lr=1e-3)
    for seed in range(at):
        model(**flat(draw(seed=seed))).loss.backward()
        optimizer.step()
    return model, optimizer


def gradients(model):
    leaves = [*model.parameters(), *(x for each in adapters_in(model).values() for x in (each.a, each.b))]
    found = [leaf.grad.float() for leaf in leaves if leaf.grad is not None]
    model.zero_grad()
    return found


def check(model, work, tolerance=TOLERANCE):
    found = [work().detach().float(), *gradients(model)]
    assert status_of(model).replays.recordings
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replays.Replays, "survey", lambda self: False)
        expected = [work().detach().float(), *gradients(model)]
    whole = torch.stack([each.norm() for each in expected[1:]]).mean()
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() <= tolerance * max(other.norm(), whole / 10)


def one_pass(model, examples):
    loss = model(**flat(examples)).loss
    loss.backward()
    return loss


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3", "gpt2", "neox", "phi"])
def test_at_every_block_and_length(name, rank):
    model, optimizer = start(name, rank, at=0)
    for step, lengths in enumerate(
        [(9, 3, 14), (40, 25, 31), (8, 4, 13), (2,) * 20, (30, 30), (64,), (12, 11)]
    ):
        examples = draw(lengths, seed=step, shared=10 * (step % 2))
        check(model, lambda examples=examples: one_pass(model, examples))
        one_pass(model, examples)
        optimizer.step()


def test_gradients_add_up_over_passes():
    model, _ = start()
    check(model, lambda: sum(one_pass(model, draw(seed=seed)) for seed in range(3)))


@pytest.mark.parametrize("other", [(9, 3, 14, 7), (5, 6), (50, 60)], ids=["same", "smaller", "larger"])
def test_two_forward_passes_before_a_backward(other):
    model, _ = start()

    def work():
        loss = model(**flat(draw(seed=5))).loss * model(**flat(draw(other, seed=6))).loss
        loss.backward()
        return loss

    check(model, work)


def test_a_second_backward():
    model, _ = start()

    def work():
        loss = model(**flat(draw(seed=5))).loss
        loss.backward(retain_graph=True)
        loss.backward()
        return loss

    check(model, work)


def test_weights_that_move_are_followed():
    model, _ = start()
    for parameter in model.parameters():
        parameter.data = 1.1 * parameter.data
    check(model, lambda: one_pass(model, draw()))


def test_the_graphs_end_with_the_optimizer_and_stay_out_of_copies():
    model, optimizer = start()
    assert status_of(model).replays.recordings and status_of(copy.deepcopy(model)).replays is None
    optimizer.finish()
    assert status_of(model).replays is None


def test_activation_checkpointing_keeps_no_graphs():
    model, _ = start(at=0)
    model.activation_checkpointing_enable()
    one_pass(model, draw())
    assert not status_of(model).replays.recordings


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_under_autocast():
    model, _ = start(dtype=torch.float32)

    def work():
        with torch.autocast("cuda", torch.float16):
            loss = model(**flat(draw())).loss
        loss.backward()
        return loss

    check(model, work)
