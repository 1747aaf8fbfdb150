"""A client with no neighbours: the ranks of torch's default process group, or this process alone."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from deca_ds.transport import messages
from deca_ds.transport.background import Later
from deca_ds.transport.base import Peer, Pending, Stamp, Transport


class LoneTransport(Transport):
    def __init__(self, device: torch.device) -> None:
        grouped = dist.is_initialized()
        self.me = Peer(0, dist.get_rank() if grouped else 0)
        self.shards = (dist.get_world_size() if grouped else 1,)
        self.sent_bytes = 0
        self._device = device

    def gather(self, value: Any) -> dict[Peer, Any]:
        text = json.dumps(value).encode()
        if self.shards == (1,):
            return messages.decode({self.me: text})
        # By hand, because all_gather_object unpickles. JSON ignores the spaces that even out the lengths.
        longest = torch.tensor(len(text), device=self._device)
        dist.all_reduce(longest, dist.ReduceOp.MAX)
        mine = torch.frombuffer(bytearray(text.ljust(int(longest))), dtype=torch.uint8).to(self._device)
        rows = [torch.empty_like(mine) for _ in range(self.shards[0])]
        dist.all_gather(rows, mine)
        return messages.decode(
            {Peer(0, shard): row.cpu().numpy().tobytes() for shard, row in enumerate(rows)}
        )

    def connect(self, peers: Iterable[Peer]) -> None:
        if list(peers):
            raise ValueError("a lone client has no neighbours")

    def post(self, stamp: Stamp, sends: Mapping[Peer, Tensor], receives: Mapping[Peer, Tensor]) -> Pending:
        self.connect([*sends, *receives])
        return Later(lambda: None)

    def background(self, job: Callable[[], None]) -> Pending:
        # With no link to wait for there is nothing to overlap.
        return Later(job)

    def close(self) -> None:
        """The default process group belongs to whoever made it."""
