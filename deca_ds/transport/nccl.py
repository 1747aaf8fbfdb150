"""Gossip between GPUs over NCCL, without making the host wait.

Why no graph can deadlock: an NCCL kernel holds its GPU until the other end's kernel runs, and CUDA may run
kernels of different communicators strictly in the order of their launch. So there must be one order of all
operations that every rank's launches follow. There is:

- both directions of an edge go into one NCCL group, so neither waits for the other;
- within a post, each rank takes its edges by ascending peer, which is the order of (lower, higher) ends;
- jobs run on the calling thread, never a second one, so all ranks of a client place each post between the
  same two of their own collectives, such as ZeRO-3's gathers;
- NCCL_LAUNCH_ORDER_IMPLICIT makes the device keep that order between communicators and streams.
"""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from threading import Event, Lock, Thread
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from deca_ds.errors import LinkError
from deca_ds.transport import messages
from deca_ds.transport.background import Later, SideStream
from deca_ds.transport.base import Peer, Pending, Stamp
from deca_ds.transport.roster import Roster
from deca_ds.transport.torch_dist import PairTransport

log = logging.getLogger("deca_ds")

_WATCHDOG_MARGIN = 60.0  # torch's watchdog ends the process with no word on the client, so it comes second
_CLOSING = 10.0  # seconds allowed for transfers still under way


class _Edge(NamedTuple):
    """One edge's share of a post."""

    peer: Peer
    work: dist.Work
    outgoing: list[Tensor]  # on the GPU: header and payload, or nothing
    incoming: list[Tensor]
    target: Tensor | None
    expected: list[int]


class _Receipt(NamedTuple):
    """What remains to check once the GPU has passed `event`."""

    peer: Peer
    event: Any
    header: Tensor | None
    expected: list[int]
    deadline: float


class NcclTransport(PairTransport):
    ordered = True

    def __init__(self, roster: Roster, device: torch.device) -> None:
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")  # read when the first communicator is made
        super().__init__(roster)
        self._device = device
        self._side = SideStream(device)
        self._receipts: deque[_Receipt] = deque()
        self._error: LinkError | None = None
        self._checking = Lock()
        self._closing = Event()
        # The calling thread may be stuck in a synchronization behind a transfer that will never end.
        self._watcher = Thread(target=self._watch, name="deca-nccl", daemon=True)
        self._watcher.start()

    def gather(self, value: Any) -> dict[Peer, Any]:
        # Scores and checkpoints come after a gather, so none can rest on a message that was not checked.
        self._drain()
        return super().gather(value)

    def post(self, stamp: Stamp, sends: Mapping[Peer, Tensor], receives: Mapping[Peer, Tensor]) -> Pending:
        self._check()
        self.sent_bytes += messages.wire_bytes(sends)
        edges = []
        for peer in sorted({*sends, *receives}):
            outgoing, incoming, expected = [], [], []
            if peer in sends:
                header = messages.header_tensor(messages.header(stamp, sends[peer]))
                outgoing = [self._upload(header), sends[peer].to(self._device)]
            if (target := receives.get(peer)) is not None:
                expected = messages.header(stamp, target)
                buffer = (
                    target if target.device == self._device else torch.empty_like(target, device=self._device)
                )
                incoming = [torch.empty(len(expected), dtype=torch.int64, device=self._device), buffer]
            with self._blaming(peer, time.monotonic() + self._roster.timeout):
                work = self._launch(self._groups[peer], peer, outgoing, incoming)
            edges.append(_Edge(peer, work, outgoing, incoming, target, expected))
        return Later(partial(self._finish, edges))

    def background(self, job: Callable[[], None]) -> Pending:
        self._side.fork()
        queued = Later(partial(self._side.run, job))
        try:
            queued.wait()
        except Exception:
            return queued  # raises again at the caller's `wait`, as on the other transports
        return Later(partial(self._side.join, job))

    def close(self) -> None:
        self._closing.set()
        self._watcher.join()
        deadline = time.monotonic() + _CLOSING
        while self._review() and time.monotonic() < deadline:
            time.sleep(0.001)
        if self._error is None and self._receipts:
            self._abort()
        for group in self._groups.values() if self._error is None and not self._receipts else ():
            group.shutdown()
        self._groups.clear()
        super().close()

    def _open(self, store: dist.Store, peer: Peer) -> Any:
        group = self._new_group(store, peer)
        # NCCL connects at first use, and blocks the host meanwhile. Here every rank expects that.
        there, back = torch.zeros(2, 1, device=self._device)
        self._launch(group, peer, [there], [back]).wait()
        back.item()
        return group

    def _new_group(self, store: dist.Store, peer: Peer) -> Any:
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options(is_high_priority_stream=True)
        options._timeout = timedelta(seconds=self._roster.timeout + _WATCHDOG_MARGIN)
        options.group_name = f"deca-client-{peer.client}-shard-{peer.shard}"
        return nccl(store, 1 - self._place(peer), 2, options)

    def _upload(self, header: Tensor) -> Tensor:
        return header.pin_memory().to(self._device, non_blocking=True)

    def _mark(self) -> Any:
        return torch.cuda.current_stream(self._device).record_event()

    def _launch(self, group: Any, peer: Peer, outgoing: list[Tensor], incoming: list[Tensor]) -> dist.Work:
        """What `batch_isend_irecv` does, for a group outside torch's registry."""
        group._start_coalescing()
        for operation, tensors in ((group.send, outgoing), (group.recv, incoming)):
            for tensor in tensors:
                if tensor.numel():
                    operation([tensor], self._place(peer), 0)
        work: dist.Work = group._end_coalescing()
        return work

    def _finish(self, edges: list[_Edge]) -> None:
        for edge in edges:
            deadline = time.monotonic() + self._roster.timeout
            with self._blaming(edge.peer, deadline):
                edge.work.wait()  # makes the stream wait, not the host
            header = edge.incoming[0].to("cpu", non_blocking=True) if edge.incoming else None
            self._receipts.append(_Receipt(edge.peer, self._mark(), header, edge.expected, deadline))
        for edge in edges:
            # Only an offloaded block, which the host itself reads next, has to wait.
            if edge.target is not None and edge.target is not edge.incoming[1]:
                edge.target.copy_(edge.incoming[1])
        self._check()

    def _review(self) -> bool:
        """Check what the GPU has finished. Return whether there is more to wait for."""
        with self._checking:
            try:
                while self._receipts and self._error is None:
                    receipt = self._receipts[0]
                    if not receipt.event.query():
                        if time.monotonic() > receipt.deadline:
                            raise messages.silent([receipt.peer], self._roster.timeout)
                        return True
                    if receipt.header is not None:
                        messages.check_header(receipt.peer, receipt.header.tolist(), receipt.expected)
                    self._receipts.popleft()
            except LinkError as error:
                self._error = error
                # Logged as well as raised: aborting frees the GPU, but torch may then end the process.
                log.error("%s", error)
                self._abort()
            return False

    def _abort(self) -> None:
        """Within one NCCL group, as torch does it. One after the other, each abort may wait for the next."""
        if groups := list(self._groups.values()):
            groups[0]._group_start()
            for group in groups:
                group.abort()
            groups[0]._group_end()

    def _check(self) -> None:
        self._review()
        if self._error is not None:
            raise self._error

    def _drain(self) -> None:
        while self._review():
            time.sleep(0.0005)
        self._check()

    def _watch(self) -> None:
        while not self._closing.wait(0.5):
            self._review()
