"""A rank's thread for its links. The first rank's talks to other sites, and passes on the other ranks' parcels."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from threading import Condition, Thread

from deca_ds.errors import DecaError, LinkError
from deca_ds.sites import wire
from deca_ds.sites.channel import WINDOW, Channel, Source
from deca_ds.sites.gateway import Gateway, Roll
from deca_ds.sites.links import Body, Links
from deca_ds.transport.base import Peer

log = logging.getLogger("deca_ds")


class LinkThread:
    def __init__(self, links: Links, ranks: list[str], deadline: float, timeout: float) -> None:
        """`ranks` are the public keys of this site's ranks."""
        self.deadline, self.timeout = deadline, timeout
        self.gateway: Gateway | None = None
        self.channels: dict[Peer, Channel] = {}
        self.source: Source = lambda peer, stamp: None
        #: Whether the rank has trained, or waited for other sites, since the last beat.
        self.active = False
        #: Guards all of the above, and is notified whenever the thread has done something.
        self.changed = Condition()
        self._links, self._ranks = links, ranks
        self._me = Peer(0, ranks.index(links.keys.public))
        self._roll: Roll | None = None
        self._outbox: list[tuple[str, bytes, Body]] = []
        self._warned: set[str] = set()
        self._beat_seconds = min(0.5, deadline / 10)
        self._stopping = False
        self._failure: Exception | None = None
        self._thread = Thread(target=self._serve, name="deca-site", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @contextmanager
    def access(self) -> Iterator[None]:
        """For any other thread."""
        with self.changed:
            if self._failure or self._stopping:
                raise DecaError("this site's links are closed") from self._failure
            yield
        self._links.wake()

    def connect(self, me: Peer, roll: Roll) -> None:
        """Any site may turn out to be a neighbour, if it returns with another file."""
        self._me, self._roll = me, roll
        window = max(2, WINDOW // len(self._ranks))
        peers = (
            Peer(c, shard)
            for c, shards in enumerate(roll.shards)
            for shard in range(shards)
            if c != me.client
        )
        self.channels = {
            peer: Channel(peer, partial(self._wrap, peer), lambda *request: self.source(*request), window)
            for peer in peers
        }

    def send(self, key: str, message: wire.Head, body: Body = b"") -> None:
        self._outbox.append((key, wire.encode(message), body))

    def has_finished(self, key: str, job: str) -> bool:
        return self._links.has_finished(key, job)

    def stop(self) -> None:
        # Having heard all the others is no proof that they have heard this site, and could see what it has seen.
        if self.gateway and self.gateway.newcomer and not self._stopping:
            time.sleep(3 * self._beat_seconds)
        with self.changed:
            self._stopping = True
        self._links.wake()
        self._thread.join(5)

    def _serve(self) -> None:
        try:
            self._run()
        except Exception as error:
            self._failure = error
        with self.changed:
            for peer, channel in self.channels.items():
                farewell = channel.close()
                # The first rank speaks for all, whose own words would come too late to be passed on.
                for shard in range(len(self._ranks)) if self.gateway else [self._me.shard]:
                    self._route(
                        wire.Parcel(source=(self._me.client, shard), target=peer, content=farewell), b""
                    )
            if self.gateway:
                self.gateway.leave()
            self._flush()
        self._links.close()

    def _run(self) -> None:
        next_beat = 0.0
        while not self._stopping:
            arrivals = list(self._links.receive(next_beat - time.monotonic()))
            with self.changed:
                for arrival in arrivals:
                    self._dispatch(*arrival)
                if time.monotonic() >= next_beat:
                    next_beat = time.monotonic() + self._beat_seconds
                    self._beat()
                if self.gateway and self.gateway.stirred:
                    self.gateway.deliberate(self._links.is_up)
                    self.changed.notify_all()
                self._flush()

    def _beat(self) -> None:
        self._links.greet()
        if self.active or any(channel.busy for channel in self.channels.values()):
            self.active = False
            if self.gateway:
                self.gateway.work += 1
            else:
                self.send(self._ranks[0], wire.Working())
        for channel in self.channels.values():
            channel.tick(self.deadline, self.timeout)
        if self.gateway:
            self.gateway.beat()

    def _flush(self) -> None:
        outbox, self._outbox = self._outbox, []
        for item in outbox:
            self._links.send(*item)

    def _dispatch(self, key: str, head: bytes, body: bytes) -> None:
        try:
            message = wire.parse(head)
            if isinstance(message, wire.Parcel):
                self._check_sender(key, message)
                self._route(message, body)
            elif self.gateway and isinstance(message, wire.Working) and key in self._ranks:
                self.gateway.work += 1
            elif self.gateway and not isinstance(message, wire.Working) and key not in self._ranks:
                self.gateway.receive(key, message)
        except (ValueError, LinkError):
            if key not in self._warned:
                self._warned.add(key)
                log.warning(
                    "Refusing malformed messages from the site with key %s. Is its deca-ds the same?", key
                )

    def _check_sender(self, key: str, parcel: wire.Parcel) -> None:
        if self._roll and key not in self._ranks:
            (client, _), (target, _) = parcel.source, parcel.target
            if self._roll.keys[client : client + 1] != [key] or target != self._me.client:
                raise LinkError("a site speaks for itself, and to its neighbours, only")

    def _wrap(self, peer: Peer, content: wire.Content, body: Body) -> None:
        self._route(wire.Parcel(source=self._me, target=peer, content=content), body)

    def _route(self, parcel: wire.Parcel, body: Body) -> None:
        target = Peer(*parcel.target)
        if self._roll is None:
            return
        if target == self._me:
            if channel := self.channels.get(Peer(*parcel.source)):
                channel.handle(parcel.content, bytes(body), parcel.work)
        elif not self.gateway:
            self.send(self._ranks[0], parcel, body)
        elif target.client != self._me.client:
            self.send(
                self._roll.keys[target.client], parcel.model_copy(update={"work": self.gateway.work}), body
            )
        elif target.shard < len(self._ranks):
            self.send(self._ranks[target.shard], parcel, body)
