"""Which GPU a rank takes, and whether NCCL can join the ranks that result."""

import os
from collections.abc import Mapping

import torch

from deca_ds.errors import ConfigError
from deca_ds.transport.base import Peer


def count_gpus() -> int:
    """By the driver's word, which does not mean that this torch can use them."""
    return 0 if os.environ.get("DS_ACCELERATOR") == "cpu" else torch.cuda.device_count()


def skip_gpu_search() -> None:
    """Without a GPU, DeepSpeed would warn once in every process."""
    if not count_gpus():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")


def claim(local_rank: int) -> torch.device:
    """The ranks of a host take its GPUs in turn."""
    if not count_gpus():
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ConfigError(
            f"this host has {count_gpus()} GPU(s), but torch {torch.__version__} cannot use them, most likely since "
            f"the driver is too old for CUDA {torch.version.cuda}. Update the driver, install a torch for the CUDA "
            "that `nvidia-smi` shows, or set DS_ACCELERATOR=cpu to train on the CPU"
        )
    device = torch.device("cuda", local_rank % count_gpus())
    torch.cuda.set_device(device)
    return device


def identity(device: torch.device) -> str | None:
    """The same for one GPU in every process, however CUDA_VISIBLE_DEVICES numbers it."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def nccl_obstacle(gpus: Mapping[Peer, str | None]) -> str | None:
    """Why NCCL cannot carry the gossip, if it cannot. Refuses a client whose own ranks NCCL cannot join."""
    owners: dict[tuple[int, str], Peer] = {}
    for peer, gpu in gpus.items():
        if (gpu is None) != (gpus[Peer(peer.client, 0)] is None):
            raise ConfigError(
                f"only some ranks of client {peer.client} have a GPU; give all of them one, or none"
            )
        if gpu is not None and (owner := owners.setdefault((peer.client, gpu), peer)) != peer:
            raise ConfigError(
                f"shards {owner.shard} and {peer.shard} of client {peer.client} are on the same GPU, which "
                "NCCL refuses; give a client no more ranks than GPUs. Different clients may share one"
            )
    if None in gpus.values():
        return "a client has no GPU"
    return "clients share a GPU" if len(set(gpus.values())) < len(gpus) else None
