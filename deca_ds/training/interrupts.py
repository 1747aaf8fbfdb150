"""SIGTERM and Ctrl-C as a request to save and stop."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupts:
    """Until a loop is `listening`, nothing would be lost, and a signal has its usual effect."""

    def __init__(self) -> None:
        self.listening = False
        self.requested = False
        self._pressed = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        """For the main thread."""
        before = {number: signal.signal(number, self._handle) for number in _SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # Only a second Ctrl-C insists: launchers follow the first with a SIGTERM of their own.
        if not self.listening or (number == signal.SIGINT and self._pressed):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self._pressed |= number == signal.SIGINT
        self.requested = True
