import os
import subprocess
import sys
from importlib import metadata

import torch

from tests.manual import shown_commands
from tests.ranks import run_ranks
from tests.training.runs import command


def test_a_sound_installation_is_ready():
    assert ["doctor"] in shown_commands("docs/planning.md")
    ((code, text),) = run_ranks(1, command, ["doctor"])
    assert code == 0, text
    for word in (
        torch.__version__,
        metadata.version("deepspeed"),
        "bfloat16",
        "MPICH",
        "mpiexec",
        "rank 0 of 1",
    ):
        assert word in text


def test_a_broken_installation_is_described_to_the_end(tmp_path):
    """torch does not import, transformers is too old, and there is no MPI library."""
    (tmp_path / "torch.py").write_text("raise OSError('libcudart.so.13: cannot open shared object file')")
    (tmp_path / "transformers-4.0.0.dist-info").mkdir()
    (tmp_path / "transformers-4.0.0.dist-info/METADATA").write_text("Name: transformers\nVersion: 4.0.0\n")
    paths = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"}
    environment = os.environ | paths | {"MPI4PY_LIBMPI": str(tmp_path / "absent.so")}
    done = subprocess.run(
        [sys.executable, "-m", "deca_ds", "doctor"], env=environment, capture_output=True, text=True
    )
    lines = {line.split()[1]: line for line in done.stdout.splitlines() if line}
    assert done.returncode == 1 and not done.stderr
    assert (
        lines["transformers"].startswith("PROBLEM") and "pip install 'transformers" in lines["transformers"]
    )
    assert lines["devices"].startswith("PROBLEM") and "libcudart" in lines["devices"]
    assert lines["MPI"].startswith("note") and "pip install mpich" in lines["MPI"]
    assert "launchers" in lines
