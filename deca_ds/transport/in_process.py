"""Clients as threads of one process. A message is one copy, from the sender's tensor into the receiver's."""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from functools import partial
from threading import Condition, Lock
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deca_ds.errors import LinkError
from deca_ds.transport import messages
from deca_ds.transport.background import Later, Worker
from deca_ds.transport.base import Peer, Pending, Stamp, Transport


class _End(NamedTuple):
    """One side of a transfer, waiting for the other."""

    header: list[int]
    tensor: Tensor
    done: Future[None]


class Hub:
    """What the clients of one simulation share."""

    def __init__(self, clients: int) -> None:
        self.shards = (1,) * clients
        self._lock = Lock()
        self._arrived = Condition(self._lock)
        self._left: list[Peer] = []
        self._texts: dict[Peer, str] = {}
        # By (owner, other side, whether the owner sends).
        self._waiting: defaultdict[tuple[Peer, Peer, bool], deque[_End]] = defaultdict(deque)

    def gather(self, me: Peer, text: str, timeout: float) -> dict[Peer, str]:
        everyone = set(messages.all_peers(self.shards))
        with self._arrived:
            texts = self._texts
            texts[me] = text
            if len(texts) == len(everyone):
                self._texts = {}
                self._arrived.notify_all()
            self._arrived.wait_for(lambda: len(texts) == len(everyone) or self._left, timeout)
            if len(texts) == len(everyone):
                return texts
            if self._left:
                raise messages.gone(self._left[:1])
            raise messages.silent(everyone - set(texts), timeout)

    def offer(self, me: Peer, peer: Peer, sending: bool, stamp: Stamp, tensor: Tensor) -> Future[None]:
        """Whichever side comes second makes the copy, so nothing is buffered and nobody has to poll."""
        mine = _End(messages.header(stamp, tensor), tensor.detach(), Future())
        with self._lock:
            if peer in self._left:
                mine.done.set_exception(messages.gone([peer]))
                return mine.done
            if not (offered := self._waiting[peer, me, not sending]):
                self._waiting[me, peer, sending].append(mine)
                return mine.done
            theirs = offered.popleft()
        source, target = (mine, theirs) if sending else (theirs, mine)
        try:
            messages.check_header(me if sending else peer, source.header, target.header)
        except LinkError as error:
            target.done.set_exception(error)
        else:
            if source.tensor.numel():
                target.tensor.view(torch.uint8).copy_(source.tensor.view(torch.uint8))
            target.done.set_result(None)
        source.done.set_result(None)
        return mine.done

    def leave(self, me: Peer) -> None:
        """Wake whoever waits for `me`, and its own worker."""
        with self._arrived:
            self._left.append(me)
            self._arrived.notify_all()
            for (owner, other, _), ends in self._waiting.items():
                while ends and me in (owner, other):
                    ends.popleft().done.set_exception(messages.gone([me]))


class InProcessTransport(Transport):
    def __init__(self, hub: Hub, client: int, timeout: float) -> None:
        self.me = Peer(client, 0)
        self.shards = hub.shards
        self.sent_bytes = 0
        self._hub = hub
        self._timeout = timeout
        # No side stream on a GPU either: one stream for all clients is what orders the copies between them.
        self._worker = Worker(torch.device("cpu"))

    def gather(self, value: Any) -> dict[Peer, Any]:
        return messages.decode(self._hub.gather(self.me, json.dumps(value), self._timeout))

    def connect(self, peers: Iterable[Peer]) -> None:
        self.gather(None)

    def post(self, stamp: Stamp, sends: Mapping[Peer, Tensor], receives: Mapping[Peer, Tensor]) -> Pending:
        self.sent_bytes += messages.wire_bytes(sends)
        transfers = {
            self._hub.offer(self.me, peer, sending, stamp, tensor): peer
            for sending, tensors in ((False, receives), (True, sends))
            for peer, tensor in tensors.items()
        }
        return Later(partial(messages.await_all, transfers, self._timeout))

    def background(self, job: Callable[[], None]) -> Pending:
        return self._worker.submit(job)

    def close(self) -> None:
        self._hub.leave(self.me)
        self._worker.close()
