"""Builds the CPU kernels of csrc/ for this processor, once, and calls them."""

import ctypes
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
import threading
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

logger = logging.getLogger("deca_ds")

_SOURCES = Path(__file__).with_name("csrc")
# Not -ffast-math: infinities and NaN must reach the optimizer, which skips such steps.
_FLAGS = ("-O3", "-march=native", "-fopenmp", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math")
_BUILDING = threading.Lock()


def serves(x: Tensor) -> bool:
    """Whether there are kernels for tensors like `x`."""
    if not x.is_cpu or x.dtype not in (torch.float32, torch.bfloat16):
        return False
    with _BUILDING:
        return _library(x.dtype) is not None


def call(name: str, dtype: torch.dtype, *arguments: Any) -> int:
    """Run a kernel on contiguous tensors, with torch's number of threads as its first argument."""
    kernel = getattr(_library(dtype), name)
    kernel.restype = ctypes.c_int64
    return int(kernel(*map(_convert, (torch.get_num_threads(), *arguments))))


def _convert(value: Any) -> Any:
    if isinstance(value, Tensor):
        assert value.is_contiguous()
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value, ctypes.Structure):
        return ctypes.byref(value)
    return ctypes.c_double(value) if isinstance(value, float) else ctypes.c_int64(value)


@cache
def _library(dtype: torch.dtype) -> ctypes.CDLL | None:
    try:
        return _build(
            [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS, f"-DBF16={int(dtype == torch.bfloat16)}"]
        )
    except (OSError, RuntimeError, subprocess.CalledProcessError) as error:
        logger.warning(
            "The CPU kernels were not built, so torch's slower ones run. They need a C compiler with OpenMP "
            "(set CC) and a writable cache folder (set XDG_CACHE_HOME): %s",
            getattr(error, "stderr", None) or error,
        )
        return None


def _build(compiler: list[str]) -> ctypes.CDLL:
    def run(*arguments: str | Path) -> str:
        return subprocess.run(
            [*compiler, *arguments], input="", capture_output=True, text=True, check=True
        ).stdout

    # The macros name the compiler and the processor's features, so unlike hosts can share a home folder.
    macros = sorted(run("-dM", "-E", "-").splitlines())
    if "#define __AVX512F__ 1" in macros:
        compiler = [*compiler, "-mprefer-vector-width=512"]
    texts = [*compiler, *macros, *(path.read_text() for path in sorted(_SOURCES.glob("*.[ch]")))]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "deca_ds"
    library = folder / f"kernels-{hashlib.sha256(repr(texts).encode()).hexdigest()[:16]}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as private:  # other ranks may be building too
            run("-shared", "-fPIC", *sorted(_SOURCES.glob("*.c")), "-lm", "-o", Path(private, library.name))
            Path(private, library.name).replace(library)
    return ctypes.CDLL(str(library))


@cache
def keep_freed_memory() -> None:
    """Stop glibc from returning a step's activations to the system, only to fault them in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 1 << 25)
