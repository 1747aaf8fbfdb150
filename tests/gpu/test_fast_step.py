"""The fast step on a GPU: flash attention over the flat stream, compiled kernels, and no waiting."""

import copy

import pytest
import torch

from deca_ds import DECA, fast_step
from deca_ds.fast import kernels
from tests.fast.models import blocks, build, draw, flat, outcome, stock_loss, train_only

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
EXAMPLES = draw((90, 3, 140, 17), shared=6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3", "gpt2", "neox", "gemma3", "phi3"])
def test_gradients_are_as_close_to_fp64_as_the_stock_forward_s(name, dtype):
    exact = build(name, tied=True).to("cuda", torch.float64)
    stock, model = (copy.deepcopy(exact).to(dtype) for _ in range(2))
    fast_step(model)
    expected = outcome(exact, stock_loss(exact, EXAMPLES))

    def error(found):
        return sum((value - expected[key]).square().sum() for key, value in found.items()).sqrt()

    allowed = 2 * error(outcome(stock, stock_loss(stock, EXAMPLES))) + 1e-5
    assert error(outcome(model, model(**flat(EXAMPLES)).loss)) < allowed


@pytest.mark.parametrize("rank", [0, 2])
def test_a_step_within_a_block_never_makes_the_host_wait(rank):
    model = build().to("cuda", torch.bfloat16)
    cache = fast_step(model).cache
    optimizer = DECA(model, adapter_rank=rank, inner_steps=4, layers_per_block=1)
    for step in range(11):
        torch.cuda.set_sync_debug_mode("error" if step > 8 else "default")
        try:
            model(**flat([*EXAMPLES, *draw((50,), seed=step)])).loss.backward()
            optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert bool(cache.hits) == (rank == 0)


@pytest.mark.parametrize("name", ["llama", "gemma"])
def test_compiled_kernels_agree_and_compile_once_for_all_lengths(name, monkeypatch):
    monkeypatch.setattr(kernels, "_LARGE", 0)
    model = build(name).cuda()
    fast_step(model)
    for seed, lengths in enumerate([(90, 3, 140, 17), (33, 70), (201,)]):
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            found = outcome(model, model(**flat(examples := draw(lengths, seed))).loss)
        torch.testing.assert_close(found, outcome(model, stock_loss(model, examples)), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_frozen_layers_in_8_bits_come_close_to_the_exact_step(name):
    model = build(name).cuda()
    train_only(model, next(block for block in blocks(model) if ".1." in block[0]))
    fast_step(model, frozen_int8=True)
    found, expected = (
        outcome(model, loss) for loss in (model(**flat(EXAMPLES)).loss, stock_loss(model, EXAMPLES))
    )
    apart = sum((found[key] - value).square().sum() for key, value in expected.items() if key != "loss")
    assert 0 < apart < 0.05**2 * sum(value.square().sum() for key, value in expected.items() if key != "loss")
