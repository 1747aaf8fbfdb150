"""Encrypted, mutually authenticated links, on ZeroMQ's CURVE. A message may be lost, but never overtaken."""

import logging
import math
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import zmq

from deca_ds.errors import ConfigError
from deca_ds.sites.config import KeyPair

log = logging.getLogger("deca_ds")

#: ZeroMQ reads a frame's length first, and hangs up on a longer one without allocating it.
MAX_FRAME_BYTES = 8 * 2**20
_QUEUED_IN, _QUEUED_OUT = 32, 4096
_MOST_STRANGERS_LOGGED = 16
# The first byte of a message. A greeting says whether its sender hears the other end.
_MESSAGE, _HEARD, _UNHEARD, _PROBE, _ECHO = b"M", b"H", b"U", b"P", b"E"
#: With the hash of a job after it, what a site says that serves that job's model.
FINISHED = b"finished "

Body = bytes | memoryview


@dataclass
class _Link:
    address: str | None
    dialer: zmq.Socket[bytes] | None = None
    dialled_at: float = -math.inf
    #: The other end's connection to this site's port.
    route: bytes | None = None
    heard_at: float = -math.inf
    hears_me: bool = False
    echoes: deque[bytes] = field(default_factory=lambda: deque(maxlen=2 * _QUEUED_IN))
    finished: str | None = None


