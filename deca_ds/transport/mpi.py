"""Gossip over MPI's non-blocking sends and receives.

MPI moves data only while it is being called, and its blocking calls spin. So one thread tests the open
requests: at full speed while that moves bytes, and between naps while it does not.
"""

import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from threading import Condition, Thread
from typing import Any

import torch
from torch import Tensor

from deca_ds.errors import ConfigError, LinkError
from deca_ds.transport import messages, mpi_library
from deca_ds.transport.background import Later, Worker
from deca_ds.transport.base import Peer, Pending, Stamp
from deca_ds.transport.launched import LaunchedTransport, deliver, host_buffer, to_host
from deca_ds.transport.roster import Roster

_PIECE_BYTES = 2**30  # before MPI 4, a count is a C int
_HEADER_TAG = 0
_TAGS = 32749  # the largest prime among the tags that every library has
_BLANK = [-1] * (messages.HEADER_BYTES // 8)  # what a header's buffer still holds after an empty message
_WORKING = 20e-6  # CPU seconds; a test that finds nothing to do takes less
_NAPS = 20e-6, 2e-3


@dataclass
class _Transfer:
    peer: Peer
    requests: list[Any]  # the header's, then the pieces'
    header: Tensor
    payload: Tensor
    expected: list[int] | None  # a header yet to be checked
    done: Future[None] = field(default_factory=Future)


class MpiTransport(LaunchedTransport):
    def __init__(self, roster: Roster, device: torch.device, mpi: Any) -> None:
        super().__init__(roster)
        if mpi.Query_thread() < mpi.THREAD_SERIALIZED:
            raise ConfigError("MPI was started without support for threads; use transport 'torch'")
        self._mpi = mpi
        self._device = device
        self._direct = device.type == "cuda" and mpi_library.takes_gpu_buffers(mpi)
        # Numbered as the launcher numbers the ranks, and apart from any messages of the user's own.
        self._comm = mpi.COMM_WORLD.Split(0, roster.rank)
        self._comm.Set_errhandler(mpi.ERRORS_RETURN)
        self._neighbours: set[Peer] = set()
        self._departed: set[Peer] = set()
        self._open: list[_Transfer] = []
        self._failed: list[_Transfer] = []  # kept, because MPI may still touch their buffers
        self._closed = False
        self._calls = Condition()  # held around every MPI call
        self._worker = Worker(device)
        self._progress = Thread(target=self._make_progress, name="deca-mpi", daemon=True)
        self._progress.start()

    def connect(self, peers: Iterable[Peer]) -> None:
        self._neighbours.update(peers)
        self.gather(None)

    def post(self, stamp: Stamp, sends: Mapping[Peer, Tensor], receives: Mapping[Peer, Tensor]) -> Pending:
        self.sent_bytes += messages.wire_bytes(sends)
        if self._direct:
            # MPI knows nothing of streams.
            torch.cuda.current_stream(self._device).synchronize()
            payloads, buffers = list(sends.values()), list(receives.values())
        else:
            payloads, buffers = to_host(sends.values()), [host_buffer(target) for target in receives.values()]
        with self._calls:
            transfers = [
                self._start(peer, messages.header(stamp, tensor), tensor, sending)
                for sending, peers, tensors in ((False, receives, buffers), (True, sends, payloads))
                for peer, tensor in zip(peers, tensors, strict=True)
            ]
            self._calls.notify()
        return Later(partial(self._finish, transfers, list(zip(buffers, receives.values(), strict=True))))

    def background(self, job: Callable[[], None]) -> Pending:
        return self._worker.submit(job)

    def close(self) -> None:
        with self._calls:
            if self._closed:
                return
            self._closed = True
            self._calls.notify()
            if not self._mpi.Is_finalized():
                self._say_goodbye()
            for transfer in list(self._open):
                self._end(transfer, messages.gone([self.me]))
        self._progress.join()
        self._worker.close()
        super().close()

    def _say_goodbye(self) -> None:
        """MPI never reports that a rank has finished, so an empty message takes its next header's place."""
        nothing = [None, 0, self._mpi.BYTE]
        for peer in self._neighbours:
            self._comm.Isend(nothing, self._ranks[peer], _HEADER_TAG).Free()
        for peer in self._neighbours - self._departed:
            # Matched in MPI_Finalize at the latest, which would otherwise complain of an unread message.
            self._comm.Irecv(nothing, self._ranks[peer], _HEADER_TAG).Free()

    def _start(self, peer: Peer, fields: list[int], payload: Tensor, sending: bool) -> _Transfer:
        header = messages.header_tensor(fields if sending else _BLANK)
        # With the size in the tag, a payload of the wrong size stays unmatched and the header tells why.
        tag = 1 + payload.nbytes % _TAGS
        spans = [(header.data_ptr(), header.nbytes, _HEADER_TAG)] + [
            (payload.data_ptr() + start, min(_PIECE_BYTES, payload.nbytes - start), tag)
            for start in range(0, payload.nbytes, _PIECE_BYTES)
        ]
        transfer = _Transfer(peer, [], header, payload, None if sending else fields)
        operation = self._comm.Isend if sending else self._comm.Irecv
        self._open.append(transfer)
        try:
            for address, size, tag in spans:
                memory = self._mpi.buffer.fromaddress(address, size)
                transfer.requests.append(operation([memory, self._mpi.BYTE], self._ranks[peer], tag))
        except self._mpi.Exception:
            self._end(transfer, messages.gone([peer]))
        return transfer

    def _make_progress(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        nap = _NAPS[0]
        while True:
            with self._calls:
                if not self._open:
                    self._calls.wait_for(lambda: self._open or self._closed)
                    nap = _NAPS[0]
                if self._closed:
                    return
                if self._test():
                    nap = _NAPS[0]
                else:
                    self._calls.wait(nap)
                    nap = min(nap * 1.5, _NAPS[1])

    def _test(self) -> bool:
        """Let MPI work, and end the transfers that it has finished. Return whether it had work to do."""
        worked = False
        for transfer in list(self._open):
            try:
                if transfer.expected is not None and transfer.requests[0].Test():
                    if transfer.header.tolist() == _BLANK:
                        self._departed.add(transfer.peer)
                        raise messages.gone([transfer.peer])
                    messages.check_header(transfer.peer, transfer.header.tolist(), transfer.expected)
                    transfer.expected = None
                before = time.thread_time()
                finished = self._mpi.Request.Testall(transfer.requests[transfer.expected is not None :])
                worked |= time.thread_time() - before > _WORKING
                if finished and transfer.expected is None:
                    self._end(transfer, None)
                    worked = True
            except LinkError as error:
                self._end(transfer, error)
            except self._mpi.Exception:
                self._end(transfer, messages.gone([transfer.peer]))
        return worked

    def _end(self, transfer: _Transfer, error: LinkError | None) -> None:
        self._open = [other for other in self._open if other is not transfer]
        if error is None:
            transfer.done.set_result(None)
        else:
            self._failed.append(transfer)
            transfer.done.set_exception(error)

    def _finish(self, transfers: list[_Transfer], deliveries: list[tuple[Tensor, Tensor]]) -> None:
        messages.await_all({transfer.done: transfer.peer for transfer in transfers}, self._roster.timeout)
        for buffer, target in deliveries:
            deliver(buffer, target)
