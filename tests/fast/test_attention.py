"""Every route of attention computes the textbook result."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deca_ds import fast_step
from deca_ds.fast import attention, kernels
from deca_ds.fast.batch import Batch
from deca_ds.fast.stream import Stream
from tests.fast.models import assert_same, build, draw, flat, outcome, stock_loss


def reference(stream, q, k, v, angles, window):
    """Textbook attention in fp64, one example at a time."""

    def rotate(x):
        cos, sin = (angle[:, None] for angle in angles)
        half = cos.shape[-1] // 2
        first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
        cos, sin = cos[..., :half], sin[..., :half]
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)

    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    q, k, output = rotate(q), rotate(k), torch.zeros_like(q)
    for rows in map(torch.from_numpy, stream.rows):
        behind = torch.arange(len(rows))[:, None] - torch.arange(len(rows))
        scores = 0.3 * torch.einsum("qhd,khd->hqk", q[rows], k[rows])
        weights = scores.masked_fill((behind < 0) | (behind >= window), -torch.inf).softmax(-1)
        output = output.index_copy(0, rows, torch.einsum("hqk,khd->qhd", weights, v[rows]))
    return output


def check_attention(dtype, lengths, shared, group, size, rotary, window):
    batch = Batch(**flat(draw(lengths, shared=shared)), attention_mask=None)
    stream = Stream(batch.examples, torch.device("cpu"), share=True)
    torch.manual_seed(0)
    inputs = [torch.randn(stream.size, heads, size).to(dtype).requires_grad_() for heads in (2 * group, 2, 2)]
    turns = torch.randn(stream.size, int(size * rotary) // 2).repeat(1, 2)
    angles, grad = (turns.cos(), turns.sin()), torch.randn_like(inputs[0])
    signed = angles[1] * torch.tensor([-1, 1]).repeat_interleave(turns.shape[1] // 2)
    outputs = (
        attention.attend(stream, *inputs, (angles[0][:, None], signed[:, None]), 0.3, window, 0.0),
        reference(stream, *inputs, angles, window),
    )
    for actual, expected in zip(
        *((y, *torch.autograd.grad(y, inputs, grad.to(y.dtype))) for y in outputs), strict=True
    ):
        tolerance = 1e-5 if dtype == torch.float32 else 3e-2
        assert (actual - expected).norm() <= tolerance * max(expected.norm(), grad.norm() / 2)


@given(
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.lists(st.integers(1, 200), min_size=1, max_size=4),
    st.integers(0, 100),
    st.sampled_from([1, 3, 7, 40]),
    st.sampled_from([8, 20, 64, 80]),
    st.sampled_from([0.25, 1.0]),
    st.sampled_from([1, 5, 70, 1000]),
)
def test_attention_is_the_textbook_one(dtype, lengths, shared, group, size, rotary, window):
    check_attention(dtype, lengths, shared, group, size, rotary, window)


def test_the_loss_of_a_very_unlikely_label_is_finite_and_right():
    logits, targets = (
        torch.randn(4, 2500) * torch.tensor([1e-4, 1, 10, 200])[:, None],
        torch.tensor([0, 7, 2499, 9]),
    )
    expected = torch.nn.functional.cross_entropy(logits, targets, reduction="none"), logits.logsumexp(1)
    torch.testing.assert_close(kernels.cross_entropy(logits, targets), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "name", ["model.layers.1.self_attn.k_proj", "model.layers.2.mlp.gate_proj", "lm_head"]
)
def test_nan_reaches_the_loss(name, dtype):
    model = build().to(dtype)
    fast_step(model)
    model.get_submodule(name).weight.data[3, 0] = torch.nan
    assert model(**flat(draw())).loss.isnan()


@pytest.mark.parametrize("name", ["mistral", "neox"])
def test_the_padded_route_is_exact_too(name):
    model = build(name).double()
    fast_step(model)
    examples = draw((100, 9, 60, 3), shared=5)
    assert_same(outcome(model, model(**flat(examples)).loss), outcome(model, stock_loss(model, examples)))


@pytest.mark.parametrize("window", [None, 4])
def test_the_gpu_route_hands_flash_attention_the_right_examples(window):
    """Only the kernel is stood in for: torch checks the call against the operator's real schema."""

    def kernel(q, k, v, bounds, same, longest, also, dropout, causal, debug, *, scale, **reach):
        assert causal and bounds.dtype == torch.int32 and longest == bounds.diff().max()
        rows = [torch.arange(*pair).numpy() for pair in pairwise(bounds.tolist())]
        still = (torch.ones(len(q), 2), torch.zeros(len(q), 2))
        seen = 1 + reach.get("window_size_left", longest)
        return reference(SimpleNamespace(rows=rows), q, k, v, still, seen).float(), *[torch.empty(0)] * 4

    stream = Stream(Batch(**flat(draw(shared=4)), attention_mask=None).examples, torch.device("cpu"), True)
    q, k, v = (torch.randn(stream.size, heads, 8) for heads in (4, 2, 2))
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", kernel, "CPU")
        actual = attention._flash(stream, q, k, v, 0.3, window)
    assert_same(actual, attention.attend(stream, q, k, v, None, 0.3, window, 0.0))
