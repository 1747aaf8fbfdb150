"""The same seed gives the same model, whatever carries the bytes and whatever shards the clients."""

import subprocess
import sys

import torch

import deca_ds
from tests import toys
from tests.ranks import run_ranks
from tests.reference import distance, one_way

STEPS = 16
SETTINGS = {
    "plain": {"topology": {"matrix": one_way(2)}},
    "thrifty": toys.THRIFTY | {"inner_steps": 5},
}


def _train(clients, transport):
    toys.start(clients, transport=transport)
    return {
        f"{name}-{stage}": toys.Client(toys.toy(), stage, **settings).train(STEPS).weights()
        for name, settings in SETTINGS.items()
        for stage in (0, 3)
    }


def over_mpi(ranks, folder):
    command = ["mpiexec", "-n", str(ranks), sys.executable, "-m", __name__, str(folder / "weights.pt")]
    subprocess.run(command, check=True, timeout=400)
    return torch.load(folder / "weights.pt")


def in_process(settings):
    def run(model, world):
        return toys.Client(model, "plain", world=world, **settings).train(STEPS).weights()

    return deca_ds.simulate(toys.toy(), 2, run)[0]


def test_gloo_mpi_and_threads_give_the_same_bits(tmp_path):
    gloo, mpi = run_ranks(2, _train, 2, "torch")[0], over_mpi(2, tmp_path)
    for case, weights in gloo.items():
        assert distance(weights, mpi[case]) == 0
        assert distance(weights, in_process(SETTINGS[case.partition("-")[0]])) == 0


def test_so_do_gloo_and_mpi_between_sharded_clients(tmp_path):
    gloo, mpi = run_ranks(4, _train, 2, "torch")[0], over_mpi(4, tmp_path)
    assert all(distance(weights, mpi[case]) == 0 for case, weights in gloo.items())
    assert distance(gloo["plain-3"], in_process(SETTINGS["plain"])) < 1e-5


def _unequal(settings):
    world = toys.start(3, (1, 2, 3))
    client = toys.Client(toys.toy(), (0, "fsdp2", 3)[world.client], **settings).train(STEPS)
    client.optimizer.finish()
    return client.weights()


def test_unequal_clients_end_bit_identical_under_compression():
    first, *others = run_ranks(6, _unequal, SETTINGS["thrifty"])
    assert all(distance(first, other) == 0 for other in others)
    assert distance(first, dict(toys.toy().named_parameters())) > 0.01


if __name__ == "__main__":
    found = _train(2, "mpi")
    if deca_ds.current_world().is_leader:
        torch.save(found, sys.argv[1])
