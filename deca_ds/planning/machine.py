"""The devices that a run is planned for."""

from dataclasses import dataclass
from typing import Self

import psutil
import torch

from deca_ds.sharding.capacity import device_memory
from deca_ds.training.defaults import has_native_bfloat16
from deca_ds.world import devices

#: Of a GPU, what torch does not count as allocated: the CUDA context, NCCL's buffers and the allocator's gaps.
GPU_RESERVE = 10**9
#: What a rank on a CPU holds beyond the libraries that planning imports too: DeepSpeed and gloo.
_RANK_LIBRARIES = 130 * 10**6
#: And what each client's threads take once they compute: oneDNN's kernels and scratch space, and heaps of their own.
_CLIENT_THREADS = 80 * 10**6


@dataclass(frozen=True)
class Machine:
    #: Bytes of one GPU; None for a run on this host's CPU.
    gpu_memory: int | None
    #: The GPUs that the ranks take in turn; None if every rank has its own.
    gpus: int | None
    native_bfloat16: bool
    #: Bytes that each process takes on its device before it holds any tensor.
    runtime: int

    @classmethod
    def with_gpus_of(cls, memory: int) -> Self:
        return cls(memory, None, native_bfloat16=True, runtime=GPU_RESERVE)

    @classmethod
    def here(cls) -> Self:
        """Call it with the tokenizer and the data open: on a CPU, this process stands for a rank."""
        device = devices.claim(0)
        if device.type == "cuda":
            return cls(
                device_memory(device, 1), devices.count_gpus(), has_native_bfloat16(device), GPU_RESERVE
            )
        resident = psutil.Process().memory_info().rss
        return cls(None, 1, has_native_bfloat16(device), resident + _RANK_LIBRARIES)

    @property
    def kind(self) -> str:
        return "cuda" if self.gpu_memory else "cpu"

    @property
    def per_client(self) -> int:
        """What each client of a process adds to `runtime`."""
        return 0 if self.gpu_memory else _CLIENT_THREADS

    def memory(self, sharers: int = 1, host: bool = False) -> int:
        """A GPU's, or a share of the host's."""
        return (
            self.gpu_memory if self.gpu_memory and not host else device_memory(torch.device("cpu"), sharers)
        )

    def default_shards(self, clients: int) -> int:
        return max(1, (self.gpus or 0) // clients)
