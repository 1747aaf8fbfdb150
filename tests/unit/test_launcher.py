import os

import pytest

from deca_ds.errors import ConfigError
from deca_ds.launcher import Placement, discover, meeting_point
from deca_ds.layout import divide
from deca_ds.transport.base import Peer
from deca_ds.world import local_worlds
from deca_ds.world.devices import nccl_obstacle
from deca_ds.world.rendezvous import reachable_addresses

DEEPSPEED = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_SIZE=4 MASTER_ADDR=node0 MASTER_PORT=29500"
SRUN = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0 SLURM_STEP_NUM_NODES=2"


@pytest.fixture
def environ(monkeypatch):
    return lambda text: monkeypatch.setattr(os, "environ", dict(word.split("=") for word in text.split()))


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ("", Placement()),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0", Placement()),
        (DEEPSPEED, Placement("torch", 5, 8, 1, False)),
        (f"{SRUN} {DEEPSPEED}", Placement("torch", 5, 8, 1, False)),
        (
            "RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=n",
            Placement("torch", 1, 2, 1, True),
        ),
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=n", Placement("torch", 1, 2, 0, False)),
        (f"{SRUN} PMI_RANK=1 PMI_SIZE=2", Placement("slurm", 1, 2, 0, False)),
        (
            f"{SRUN} PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2",
            Placement("mpich", 3, 4, 1, False),
        ),
        (
            "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 "
            "OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2",
            Placement("openmpi", 1, 2, 1, True),
        ),
    ],
)
def test_the_innermost_launcher_places_the_process(environ, variables, place):
    environ(variables)
    assert discover() == place


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("RANK=2 WORLD_SIZE=2", "does not fit"),
        ("RANK=one WORLD_SIZE=2", "RANK must be a whole number"),
        ("RANK=1 WORLD_SIZE=2", "set MASTER_ADDR and MASTER_PORT"),
    ],
)
def test_variables_set_wrongly_by_hand_are_named(environ, variables, message):
    environ(variables)
    with pytest.raises(ConfigError, match=message):
        meeting_point(discover())


def test_ranks_divide_into_clients():
    assert divide(8, 4, None) == divide(8, 4, 2) == (2, 2, 2, 2)
    assert divide(10, 2, [2, 8]) == (2, 8)


@pytest.mark.parametrize(
    ("clients", "shards", "message"),
    [
        (3, None, "4 ranks cannot be divided evenly among 3"),
        (0, None, "at least 1"),
        ("2", None, "whole number"),
        (2, 3, "need 6 ranks, but 4"),
        (2, [4], "2 of them"),
        (2, [4, 0], "at least 1"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(clients, shards, message):
    with pytest.raises(ConfigError, match=message):
        divide(4, clients, shards)


def test_nccl_is_kept_to_ranks_with_a_gpu_each():
    def obstacle(*gpus):
        return nccl_obstacle(dict(zip([Peer(0, 0), Peer(0, 1), Peer(1, 0)], gpus, strict=True)))

    assert obstacle("a", "b", "c") is None
    assert obstacle("a", "b", "a") == "clients share a GPU"
    assert obstacle("a", "b", None) == "a client has no GPU"
    with pytest.raises(ConfigError, match="shards 0 and 1 of client 0 are on the same GPU"):
        obstacle("a", "a", "b")
    with pytest.raises(ConfigError, match="only some ranks of client 0"):
        obstacle("a", None, "b")


def test_a_host_whose_name_is_loopback_to_itself_takes_the_address_that_others_reached():
    routes = [("127.0.0.1", "127.0.1.1"), ("198.51.100.2", "198.51.100.1")]
    assert reachable_addresses(routes) == ["198.51.100.1", "198.51.100.2"]


def test_each_client_has_a_path_of_its_own():
    first, second = local_worlds(2)
    assert str(first.own_path("out")) == "out"
    assert str(second.own_path("out")) == "out/client-1"
    assert str(second.own_path("out/client-1/step-5")) == "out/client-1/step-5"
