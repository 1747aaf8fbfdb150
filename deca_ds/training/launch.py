"""Starting the ranks on this machine, for a command that no launcher started."""

import ctypes
import math
import os
import shutil
import signal
import socket
import sys
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from deca_ds.errors import ConfigError, DecaError

_LOOPBACK = "127.0.0.1"
_PR_SET_PDEATHSIG = 1
#: When the command was typed. It also keeps a rank that does not recognise its launcher from launching again.
_MARK = "DECA_LAUNCHED"
#: For ranks that were told to stop, which may save first.
_STOP_SECONDS = 60


def launch(
    argv: Sequence[str], ranks: int, *, mpi: bool = False, main: Callable[[Sequence[str]], int] | None = None
) -> int:
    """Run `deca-ds ARGV` on `ranks` ranks and return the exit code. No process outlives the call.

    Given `main`, the ranks may be forks that call it, and so share this process's imports. CUDA must be unused.
    """
    if _MARK in os.environ:
        raise ConfigError("mpiexec started this rank without saying which it is; use MPICH's or Open MPI's")
    common = dict(os.environ) | {_MARK: str(start_time())}
    common.pop("SLURM_STEP_NUM_TASKS", None)  # the ranks are not the tasks of the step that this runs in
    command = [*(_mpiexec(ranks) if mpi else ()), sys.executable, "-u", "-m", "deca_ds", *argv]
    environments = [common] if mpi else [common | variables for variables in _variables(ranks)]
    if main and not mpi and sys.platform == "linux" and threading.active_count() == 1:
        return _await([_fork(main, argv, environment) for environment in environments])
    threads = {"OMP_NUM_THREADS": str(threads_for(ranks))}  # too late for a fork, which tells torch itself
    return _await(
        [psutil.Popen(command, env=threads | each, preexec_fn=_end_with_parent) for each in environments]
    )


def start_time() -> float:
    """Of the command that launched this rank, or under another launcher of the rank itself."""
    return float(os.environ.get(_MARK) or psutil.Process().create_time())


def threads_for(sharers: int) -> int:
    """An even share of the physical cores that this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(allowed, psutil.cpu_count(logical=False) or allowed) // sharers)


def _variables(ranks: int) -> list[dict[str, str]]:
    """What `deepspeed` or `torchrun` would tell each rank, after seconds of imports of their own."""
    with socket.create_server((_LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    common = sizes | {"MASTER_ADDR": _LOOPBACK, "MASTER_PORT": str(port)}
    return [common | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(ranks)]


def _fork(
    main: Callable[[Sequence[str]], int], argv: Sequence[str], environment: dict[str, str]
) -> psutil.Process:
    sys.stdout.flush()
    # Python warns of the idle threads of Arrow, which is written to survive a fork.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if child:
        return psutil.Process(child)
    _end_with_parent()
    os.environ.clear()
    os.environ.update(environment)
    raise SystemExit(main(argv))


def _await(running: list[psutil.Process]) -> int:
    """A signal, or the failure of one process, stops them all."""
    seen, code, deadline, signalled = set(running), 0, math.inf, False

    def stop(*by_signal: object) -> None:
        nonlocal deadline, signalled
        if deadline == math.inf:
            deadline, signalled = time.monotonic() + _STOP_SECONDS, bool(by_signal)
            for process in running:
                with suppress(psutil.Error):
                    process.terminate()

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        while running and time.monotonic() < deadline:
            for process in running:
                with suppress(psutil.Error):
                    seen.update(process.children(recursive=True))
            ended, running = psutil.wait_procs(running, timeout=0.5)
            # A rank that a signal ended is the cause of the others' errors, and its code is negative.
            if code := code or min(filter(None, (process.returncode for process in ended)), default=0):
                stop()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        for process in seen:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(running, timeout=_STOP_SECONDS)
    if code < 0 and not signalled:
        cause = signal.Signals(-code)
        hint = "; if memory ran out, lower --batch-size or raise --shards" * (cause == signal.SIGKILL)
        raise DecaError(f"a rank was ended by {cause.name}{hint}. Add --resume to continue from a checkpoint")
    return 128 - code if code < 0 else code or int(bool(running))


def _mpiexec(ranks: int) -> list[str]:
    # MPICH's gforker comes first because it opens no port, where its usual mpiexec listens on every interface.
    for folders in (str(Path(sys.executable).parent), None):
        for name in ("mpiexec.gforker", "mpiexec"):
            if found := shutil.which(name, path=folders):
                return [found, "-n", str(ranks)]
    raise ConfigError(
        "transport 'mpi' needs mpiexec: load your cluster's MPI module, or type `pip install mpich`"
    )


def _end_with_parent() -> None:
    """So that even `kill -9` of the command leaves no ranks running."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
