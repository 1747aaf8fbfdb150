"""Gossip over torch.distributed, with one two-rank group per edge, and its gloo form.

No group spans the graph, so a rank holds as many connections as it has neighbours, and a time-out on one
edge leaves the others open.
"""

import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from deca_ds.transport import messages
from deca_ds.transport.background import Later, Worker
from deca_ds.transport.base import Peer, Pending, Stamp
from deca_ds.transport.launched import LaunchedTransport, deliver, host_buffer, to_host
from deca_ds.transport.roster import Roster

_HEADER_TAG, _UNUSED_TAG = 0, 2**31 - 1


class PairTransport(LaunchedTransport):
    def __init__(self, roster: Roster) -> None:
        super().__init__(roster)
        self._groups: dict[Peer, Any] = {}

    @abstractmethod
    def _open(self, store: dist.Store, peer: Peer) -> Any:
        """Return the connected group of this rank and `peer`."""

    def connect(self, peers: Iterable[Peer]) -> None:
        self.gather(None)
        # Opening blocks until both ends do it. Ascending peers on every rank is one global order of edges.
        for peer in sorted(set(peers) - set(self._groups)):
            low, high = sorted((self._ranks[self.me], self._ranks[peer]))
            with self._blaming(peer, time.monotonic() + self._roster.timeout):
                self._groups[peer] = self._open(
                    dist.PrefixStore(f"edge/{low}-{high}", self._roster.store), peer
                )
        # The store's host must not leave while others still open their links.
        self.gather(None)

    def _place(self, peer: Peer) -> int:
        """The rank of `peer` in the group that it shares with this rank."""
        return int(peer > self.me)

    @contextmanager
    def _blaming(self, peer: Peer, deadline: float) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if time.monotonic() >= deadline:
                raise messages.silent([peer], self._roster.timeout) from error
            raise messages.gone([peer]) from error


class _Arrival(NamedTuple):
    peer: Peer
    expected: list[int]
    header: Tensor
    buffer: Tensor
    target: Tensor
    works: list[dist.Work]  # header, payload


class GlooTransport(PairTransport):
    """TCP between host buffers. Tensors on a GPU pass through pinned memory."""

    def __init__(self, roster: Roster, device: torch.device) -> None:
        super().__init__(roster)
        self._worker = Worker(device)
        self._options: Any = None

    def _open(self, store: dist.Store, peer: Peer) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        place, timeout = 1 - self._place(peer), timedelta(seconds=self._roster.timeout)
        if self._options is not None:
            return gloo(store, place, 2, self._options)
        # The first group picks the interface as torch does. The others share its socket and its thread.
        group = gloo(store, place, 2, timeout)
        self._options = group.options
        return group

    def post(self, stamp: Stamp, sends: Mapping[Peer, Tensor], receives: Mapping[Peer, Tensor]) -> Pending:
        self.sent_bytes += messages.wire_bytes(sends)
        deadline = time.monotonic() + self._roster.timeout
        arrivals, departures = [], []
        for peer, target in receives.items():
            expected = messages.header(stamp, target)
            header, buffer = messages.header_tensor(expected), host_buffer(target)
            with self._blaming(peer, deadline):
                works = self._start(self._groups[peer].recv, peer, header, buffer)
            arrivals.append(_Arrival(peer, expected, header, buffer, target, works))
        for peer, payload in zip(sends, to_host(sends.values()), strict=True):
            header = messages.header_tensor(messages.header(stamp, payload))
            with self._blaming(peer, deadline):
                departures += [
                    (peer, work) for work in self._start(self._groups[peer].send, peer, header, payload)
                ]
        return Later(partial(self._finish, arrivals, departures))

    def background(self, job: Callable[[], None]) -> Pending:
        return self._worker.submit(job)

    def close(self) -> None:
        for peer, group in self._groups.items():
            # Gloo has no call that hangs up, but a time-out does: it wakes the peer, and our own worker.
            with suppress(RuntimeError):
                unsent = group.recv([torch.empty(1, device="cpu")], self._place(peer), _UNUSED_TAG)
                unsent.wait(timedelta(milliseconds=1))
        self._worker.close()
        self._groups.clear()
        self._options = None
        super().close()

    def _start(
        self, operation: Callable[..., dist.Work], peer: Peer, header: Tensor, payload: Tensor
    ) -> list[dist.Work]:
        """Header and payload travel together, so the stamp costs no round trip."""
        works = [operation([header], self._place(peer), _HEADER_TAG)]
        if payload.nbytes:
            # Gloo aborts the process when a payload overruns its buffer. With the size in the tag, a wrong
            # size is never matched, and the header tells why.
            works.append(operation([payload], self._place(peer), 1 + payload.nbytes % (_UNUSED_TAG - 1)))
        return works

    def _finish(self, arrivals: list[_Arrival], departures: list[tuple[Peer, dist.Work]]) -> None:
        deadline = time.monotonic() + self._roster.timeout
        for arrival in arrivals:
            self._wait(arrival.peer, arrival.works[0], deadline)
            messages.check_header(arrival.peer, arrival.header.tolist(), arrival.expected)
        for arrival in arrivals:
            for work in arrival.works[1:]:
                self._wait(arrival.peer, work, deadline)
            deliver(arrival.buffer, arrival.target)
        for peer, work in departures:
            self._wait(peer, work, deadline)

    def _wait(self, peer: Peer, work: dist.Work, deadline: float) -> None:
        with self._blaming(peer, deadline):
            # Gloo counts whole milliseconds, and takes zero for no limit.
            work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0) + 0.01))
