"""Whole tensors between one rank and one rank of a neighbour, over a link that may lose messages."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import islice

from deca_ds.errors import LinkError
from deca_ds.sites.links import Body
from deca_ds.sites.wire import Answer, Ask, Content, Data, TransferId, Want
from deca_ds.transport import messages
from deca_ds.transport.base import FETCH, Peer, Stamp

FRAGMENT = 2**18
#: Fragments that may be on their way to a site from a neighbour: enough for 1.3 Gbit/s over a round trip of 50 ms.
WINDOW = 32

#: The bytes that a catching-up neighbour asks for, or None if this rank does not have them.
Source = Callable[[Peer, Stamp], memoryview | None]


@dataclass
class _Transfer:
    stamp: Stamp
    data: memoryview
    done: Future[None] = field(default_factory=Future)
    moved_at: float = field(default_factory=time.monotonic)
    #: Of a receive: the fragments asked for so far, and for those not yet here, the last `Ask` before that.
    asked: int = 0
    missing: dict[int, int] = field(default_factory=dict)

    @property
    def fragments(self) -> int:
        return max(1, -(-len(self.data) // FRAGMENT))


class Channel:
    """Once a transfer fails, so do all others of its epoch, at both ends. Fetches stand alone."""

    def __init__(
        self, peer: Peer, send: Callable[[Content, Body], None], source: Source, window: int = WINDOW
    ) -> None:
        self._window = window
        self.peer, self._send, self._source = peer, send, source
        #: The last epoch in which the peer fell silent or sent something wrong.
        self.blamed_in = -1
        self._sends: dict[TransferId, _Transfer] = {}
        self._receives: dict[TransferId, _Transfer] = {}
        self._epoch = self._sent = self._received = self._fetches = self._serial = self._floor = 0
        self._early: list[Want] = []
        self._work, self._worked_at = -1, 0.0

    @property
    def busy(self) -> bool:
        return bool(self._sends or self._receives)

    def send(self, stamp: Stamp, data: memoryview) -> Future[None]:
        transfer = _Transfer(stamp, data)
        if self._admit(transfer):
            self._sends[stamp.epoch, self._sent] = transfer
            self._sent += 1
            early, self._early = self._early, []
            for want in early:
                self._serve(want)
        return transfer.done

    def receive(self, stamp: Stamp, data: memoryview) -> Future[None]:
        transfer = _Transfer(stamp, data)
        if stamp.phase == FETCH:
            self._receives[-1, self._fetches] = transfer
            self._fetches += 1
        elif self._admit(transfer):
            self._receives[stamp.epoch, self._received] = transfer
            self._received += 1
        self._request()
        return transfer.done

    def abandon(self, epoch: int, error: LinkError | None = None) -> None:
        """Fail and refuse every transfer of this epoch and of earlier ones."""
        if epoch >= self._floor:
            self._floor = epoch + 1
            for key in [key for key in self._sends | self._receives if 0 <= key[0] <= epoch]:
                self._fail(key, error or self._left_out())
            self._send(Answer(floor=self._floor), b"")

    def close(self) -> Answer:
        """Returns the farewell."""
        for key in list(self._sends | self._receives):
            self._fail(key, messages.gone([self.peer]))
        self._floor = max(self._epoch, self._floor) + 1
        return Answer(floor=self._floor)

    def handle(self, content: Content, body: bytes, work: int) -> None:
        if work != self._work:
            self._work, self._worked_at = work, time.monotonic()
        match content:
            case Want():
                self._serve(content)
            case Data():
                self._take(content, body)
            case Ask():
                self._answer(content)
            case Answer():
                self._note(content)

    def tick(self, deadline: float, timeout: float) -> None:
        """A peer gets `timeout` seconds while its site is working, and `deadline` once it is not."""
        if not self.busy:
            return
        now = time.monotonic()
        moved_at = max(transfer.moved_at for transfer in [*self._sends.values(), *self._receives.values()])
        stuck = now - max(moved_at, self._worked_at) > deadline
        if stuck or now - moved_at > timeout:
            for key in list(self._sends | self._receives):
                self._blame(key, messages.silent([self.peer], deadline if stuck else timeout))
        else:
            self._serial += 1
            self._send(
                Ask(serial=self._serial, sending=list(self._sends), receiving=list(self._receives)), b""
            )

    def _admit(self, transfer: _Transfer) -> bool:
        if transfer.stamp.epoch < self._floor:
            transfer.done.set_exception(self._left_out())
        elif transfer.stamp.epoch != self._epoch:
            self._epoch, self._sent, self._received = transfer.stamp.epoch, 0, 0
        return not transfer.done.done()

    def _request(self) -> None:
        room = self._window - sum(len(transfer.missing) for transfer in self._receives.values())
        for key, transfer in self._receives.items():
            if fragments := list(islice(range(transfer.asked, transfer.fragments), room)):
                transfer.asked, room = transfer.asked + len(fragments), room - len(fragments)
                self._want(key, fragments)

    def _want(self, key: TransferId, fragments: list[int]) -> None:
        transfer = self._receives[key]
        transfer.missing |= dict.fromkeys(fragments, self._serial)
        self._send(Want(transfer=key, stamp=transfer.stamp, fragments=fragments), b"")

    def _serve(self, want: Want) -> None:
        key, stamp = want.transfer, Stamp(*want.stamp)
        if transfer := self._sends.get(key):
            transfer.moved_at, stamp, data = time.monotonic(), transfer.stamp, transfer.data
        elif key[0] >= self._floor:
            self._early = [*self._early[-WINDOW:], want]
            return
        elif key[0] < 0 and (found := self._source(self.peer, stamp)) is not None:
            data = found
        else:
            self._send(Answer(refused=[key], floor=self._floor), b"")
            return
        for fragment in want.fragments:
            self._send(
                Data(transfer=key, header=(*stamp, len(data)), fragment=fragment), _part(data, fragment)
            )

    def _take(self, message: Data, body: bytes) -> None:
        key, transfer = message.transfer, self._receives.get(message.transfer)
        if transfer is None or message.fragment not in transfer.missing:
            return  # stale, repeated, or never asked for
        place = _part(transfer.data, message.fragment)
        try:
            messages.check_header(self.peer, message.header, [*transfer.stamp, len(transfer.data)])
            messages.check_header(self.peer, [*transfer.stamp, len(body)], [*transfer.stamp, len(place)])
        except LinkError as error:
            if key[0] >= 0:
                self._send(Answer(received=[key]), b"")
            self._blame(key, error)
            return
        place[:], transfer.moved_at = body, time.monotonic()
        del transfer.missing[message.fragment]
        if not transfer.missing and transfer.asked == transfer.fragments:
            self._send(Answer(received=[key]), b"")
            self._receives.pop(key).done.set_result(None)
        self._request()

    def _answer(self, ask: Ask) -> None:
        current = (key for key in ask.sending if key[0] == self._epoch >= self._floor)
        received = [key for key in current if key[1] < self._received and key not in self._receives]
        offered = [key for key in ask.receiving if key in self._sends or key[0] < 0]
        self._send(Answer(serial=ask.serial, received=received, offered=offered, floor=self._floor), b"")

    def _note(self, answer: Answer) -> None:
        for key in answer.received:
            if transfer := self._sends.pop(key, None):
                transfer.done.set_result(None)
        for key in answer.refused:
            self._fail(key, self._left_out())
        self.abandon(answer.floor - 1)
        for key in self._receives.keys() & answer.offered:
            # Nothing overtakes on a link. What was wanted before the question and is not here, was lost.
            missing = self._receives[key].missing
            if lost := [fragment for fragment, serial in missing.items() if serial < answer.serial]:
                self._want(key, lost)

    def _blame(self, key: TransferId, error: LinkError) -> None:
        self._fail(key, error)
        self.blamed_in = max(self.blamed_in, key[0])
        self.abandon(key[0], error)

    def _fail(self, key: TransferId, error: LinkError) -> None:
        for transfers in (self._sends, self._receives):
            if transfer := transfers.pop(key, None):
                transfer.done.set_exception(error)

    def _left_out(self) -> LinkError:
        return messages.gone([self.peer])


def _part(data: memoryview, fragment: int) -> memoryview:
    return data[fragment * FRAGMENT : (fragment + 1) * FRAGMENT]
