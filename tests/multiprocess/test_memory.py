"""What a rank holds beside the weights, counted over every live tensor."""

import functools
import time

import pytest
import torch
from torch import nn

from tests import toys
from tests.ranks import run_ranks

WIDTH, LAYERS, SWITCHES = 96, 6, 200
CASES = [(1, 1), (1, 2), (3, 1), ("fsdp2", 2)]


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))

    def forward(self, tokens):
        hidden = tokens.float().mean().expand(WIDTH)
        for layer in self.body:
            hidden = layer(hidden)
        return hidden.square().mean()


def _run(shards):
    toys.start(2, shards)
    found = {}
    for sharding, layers in CASES:
        client = toys.Client(Stack(), sharding, inner_steps=2, adapter_rank=0, layers_per_block=layers)
        between = _held(client.train(2))
        first = _held(client.train(1))
        switches = SWITCHES if (sharding, layers) == (3, 1) and shards == 2 else LAYERS
        found[sharding, layers] = first - between, _held(client.train(2 * switches)) - first
    return found


def _held(client):
    if client.engine:
        client.engine.empty_partition_cache()
    # gloo's threads let go of a collective's tensors only a moment after it has returned.
    readings = []
    for _ in range(3):
        time.sleep(0.05)
        readings.append(toys.tensor_bytes())
    return min(readings)


@functools.cache
def results(shards):
    return run_ranks(2 * shards, _run, shards)


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize(("sharding", "layers"), CASES)
def test_state_is_16_bytes_for_each_of_the_ranks_elements_and_stays_flat(shards, sharding, layers):
    for found in results(shards):
        state, growth = found[sharding, layers]
        assert state == pytest.approx(16 * layers * WIDTH**2 / shards, rel=0.01)
        assert abs(growth) < 0.01 * state
