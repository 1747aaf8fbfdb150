"""Clipping and the code for slow links, on a GPU."""

import pytest
import torch

import deca_ds
from tests.fast.models import build, draw
from tests.privacy.steps import CLIP, clipped_sum, private
from tests.reference import distance
from tests.unit.test_low_rank import trained

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_the_clipped_sum_is_the_cpu_s(name, dtype, tolerance):
    optimizers = [
        private(model)[0] for model in (build(name, tied=True).to("cuda", dtype), build(name, tied=True))
    ]
    for block in range(len(optimizers[0].blocks)):
        for optimizer in optimizers:
            optimizer._visits.state = None
            optimizer._visits.go_to(block)
        found, expected = (
            clipped_sum(optimizer, draw(), [0, 1, 1, 2], True).cpu() for optimizer in optimizers
        )
        assert (found - expected).norm() < tolerance * expected.norm()
        assert clipped_sum(optimizers[0], draw()[:1], [0], True).norm() <= CLIP
    optimizers[0].step()


def test_clients_under_wan_keep_the_same_bits():
    first, *others = deca_ds.simulate(build(num_hidden_layers=5).to("cuda", torch.bfloat16), 3, trained)
    assert not any(distance(first, other) for other in others)
