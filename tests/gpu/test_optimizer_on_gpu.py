"""The optimizer's device paths: the fused update, rounding and coding on one GPU, and sharding over NCCL."""

import pytest
import torch

import deca_ds
from deca_ds.algorithm.rounding import round_randomly
from tests import toys
from tests.ranks import run_ranks
from tests.reference import distance

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def simulated(device, **settings):
    def run(model, world):
        return toys.Client(model, "plain", world=world, **settings).train(14).weights()

    return deca_ds.simulate(toys.toy().to(device), 4, run)


@pytest.mark.parametrize("overlap", [False, True])
def test_clients_on_one_gpu_follow_the_reference(overlap):
    for found, expected in zip(
        simulated("cuda", overlap=overlap), toys.expected(toys.toy(), 4, 14), strict=True
    ):
        assert distance(found, expected) < 1e-4


def test_compression_gives_about_what_it_gives_on_the_cpu():
    settings = toys.THRIFTY | {"compression": "int8", "closing_compression": "int8"}
    assert distance(simulated("cuda", **settings)[0], simulated("cpu", **settings)[0]) < 2e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_gpu_rounds_to_the_same_bits_as_a_cpu(dtype):
    values = torch.randn(100_000)
    on_gpu = round_randomly(values.cuda(), dtype, "key", 5).cpu()
    assert torch.equal(on_gpu, round_randomly(values, dtype, "key", 5))


def _sharded(sharding):
    world = toys.start(2)
    return toys.Client(toys.toy().to(world.device), sharding, overlap=True).train(14).weights()


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("sharding", [2, 3, "fsdp2"])
def test_clients_in_processes_follow_the_reference(sharding, shards):
    if shards > torch.cuda.device_count():
        pytest.skip("a client needs a GPU for each rank")
    expected = toys.expected(toys.toy(), 2, 14)
    for rank, found in enumerate(run_ranks(2 * shards, _sharded, sharding)):
        assert distance(found, expected[rank // shards]) < 1e-4
