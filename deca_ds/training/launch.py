"""Starting the ranks on this machine, for a command that no launcher started."""

import base64
import ctypes
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import FrameType

import psutil

from deca_ds.errors import ConfigError, DecaError

_LOOPBACK = "127.0.0.1"
_PR_SET_PDEATHSIG = 1
#: Keeps a rank that does not recognise its launcher from launching ranks in turn, without end.
_MARK = "DECA_LAUNCHED"


def launch(argv: Sequence[str], ranks: int, *, mpi: bool = False) -> int:
    """Run `deca-ds ARGV` on `ranks` ranks and return the exit code. No process outlives the call."""
    if _MARK in os.environ:
        raise ConfigError("mpiexec started this rank without saying which it is; use MPICH's or Open MPI's")
    start = _mpiexec(ranks) if mpi else _deepspeed(ranks)
    environment = {"OMP_NUM_THREADS": str(threads_for(ranks))} | dict(os.environ) | {_MARK: "1"}
    environment.pop("SLURM_STEP_NUM_TASKS", None)  # the ranks are not the tasks of the step that this runs in
    starter = psutil.Popen([*start, "deca_ds", *argv], env=environment, preexec_fn=_end_with_parent)
    seen: set[psutil.Process] = set()
    signalled = False

    def forward(number: int, frame: FrameType | None) -> None:
        nonlocal signalled
        if not signalled:
            signalled = True
            starter.terminate()

    before = {number: signal.signal(number, forward) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        while starter.poll() is None:
            with suppress(psutil.Error, subprocess.TimeoutExpired):
                seen.update(starter.children(recursive=True))
                starter.communicate(timeout=1)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        for process in seen:
            with suppress(psutil.Error):
                process.kill()
    # DeepSpeed's launcher exits with minus the signal that ended a rank, which has had no chance to say so.
    if not signalled and 256 - starter.returncode in list(signal.Signals):
        cause = signal.Signals(256 - starter.returncode)
        hint = "; if memory ran out, lower --batch-size or raise --shards" * (cause == signal.SIGKILL)
        raise DecaError(f"a rank was ended by {cause.name}{hint}. Add --resume to continue from a checkpoint")
    return starter.returncode if starter.returncode >= 0 else 128 - starter.returncode


def threads_for(sharers: int) -> int:
    """An even share of the physical cores that this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(allowed, psutil.cpu_count(logical=False) or allowed) // sharers)


def _deepspeed(ranks: int) -> list[str]:
    """The launcher that `deepspeed` runs on each node. Its front end would read /job/hostfile and lose SIGTERM."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = [str(index) for index in range(ranks)] if visible is None else visible.split(",")
    # One entry for each rank becomes CUDA_VISIBLE_DEVICES, which ends at the first entry that is no GPU.
    slots = {"localhost": [*gpus, *["-1"] * ranks][:ranks]}
    with socket.create_server((_LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    return [
        *(sys.executable, "-m", "deepspeed.launcher.launch", "--log_level=critical"),
        f"--world_info={base64.urlsafe_b64encode(json.dumps(slots).encode()).decode()}",
        *(f"--master_addr={_LOOPBACK}", f"--master_port={port}", "--module"),
    ]


def _mpiexec(ranks: int) -> list[str]:
    # MPICH's gforker comes first because it opens no port, where its usual mpiexec listens on every interface.
    for folders in (str(Path(sys.executable).parent), None):
        for name in ("mpiexec.gforker", "mpiexec"):
            if found := shutil.which(name, path=folders):
                return [found, "-n", str(ranks), sys.executable, "-u", "-m"]
    raise ConfigError(
        "transport 'mpi' needs mpiexec: load your cluster's MPI module, or type `pip install mpich`"
    )


def _end_with_parent() -> None:
    """So that even `kill -9` of the command leaves no ranks running."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
