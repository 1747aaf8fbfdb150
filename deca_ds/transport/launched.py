"""What the transports between the processes of one launch have in common."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from deca_ds.transport.base import Peer, Transport
from deca_ds.transport.roster import Roster


class LaunchedTransport(Transport):
    def __init__(self, roster: Roster) -> None:
        self.me = roster.peers[roster.rank]
        self.shards = tuple(Counter(peer.client for peer in roster.peers).values())
        self.sent_bytes = 0
        self._roster = roster
        self._ranks = {peer: rank for rank, peer in enumerate(roster.peers)}

    def gather(self, value: Any) -> dict[Peer, Any]:
        return self._roster.gather(value)

    def close(self) -> None:
        self._roster.close()


def to_host(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The tensors in host memory, ready to read. One that goes to several neighbours is copied once."""
    tensors = list(tensors)
    copies: dict[tuple[int, int], Tensor] = {}
    for tensor in tensors:
        if tensor.is_cuda and (tensor.data_ptr(), tensor.nbytes) not in copies:
            copies[tensor.data_ptr(), tensor.nbytes] = host_buffer(tensor).copy_(tensor, non_blocking=True)
    if copies:
        torch.cuda.current_stream().synchronize()
    return [copies.get((tensor.data_ptr(), tensor.nbytes), tensor) for tensor in tensors]


def host_buffer(tensor: Tensor) -> Tensor:
    """Where the host receives `tensor`. Pinned memory comes from torch's cache, so this is cheap."""
    return torch.empty_like(tensor, device="cpu", pin_memory=True) if tensor.is_cuda else tensor


def deliver(buffer: Tensor, tensor: Tensor) -> None:
    if buffer is not tensor:
        tensor.copy_(buffer, non_blocking=True)
