"""Loading and starting MPI, only when it is asked for, with a remedy for each way that this fails."""

import ctypes
import json
from typing import Any

from deca_ds.errors import ConfigError
from deca_ds.launcher import Placement, offers_mpi

_BROADCAST_BYTES = 1024


def load(place: Placement) -> Any:
    """Return `mpi4py.MPI` without starting MPI: that waits for every rank, and some may yet refuse."""
    if place.size > 1 and not offers_mpi():
        raise ConfigError(
            "transport 'mpi' needs ranks that an MPI launcher started, and this launcher gives none. Type "
            f"`mpiexec -n {place.size} python -m deca_ds train ...` (or your own script), "
            "`srun --mpi=pmi2 ...` or `deepspeed --hostfile FILE --launcher mpich ...`; "
            "or use transport 'torch'"
        )
    try:
        import mpi4py

        mpi4py.rc(initialize=False, finalize=True)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ConfigError(
            f"no MPI library can be loaded ({str(error).splitlines()[0]}): load your cluster's MPI module, "
            "or type `pip install mpich`"
        ) from None
    return MPI


def start(place: Placement) -> Any:
    """Return `mpi4py.MPI`, started, once it is clear that it spans the launcher's ranks."""
    mpi = load(place)
    if not mpi.Is_initialized():
        mpi.Init_thread(mpi.THREAD_MULTIPLE)
    if mpi.COMM_WORLD.size != place.size:
        library = mpi.Get_library_version().splitlines()[0].strip("\0 ")
        raise ConfigError(
            f"the launcher started {place.size} ranks, but MPI ({library}) sees {mpi.COMM_WORLD.size}: "
            "use the mpiexec that belongs to that library"
        )
    return mpi


def broadcast(value: Any, place: Placement) -> Any:
    """Rank 0's small JSON value."""
    text = bytearray(json.dumps(value).encode().ljust(_BROADCAST_BYTES))
    start(place).COMM_WORLD.Bcast(text)
    return json.loads(text)


def takes_gpu_buffers(mpi: Any) -> bool:
    """Ask the library itself. Open MPI and MPICH have this call, which mpi4py does not wrap."""
    query = getattr(ctypes.CDLL(mpi.__file__), "MPIX_Query_cuda_support", None)
    return bool(query and query())
