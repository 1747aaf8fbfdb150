from concurrent.futures import ThreadPoolExecutor
from typing import get_args
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deca_ds.algorithm.topology import build_topology
from deca_ds.config import ClosingCompression, GraphName
from deca_ds.exchange.codec import CODECS, Coding
from deca_ds.exchange.mixer import Mixer
from deca_ds.sharding.base import Layout
from deca_ds.sharding.common_ranges import CommonRange
from deca_ds.transport.base import Stamp
from deca_ds.world import local_worlds

SIZE, STILL = 700, 40
WHOLE = Layout("elements", 1)
RANGES = [CommonRange({WHOLE: 0}, slice(0, 301)), CommonRange({WHOLE: 0}, slice(301, SIZE))]
STAMP = Stamp(0, 0, 0, 0)
every_graph = pytest.mark.parametrize("graph", get_args(GraphName))
shares = st.lists(st.sampled_from([1.0, 1.0, 3.0, 10.0]), min_size=2, max_size=7)


def on_clients(graph, shares, job):
    """Run `job(mixer, x, start)` on clients that moved apart from `start`, except in its last elements."""
    generator = torch.Generator().manual_seed(len(shares))
    start = torch.randn(SIZE, generator=generator)
    before = start + 0.01 * torch.randn(len(shares), SIZE, generator=generator)
    before[:, -STILL:] = start[-STILL:]
    after, topology = before.clone(), build_topology(graph, len(shares))

    def client(world):
        try:
            job(Mixer(world.transport, topology, [WHOLE] * len(shares), shares), after[world.client], start)
            world.gather(None)
        finally:
            world.close()

    with patch("deca_ds.exchange.mixer.CHUNK_BUDGET", 512), ThreadPoolExecutor(len(shares)) as pool:
        list(pool.map(client, local_worlds(len(shares))))
    assert torch.equal(after[:, -STILL:], before[:, -STILL:])
    return before.double(), after.double()


def mean(values, shares):
    return torch.tensor(shares).double() @ values / sum(shares)


def coded(codec, start):
    return Coding(torch.float32, codec, start, torch.zeros(SIZE)) if codec else Coding(torch.float32)


def pull_on(mixer, x, turn, coding):
    _, pulls, sound = zip(*mixer.pulls(x, RANGES, STAMP, turn, coding), strict=True)
    return torch.cat(pulls), min(sound).item()


def gossips(codec, count):
    def job(mixer, x, start):
        coding = coded(codec, start)
        for turn in range(count):
            x += pull_on(mixer, x, turn, coding)[0]

    return job


@every_graph
@settings(max_examples=8)
@given(shares, st.sampled_from(list(CODECS)))
def test_gossip_keeps_the_mean_and_draws_clients_together(graph, shares, compression):
    before, after = on_clients(graph, shares, gossips(CODECS[compression], 4))
    assert (mean(after, shares) - mean(before, shares)).abs().max() < 1e-6
    assert after.std(0).mean() < 0.9 * before.std(0).mean()


def test_a_light_client_does_not_slow_the_gossip_between_heavy_ones():
    before, after = on_clients("complete", [1000.0, 1000.0, 1.0], gossips(None, 1))
    assert (after[0] - after[1]).norm() < 0.34 * (before[0] - before[1]).norm()


@every_graph
def test_plain_gossip_multiplies_by_the_mixing_matrix(graph):
    before, after = on_clients(graph, [1.0] * 6, gossips(None, 2))
    topology = build_topology(graph, 6)
    np.testing.assert_allclose(after, topology.matrix(1) @ topology.matrix(0) @ before.numpy(), atol=1e-6)


@every_graph
@settings(max_examples=8)
@given(shares, st.sampled_from(get_args(ClosingCompression)))
def test_the_closing_average_is_the_mean_and_identical_everywhere(graph, shares, compression):
    codec = CODECS[compression]
    before, after = on_clients(
        graph, shares, lambda mixer, x, start: mixer.average(x, RANGES, STAMP, codec and (codec, start))
    )
    assert (after == after[0]).all()
    assert (after[0] - mean(before, shares)).abs().max() < {"none": 1e-6, "int8": 5e-4, "int4": 8e-3}[
        compression
    ]


@pytest.mark.parametrize("compression", ["none", "int8", "int4"])  # those of the closing average
@pytest.mark.parametrize("sick", range(3))
def test_values_that_are_not_finite_are_left_out_of_gossip_and_of_the_average(compression, sick):
    codec, sound = CODECS[compression], {}

    def job(mixer, x, start):
        x[5] = torch.inf if mixer.client == sick else x[5]
        pull, sound[mixer.client] = pull_on(mixer, x, 0, coded(codec, start))
        assert pull.isfinite().all()
        mixer.average(x, RANGES, STAMP, codec and (codec, start))

    before, after = on_clients("complete", [1.0] * 3, job)
    healthy = [client for client in range(3) if client != sick]
    assert sound == {0: 0, 1: 0, 2: 0} and (after == after[0]).all()
    assert (after[0] - before[healthy].mean(0))[:128].abs().max() < (8e-3 if codec else 1e-6)


def test_error_feedback_makes_the_pull_right_on_average():
    def pulls(codec):
        def job(mixer, x, start):
            coding = coded(codec, start)
            total = sum(pull_on(mixer, x, 0, coding)[0] / 40 for _ in range(40))
            x += total

        return on_clients("ring", [1.0] * 2, job)[1]

    # One 4-bit message alone is off by up to 2e-3.
    assert (pulls(CODECS["int4"]) - pulls(None)).abs().max() < 1e-4
    assert (pulls(CODECS["int2"]) - pulls(None)).square().mean().sqrt() < 5e-4


@given(st.sampled_from(["int8", "int4"]), st.integers(1, 400), st.integers(-30, 30))
def test_a_code_is_off_by_at_most_half_a_level(compression, count, power):
    codec = CODECS[compression]
    values = torch.randn(count, generator=torch.Generator().manual_seed(count)) * 10.0**power
    message = codec.encode(values)
    assert len(message) == codec.message_size(count)
    assert (codec.decode(message, count) - values).abs().max() <= 0.51 * values.abs().max() / codec.top


@pytest.mark.parametrize("every", [1, 8])
def test_two_bits_keep_three_quarters_of_the_energy_and_every_zero(every):
    codec, values = CODECS["int2"], torch.zeros(4000)
    values[::every] = 1e-4 * torch.randn(4000 // every, generator=torch.Generator().manual_seed(0))
    message = codec.encode(values)
    decoded = codec.decode(message, len(values))
    assert len(message) == codec.message_size(len(values)) < 0.28 * len(values)
    assert (decoded - values).square().sum() < 0.25 * values.square().sum()
    assert not decoded[values == 0].any()