class Links:
    """To the holders of the given public keys, each with its address or None. Only `wake` is thread-safe."""

    def __init__(
        self, keys: KeyPair, others: Mapping[str, str | None], patience: float, *, visiting: bool = False
    ) -> None:
        """A link counts as down, and is dialled again, after `patience` seconds of silence.

        `visiting` links only probe, so that a neighbour does not take them for those of this site's run.
        """
        self.keys, self._patience, self._visiting = keys, patience, visiting
        self.probed_at = self.reminded_at = -math.inf
        #: The echo of a probe.
        self.answer: Callable[[bytes], bytes] = lambda request: b""
        self._links = {key: _Link(address) for key, address in others.items()}
        self._strangers: set[tuple[bytes, bytes]] = set()
        self._context, self._poller = zmq.Context(), zmq.Poller()
        self._bell, self._button = socket.socketpair()
        self._button.setblocking(False)
        # Without this socket, ZeroMQ would let every key in. It must exist before any port opens.
        self._doorman = self._context.socket(zmq.REP)
        self._doorman.bind("inproc://zeromq.zap.01")
        self._port = self._socket(zmq.ROUTER)
        self._port.curve_server, self._port.zap_domain = True, b"deca-ds"
        for source in (self._bell.fileno(), self._doorman):
            self._poller.register(source, zmq.POLLIN)

    def listen(self, address: str) -> str:
        """Returns the address that was bound; a port of `*` is any free one."""
        self._port.ipv6 = address.startswith("[")
        try:
            self._port.bind(f"tcp://{address}")
        except zmq.ZMQError as error:
            raise ConfigError(
                f"cannot listen on {address}: {zmq.strerror(error.errno or 0)}. 'listen' takes a free port, on "
                "0.0.0.0 or on one of this host's IP addresses"
            ) from None
        return self._port.getsockopt_string(zmq.LAST_ENDPOINT).removeprefix("tcp://")

    def admit(self, key: str) -> None:
        self._links[key] = _Link(None)

    def is_up(self, key: str) -> bool:
        return self._hears(self._links[key]) and self._links[key].hears_me

    def greet(self) -> None:
        """Call several times within `patience`."""
        for key, link in self._links.items():
            if link.address and not self.is_up(key) and time.monotonic() - link.dialled_at > self._patience:
                self._dial(key, link)
            if not self._visiting:
                self._send(link, _HEARD if self._hears(link) else _UNHEARD)

    def send(self, key: str, head: bytes, body: Body = b"") -> None:
        if link := self._links.get(key):
            self._send(link, _MESSAGE + head, body)

    def probe(self, key: str, body: Body) -> None:
        """The other end answers whatever it is doing, and `echoes` has its answers."""
        self._send(self._links[key], _PROBE, body)

    def echoes(self, key: str) -> list[bytes]:
        """Those that have come since the last call."""
        echoes = self._links[key].echoes
        return [echoes.popleft() for _ in range(len(echoes))]

    def has_finished(self, key: str, job: str) -> bool:
        return self._links[key].finished == job

    def receive(self, seconds: float) -> Iterator[tuple[str, bytes, bytes]]:
        """Wait for news or `wake`, then give the sender's key, the head and the body of each message."""
        ready = dict(self._poller.poll(max(0, math.ceil(1000 * seconds))))
        if self._bell.fileno() in ready:
            self._bell.recv(4096)
        if self._doorman in ready:
            self._check_visitor()
        dialers = {link.dialer: key for key, link in self._links.items() if link.dialer in ready}
        for source in [*dialers, *([self._port] if self._port in ready else [])]:
            assert source is not None
            with suppress(zmq.Again):
                for _ in range(_QUEUED_IN):
                    frames = source.recv_multipart(zmq.NOBLOCK, copy=False)
                    key = dialers.get(source) or str(frames[-1].get("User-Id"))
                    route = None if source in dialers else frames.pop(0).bytes
                    if key in self._links and len(frames) == 2:
                        yield from self._open(key, route, frames[0].bytes, frames[1].bytes)

    def wake(self) -> None:
        with suppress(OSError):
            self._button.send(b"!")

    def close(self) -> None:
        """Allows the last messages a moment to leave."""
        for key, link in self._links.items():
            if link.dialer and not self.is_up(key):
                link.dialer.close(linger=0)
        self._context.destroy(linger=1000)
        self._bell.close()
        self._button.close()

    def _open(
        self, key: str, route: bytes | None, head: bytes, body: bytes
    ) -> Iterator[tuple[str, bytes, bytes]]:
        link, kind = self._links[key], head[:1]
        if self._visiting:
            link.heard_at, link.hears_me, link.route = time.monotonic(), True, route or link.route
        if kind == _PROBE:
            # Back the way it came, since it may be a visitor's.
            self._send(_Link(None, route=route) if route else link, _ECHO, self.answer(body))
            if body.startswith(FINISHED):
                link.finished = body.removeprefix(FINISHED)[:64].decode(errors="replace")
            else:
                self.probed_at = time.monotonic()
        elif kind == _ECHO:
            link.echoes.append(body)
        elif kind in (_MESSAGE, _HEARD, _UNHEARD) and not self._visiting:
            new = not self._hears(link)
            link.heard_at, link.route = time.monotonic(), route or link.route
            if kind == _MESSAGE:
                yield key, head[1:], body
            else:
                link.hears_me = kind == _HEARD
            if new or kind == _UNHEARD:
                self._send(link, _HEARD)

    def _hears(self, link: _Link) -> bool:
        return time.monotonic() - link.heard_at < self._patience

    def _send(self, link: _Link, head: bytes, body: Body = b"") -> None:
        with suppress(zmq.Again):
            if link.dialer:
                link.dialer.send_multipart([head, body], zmq.NOBLOCK)
            elif link.route:
                self._port.send_multipart([link.route, head, body], zmq.NOBLOCK)

    def _dial(self, key: str, link: _Link) -> None:
        """Afresh: TCP may not have noticed a cut, and ZeroMQ gives up on an end that has refused it."""
        if link.dialer:
            self._poller.unregister(link.dialer)
            link.dialer.close(linger=0)
        link.dialer, link.dialled_at = self._socket(zmq.DEALER), time.monotonic()
        link.dialer.curve_serverkey, link.dialer.ipv6 = bytes.fromhex(key), str(link.address).startswith("[")
        link.dialer.connect(f"tcp://{link.address}")

    def _socket(self, kind: int) -> zmq.Socket[bytes]:
        made = self._context.socket(kind)
        made.curve_publickey, made.curve_secretkey = map(bytes.fromhex, self.keys)
        made.maxmsgsize, made.rcvhwm, made.sndhwm = MAX_FRAME_BYTES, _QUEUED_IN, _QUEUED_OUT
        made.tcp_keepalive = 1
        self._poller.register(made, zmq.POLLIN)
        return made

    def _check_visitor(self) -> None:
        """ZeroMQ's authentication protocol (RFC 27). CURVE has proved that the visitor holds the key."""
        version, request, _, address, _, mechanism, *credentials = self._doorman.recv_multipart()
        key = b"".join(credentials)
        known = mechanism == b"CURVE" and key.hex() in self._links
        self._doorman.send_multipart(
            [version, request, b"200" if known else b"400", b"", key.hex().encode(), b""]
        )
        if (
            not known
            and (address, key) not in self._strangers
            and len(self._strangers) < _MOST_STRANGERS_LOGGED
        ):
            self._strangers.add((address, key))
            log.warning("Refused %s: its key %s is not a neighbour's.", address.decode(), key.hex())
