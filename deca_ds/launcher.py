"""What the launcher says about this process, and telling it of a failure. Light: no torch here."""

import ipaddress
import os
import subprocess
import sys
from dataclasses import dataclass

import psutil

from deca_ds.errors import ConfigError

# Rank, number of ranks, rank on this host. In order of precedence: one launcher may run inside another.
_VARIABLES = {
    "torch": ("RANK", "WORLD_SIZE", "LOCAL_RANK"),  # deepspeed, torchrun and accelerate
    "openmpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "mvapich": ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
    "mpich": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    # Not SLURM_NTASKS, which a batch script has too, though it is one process.
    "slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
}
_LOCAL_SIZES = {
    "torch": ("LOCAL_WORLD_SIZE", "LOCAL_SIZE"),
    "openmpi": ("OMPI_COMM_WORLD_LOCAL_SIZE",),
    "mvapich": ("MV2_COMM_WORLD_LOCAL_SIZE",),
    "mpich": ("MPI_LOCALNRANKS",),
}


@dataclass(frozen=True)
class Placement:
    """One process among all that the launcher started. The default is a process started by hand."""

    launcher: str | None = None
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    one_host: bool = True


def discover() -> Placement:
    """Read the launcher's variables. After `join`, RANK and WORLD_SIZE describe the client instead."""
    for launcher, (rank, size, local_rank) in _VARIABLES.items():
        # Schedulers that start one rank in each container leave LOCAL_RANK out.
        if rank in os.environ and size in os.environ and (local_rank in os.environ or launcher == "torch"):
            if not 0 <= _number(rank) < _number(size):
                raise ConfigError(f"{rank}={_number(rank)} does not fit {size}={_number(size)}")
            one_host = _one_host(launcher, _number(size))
            return Placement(launcher, _number(rank), _number(size), _number(local_rank), one_host)
    if "PMI_RANK" in os.environ and "MPI_APPNUM" in os.environ:
        # MPICH's mpiexec.gforker, which only forks. Unlike its usual mpiexec, it opens no port.
        return Placement("gforker", _number("PMI_RANK"), _number("PMI_SIZE"), _number("PMI_RANK"))
    return Placement()


def meeting_point(place: Placement) -> tuple[str, int] | None:
    """The host and port at which the ranks meet; None where rank 0 must choose them and tell the others."""
    host, port = os.environ.get("MASTER_ADDR"), _number("MASTER_PORT")
    if place.launcher == "slurm":
        host = host or _first_slurm_host()
        # Below the ephemeral range, and different for the jobs and steps that may share a node.
        port = port or 20000 + (_number("SLURM_JOB_ID") * 31 + _number("SLURM_STEP_ID")) % 9000
    if host and port:
        return host, port
    if place.launcher == "torch" and place.size > 1 and not offers_mpi():
        raise ConfigError("RANK and WORLD_SIZE are set, so set MASTER_ADDR and MASTER_PORT to rank 0's too")
    return None


def offers_mpi() -> bool:
    return any(name in os.environ for name in ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"))


def is_loopback(host: str) -> bool:
    """Without resolving names: a host's own name often resolves to loopback on that host alone."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def report_failure() -> None:
    """Call last, before exiting with an error: under MPI the exit code alone does not end the launch."""
    if "mpi4py.MPI" in sys.modules:
        from mpi4py.run import set_abort_status

        # MPI_Finalize would wait for ranks that are waiting for this one.
        set_abort_status(1)
    if helper := _deepspeed_helper():
        sys.stdout.flush()
        sys.stderr.flush()
        helper.terminate()


def supervise() -> None:
    """Call first, before any thread starts. A rank that is killed cannot report it, so its parent will."""
    if _deepspeed_helper() and (rank := os.fork()):
        if failed := os.waitpid(rank, 0)[1]:
            report_failure()
        os._exit(bool(failed))


def _deepspeed_helper() -> psutil.Process | None:
    """`deepspeed --launcher mpich` wraps each rank in a script that exits 0 whatever the rank does."""
    parent = psutil.Process().parent() if offers_mpi() else None
    words = parent.cmdline() if parent else []
    return parent if any(word.endswith("deepspeed/launcher/launcher_helper.py") for word in words) else None


def _number(name: str) -> int:
    try:
        return int(os.environ.get(name, 0))
    except ValueError:
        raise ConfigError(f"the variable {name} must be a whole number, not {os.environ[name]!r}") from None


def _one_host(launcher: str, size: int) -> bool:
    if size == 1 or is_loopback(os.environ.get("MASTER_ADDR", "")):
        return True
    if launcher == "slurm":
        return _number("SLURM_STEP_NUM_NODES") == 1
    return size in map(_number, _LOCAL_SIZES[launcher])


def _first_slurm_host() -> str:
    command = ["scontrol", "show", "hostnames", os.environ.get("SLURM_STEP_NODELIST", "")]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]
    except (OSError, subprocess.CalledProcessError, IndexError) as error:
        raise ConfigError(
            f"scontrol cannot name the step's first node ({error}); set MASTER_ADDR to it"
        ) from None
