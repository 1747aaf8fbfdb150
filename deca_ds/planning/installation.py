"""Examines the packages, devices and launchers of this machine. It has to work where they are broken."""

__lazy_modules__ = [
    "deca_ds.training.defaults",
    "deca_ds.training.launch",
    "deca_ds.world.devices",
    "torch",
    "torch.distributed",
]

import os
import platform
import shutil
import sys
from collections.abc import Iterator
from importlib import import_module, metadata
from pathlib import Path
from typing import Literal, NamedTuple

import psutil
import torch
import torch.distributed as dist
from packaging.requirements import Requirement

from deca_ds import launcher
from deca_ds.errors import ConfigError
from deca_ds.training.defaults import has_native_bfloat16
from deca_ds.training.launch import threads_for
from deca_ds.transport import mpi_library
from deca_ds.world.devices import count_gpus, skip_gpu_search

_LAUNCHERS = ("deepspeed", "torchrun", "accelerate", "mpiexec", "srun", "pdsh", "ssh")
_MAIN_PACKAGES = ("torch", "deepspeed", "transformers", "accelerate", "datasets", "mpi4py")


class Finding(NamedTuple):
    #: A note concerns only those who want the thing.
    state: Literal["ok", "note", "PROBLEM"]
    subject: str
    text: str


def examine() -> Iterator[Finding]:
    yield Finding("ok", "python", f"{platform.python_version()} on {platform.platform()}")
    checks = {
        "packages": _packages,
        "devices": _devices,
        "imports": _imports,
        "MPI": _mpi,
        "launchers": _launchers,
    }
    for subject, check in checks.items():
        try:
            yield from check()
        except Exception as error:  # a broken library raises whatever it likes, and the rest is still of use
            reason = str(error).strip().partition("\n")[0]
            yield Finding("PROBLEM", subject, f"{type(error).__name__}: {reason}")


def _packages() -> Iterator[Finding]:
    yield Finding("ok", "deca-ds", metadata.version("deca-ds"))
    for wanted in dict.fromkeys(map(Requirement, metadata.requires("deca-ds") or ())):
        if wanted.marker and not wanted.marker.evaluate({"extra": ""}):
            continue
        version = next((found.version for found in metadata.distributions(name=wanted.name)), None)
        if version is None or not wanted.specifier.contains(version, prereleases=True):
            yield Finding("PROBLEM", wanted.name, f"{version or 'missing'}; type `pip install '{wanted}'`")
        elif wanted.name in _MAIN_PACKAGES:
            yield Finding("ok", wanted.name, version)


def _devices() -> Iterator[Finding]:

    def bfloat16(device: torch.device) -> str:
        return (
            "native bfloat16" if has_native_bfloat16(device) else "no native bfloat16, so float32 by default"
        )

    memory, cpu = psutil.virtual_memory(), torch.device("cpu")
    room = f"{memory.available / 1e9:.1f} of {memory.total / 1e9:.1f} GB free"
    yield Finding(
        "ok",
        "CPU",
        f"{threads_for(1)} core(s), {torch.backends.cpu.get_cpu_capability()}, {room}, {bfloat16(cpu)}",
    )
    for index in range(count_gpus()):
        with torch.cuda.device(index):
            device = torch.device("cuda", index)
            # A build of torch without kernels for this GPU fails only here.
            torch.ones(8, 8, device=device).matmul(torch.ones(8, 8, device=device)).sum().item()
            free, total = torch.cuda.mem_get_info()
            room = f"{free / 1e9:.1f} of {total / 1e9:.1f} GB free"
            yield Finding("ok", f"GPU {index}", f"{torch.cuda.get_device_name()}, {room}, {bfloat16(device)}")
    yield Finding("ok", "torch build", torch.__version__)  # only this names the CUDA that it was built for
    if not count_gpus():
        cause = (
            "DS_ACCELERATOR is cpu"
            if os.environ.get("DS_ACCELERATOR") == "cpu"
            else f"CUDA {torch.version.cuda} finds none; see `nvidia-smi` and CUDA_VISIBLE_DEVICES"
            if torch.version.cuda
            else "this torch was built without CUDA"
        )
        yield Finding("note", "GPU", f"none, so training runs on the CPU: {cause}")
    for backend in ("gloo", "nccl") if count_gpus() else ("gloo",):
        if dist.is_available() and dist.is_backend_available(backend):
            version = ".".join(map(str, torch.cuda.nccl.version())) if backend == "nccl" else "built in"
            yield Finding("ok", backend, version)
        else:
            yield Finding("PROBLEM", backend, "this torch was built without it; install PyTorch's own build")


def _imports() -> Iterator[Finding]:

    skip_gpu_search()  # or DeepSpeed warns of what has just been said
    for module in ("deca_ds.training.start", "deca_ds.integrations.deepspeed_engine"):
        import_module(module)
    yield Finding("ok", "imports", "the trainer and the DeepSpeed engine load")


def _mpi() -> Iterator[Finding]:
    try:
        library = mpi_library.load(launcher.Placement()).Get_library_version()
    except ConfigError as error:
        yield Finding("note", "MPI", f"only for --transport mpi: {error}")
    else:
        yield Finding("ok", "MPI", " ".join(library.strip("\0").splitlines()[0].split()))


def _launchers() -> Iterator[Finding]:
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    found = [name for name in _LAUNCHERS if shutil.which(name, path=path)]
    absent = ", ".join(name for name in _LAUNCHERS if name not in found)
    yield Finding(
        "ok" if found else "note",
        "launchers",
        (", ".join(found) or "none") + f" (no {absent})" * bool(absent),
    )
    if (place := launcher.discover()).launcher:
        yield Finding(
            "note",
            "launched",
            f"as rank {place.rank} of {place.size} ({place.launcher}), so `train` starts no ranks",
        )
