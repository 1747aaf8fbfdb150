import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from deca_ds.algorithm.rounding import round_randomly

halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@halves
@pytest.mark.parametrize(("start", "move"), [(1.0, 1e-4), (1.0, -1e-4), (-0.25, 2e-5)])
def test_a_move_far_below_the_resolution_survives_on_average(dtype, start, move):
    rounded = round_randomly(torch.full((400_000,), start + move), dtype, "key", 0)
    assert len(rounded.unique()) == 2
    assert rounded.double().mean().item() - start == pytest.approx(move, rel=0.05)


@halves
def test_values_that_fit_are_left_alone(dtype):
    values = torch.cat([torch.randn(100_000), torch.zeros(3)]).to(dtype)
    assert torch.equal(round_randomly(values.float(), dtype, "key", 0), values)


@given(st.integers(0, 1000))
def test_the_result_depends_on_the_key_and_not_on_the_sharding(cut):
    values = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    parts = [round_randomly(values[a:b], torch.bfloat16, "key", a) for a, b in ((0, cut), (cut, 1000))]
    assert torch.equal(torch.cat(parts), round_randomly(values, torch.bfloat16, "key", 0))
    assert not torch.equal(torch.cat(parts), round_randomly(values, torch.bfloat16, "other", 0))
