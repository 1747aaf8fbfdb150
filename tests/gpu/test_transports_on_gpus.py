import subprocess
import sys

import pytest
import torch

from tests.contract.test_transports import NOT_FOR_NCCL, launch_scenarios

GPUS = torch.cuda.device_count()
pytestmark = pytest.mark.skipif(GPUS == 0, reason="needs a GPU")


@pytest.mark.parametrize("transport", ["torch", "gloo", "mpi"])
def test_contract_with_tensors_on_gpus(transport):
    """With fewer than four GPUs the clients share them, and `torch` must fall back to gloo."""
    skipped = []
    if transport == "torch" and GPUS >= 4:
        # The first broken link aborts all of a rank's communicators, so one launch can show only one.
        skipped = [
            *NOT_FOR_NCCL,
            "a_silent_neighbour_is_named_at_the_timeout",
            "a_client_that_has_left_is_named_without_waiting_for_the_timeout",
        ]
    for outcomes in launch_scenarios(["mpiexec", "-n", "4", sys.executable, "-m"], transport, skipped):
        assert not any(outcomes.values()), outcomes


@pytest.mark.parametrize("shards", [1, 2])
def test_the_selftest_passes(shards):
    if shards > GPUS:
        pytest.skip("a client needs a GPU for each rank")
    flags = ["--clients", str(max(2, GPUS // shards)), "--shards", str(shards)]
    subprocess.run([sys.executable, "-m", "deca_ds", "selftest", *flags], check=True)
