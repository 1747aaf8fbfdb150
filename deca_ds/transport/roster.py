"""The ranks of one launch, met through a key-value store: small all-to-all messages, and who is alive."""

import json
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from threading import Event, Thread
from typing import Any

import torch.distributed as dist

from deca_ds.errors import DecaError, LinkError
from deca_ds.transport import messages
from deca_ds.transport.base import Peer

MAX_VALUE_BYTES = 8 * 2**20 - 64  # the store refuses more in one request
_BEAT = 1.0  # seconds between signs of life
_DEAD_AFTER = 60.0  # without one; generous, because a long call that holds the GIL delays them
_GRACE = 5.0  # that the store's host allows the others for reading, and they allow it for answering
_FAULT_PATIENCE = 15.0  # that a rank with an error waits for the others before it raises alone
_LEFT = -(2**40)  # added to the heartbeat of a rank that leaves


class Roster:
    """Nothing here waits inside the store, so one connection serves the heartbeat and `gather` alike."""

    def __init__(self, store: dist.Store, rank: int, peers: list[Peer], timeout: float, hosted: bool) -> None:
        """`peers` is in rank order. `hosted` says that the store lives in rank 0, not in the launcher."""
        self.store = store
        self.rank = rank
        self.peers = peers
        self.timeout = timeout
        self._hosted = hosted
        self._round = 0
        self._released = False
        self._closing = Event()
        self._heart = Thread(target=self._beat, name="deca-heartbeat", daemon=True)
        self._heart.start()

    def gather(self, value: Any) -> dict[Peer, Any]:
        if (size := len(text := json.dumps(value))) > MAX_VALUE_BYTES:
            return self.gather(messages.fault(DecaError(f"cannot gather {size} bytes; the limit is 8 MiB")))
        failed = messages.is_fault(value)
        # The others may be stuck in a collective that this rank will never enter. If they are merely slow,
        # they find its error in the store.
        seconds = min(self.timeout, _FAULT_PATIENCE) if failed else self.timeout
        try:
            lines = self._ask(lambda: self._exchange(text, seconds), seconds + _GRACE)
        except LinkError:
            if not failed:
                raise
            lines = dict.fromkeys(range(len(self.peers)), b"null") | {self.rank: text.encode()}
        return messages.decode({self.peers[rank]: line for rank, line in lines.items()})

    def close(self) -> None:
        if self._closing.is_set():
            return
        self._closing.set()
        self._heart.join(_GRACE)
        with suppress(LinkError):
            self._ask(self._leave, 2 * _GRACE)

    def _ask[T](self, request: Callable[[], T], seconds: float) -> T:
        """Run `request` with a deadline: a call to a store whose host is frozen has none of its own."""
        answer: Future[T] = Future()

        def run() -> None:
            try:
                answer.set_result(request())
            except Exception as error:
                answer.set_exception(error)

        Thread(target=run, name="deca-store", daemon=True).start()
        try:
            return answer.result(seconds)
        except TimeoutError:
            raise messages.silent(self.peers[:1], self.timeout) from None
        except dist.DistError as error:
            raise messages.gone(self.peers[:1]) from error

    def _exchange(self, text: str, seconds: float) -> dict[int, bytes]:
        if self._released:
            raise messages.gone(self.peers[:1])
        self._round += 1
        key = f"gather/{self._round}"
        self.store.append(key, f"{self.rank} {text}\n")  # type: ignore[attr-defined]
        if self.store.add(f"{key}/written", 1) < len(self.peers):
            self._await(key, seconds)
        lines = self._lines(key)
        if self.store.add(f"{key}/read", 1) == len(self.peers):
            for name in (key, f"{key}/written", f"{key}/read"):
                self.store.delete_key(name)
        return lines

    def _lines(self, key: str) -> dict[int, bytes]:
        pairs = (line.split(b" ", 1) for line in self.store.get(key).splitlines())
        return {int(rank): text for rank, text in pairs}

    def _await(self, key: str, seconds: float) -> None:
        start = looked = time.monotonic()
        heard: dict[int, tuple[int, float]] = {}
        while self.store.add(f"{key}/written", 0) < len(self.peers):
            now = time.monotonic()
            if self._closing.wait(min(max((now - start) / 10, 0.0005), 0.1)):
                raise messages.gone([self.peers[self.rank]])
            if now - looked < _BEAT:
                continue
            looked = now
            missing = sorted(set(range(len(self.peers))) - set(self._lines(key)))
            for rank, pulse in self._pulses(missing).items():
                # A rank with no pulse yet is still starting, which can take minutes on a shared file system.
                if rank not in heard or heard[rank][0] != pulse or not pulse:
                    heard[rank] = pulse, now
            if dead := [self.peers[rank] for rank in missing if now - heard[rank][1] > _DEAD_AFTER]:
                raise messages.gone(dead)
            if missing and now - start > seconds:
                raise messages.silent([self.peers[rank] for rank in missing], seconds)

    def _pulses(self, ranks: list[int]) -> dict[int, int]:
        pulses = {rank: self.store.add(f"pulse/{rank}", 0) for rank in ranks}
        if left := [self.peers[rank] for rank, pulse in pulses.items() if pulse < 0]:
            raise messages.gone(left)
        return pulses

    def _beat(self) -> None:
        with suppress(dist.DistError):
            while True:
                self.store.add(f"pulse/{self.rank}", 1)
                if self._hosted and self.store.add("pulse/0", 0) < 0:
                    # Let go while the store is still there: torch prints a stack trace at a lost connection.
                    self._released = True
                    self.store.add("released", 1)
                    return
                if self._closing.wait(_BEAT):
                    return

    def _leave(self) -> None:
        if self._released:
            return
        self.store.add(f"pulse/{self.rank}", _LEFT)
        self.store.add("released", 1)
        # The store's host stays until all have let go, and the last reader has deleted the last gather.
        deadline = time.monotonic() + _GRACE
        while self._hosted and self.rank == 0 and time.monotonic() < deadline:
            if self.store.add("released", 0) >= len(self.peers) and not self.store.check(
                [f"gather/{self._round}"]
            ):
                return
            time.sleep(0.005)
