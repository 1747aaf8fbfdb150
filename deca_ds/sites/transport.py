"""The transport between sites. Each site is a launch of its own, and a lost one does not stop the others."""

import logging
import time
from collections.abc import Callable, Container, Iterable, Mapping
from concurrent.futures import wait
from typing import Any

import torch
from torch import Tensor

from deca_ds.errors import ConfigError, DecaError, FinishedError, LinkError
from deca_ds.sites.channel import Source
from deca_ds.sites.config import KeyPair, Site, read_keys
from deca_ds.sites.gateway import Gateway, Outlook, Roll
from deca_ds.sites.link_thread import LinkThread
from deca_ds.sites.links import Links
from deca_ds.sites.pair_keys import pair_keys
from deca_ds.sites.wire import View
from deca_ds.transport import messages
from deca_ds.transport.background import Later, Worker
from deca_ds.transport.base import FETCH, Missed, Peer, Pending, Stamp, Transport
from deca_ds.transport.launched import deliver, host_buffer, to_host

log = logging.getLogger("deca_ds")

#: Seconds for which the first rank keeps the others waiting without a word.
_GLANCE = 0.5


class SiteTransport(Transport):
    """`gather` stays within the site. Unless noted, a method is collective among the site's ranks."""

    def __init__(
        self, config: Site, home: Transport, host: str, device: torch.device, timeout: float
    ) -> None:
        """`home` joins this site's ranks as its only client, and they reach the first of them at `host`."""
        self.me, self.sent_bytes, self.timeout = home.me, 0, timeout
        self.deadline, self._config = config.deadline, config
        self.ledger, self.job = config.ledger, config.job
        self._home, self._worker = home, Worker(device)
        self._thread = self._open(config, host)
        try:
            self.roll = Roll(**self._await("to come up", self._call_roll))
            self.me = Peer(self.roll.keys.index(self._first(lambda gateway: gateway.key)), home.me.shard)
        except BaseException:
            self._thread.stop()
            self._worker.close()
            raise
        self.shards = tuple(self.roll.shards)
        with self._thread.access():
            self._thread.connect(self.me, self.roll)

    def gather(self, value: Any) -> dict[Peer, Any]:
        return {self.me._replace(shard=peer.shard): item for peer, item in self._home.gather(value).items()}

    def survey(self, question: str, value: Any) -> list[Any]:
        """A site that returns finds the answers waiting, whoever is still there."""

        def collect(gateway: Gateway) -> tuple[Any, list[str]]:
            answers = gateway.answers(question)
            return list(answers.values()), [
                name for i, name in enumerate(self.roll.names) if i not in answers
            ]

        self._first(lambda gateway: gateway.answer(question, value))
        return list(self._await(f"to state {question}", collect))

    def connect(self, peers: Iterable[Peer]) -> None:
        """Links open by themselves, and again after every break."""

    def post(self, stamp: Stamp, sends: Mapping[Peer, Tensor], receives: Mapping[Peer, Tensor]) -> Pending:
        outgoing = dict(zip(sends, to_host(sends.values()), strict=True))
        incoming = {peer: host_buffer(tensor) for peer, tensor in receives.items()}
        with self._thread.access():
            self._thread.active, channels = True, self._thread.channels
            received = {
                channels[peer].receive(stamp, raw_bytes(data)): peer for peer, data in incoming.items()
            }
            sent = {channels[peer].send(stamp, raw_bytes(data)): peer for peer, data in outgoing.items()}

        def finish() -> None:
            wait([*sent, *received])
            arrived = {peer: sends[peer] for transfer, peer in sent.items() if not transfer.exception()}
            self.sent_bytes += messages.wire_bytes(arrived)
            for transfer, peer in received.items():
                if not transfer.exception():
                    deliver(incoming[peer], receives[peer])
            if errors := {
                peer: error for one, peer in (sent | received).items() if (error := one.exception())
            }:
                if stamp.phase != FETCH:
                    # Or each of the neighbour's other ranks would be waited for in turn.
                    self.abandon(stamp.epoch, {peer.client for peer in errors})
                raise Missed(errors)

        return Later(finish)

    def background(self, job: Callable[[], None]) -> Pending:
        return self._worker.submit(job)

    def close(self) -> None:
        self.leave().close()

    def leave(self) -> Transport:
        """Returns what still joins this site's own ranks."""
        self.hang_up()
        self._worker.close()
        return self._home

    def hang_up(self) -> None:
        """Leave the other sites. Not collective."""
        self._thread.stop()

    def declare(self, **changes: Any) -> None:
        """Change this site's `Vote`. Only the first rank's call counts."""
        with self._thread.access():
            if self._thread.gateway:
                self._thread.gateway.declare(**changes)

    def look(self, until: Callable[[Outlook], bool] = lambda outlook: True) -> Outlook:
        """The outlook as soon as `until` holds, or else after a moment."""

        def glance(gateway: Gateway) -> dict[str, Any]:
            self._thread.active = True
            self._thread.changed.wait_for(lambda: until(gateway.outlook()), min(_GLANCE, self.deadline / 5))
            return gateway.outlook().model_dump(mode="json")

        return Outlook(**self._first(glance))

    def abandon(self, epoch: int, clients: Container[int] | None = None) -> list[int]:
        """Fail this rank's transfers up to this epoch, and name the clients that it blames. Not collective."""
        with self._thread.access():
            for peer, channel in self._thread.channels.items():
                if clients is None or peer.client in clients:
                    channel.abandon(epoch)
            return [
                peer.client for peer, channel in self._thread.channels.items() if channel.blamed_in == epoch
            ]

    def require_keys(self) -> None:
        """Keys that only a neighbour has passed on would let that neighbour choose the masks."""
        known = {other.public_key for other in (*self._config.neighbours, *self._config.further)}
        unknown = {site for site, key in enumerate(self.roll.keys) if key not in known} - {self.me.client}
        for site, lacking in enumerate(self.survey("the keys that they lack", sorted(unknown))):
            if lacking:
                raise ConfigError(
                    f"{self.named([site])} needs every site's key to mask its gradients, and lacks that of "
                    f"{self.named(lacking)}. Make a job with `deca-ds job`, or in each site file list the sites that "
                    "are not neighbours under 'further'"
                )

    def pair_keys(self, view: View) -> dict[int, bytes]:
        """The site's own secret stays with its first rank."""
        keys = self._first(lambda _: pair_keys(self._keys, self.roll.keys, view))
        return {site: bytes.fromhex(key) for site, key in keys}

    def returning(self) -> set[int]:
        """See `Gateway`. Only the first rank knows of any. Not collective."""
        with self._thread.changed:
            return self._thread.gateway.returning() if self._thread.gateway else set()

    def presence(self) -> tuple[list[int], list[int]]:
        """See `Gateway`. For any thread of the first rank. Not collective."""
        with self._thread.changed:
            return self._thread.gateway.presence() if self._thread.gateway else ([], [])

    def require_unfinished(self) -> None:
        """For a site that waits in vain."""

        def check(_: Gateway) -> None:
            for other in self._config.neighbours if self._config.job else ():
                if self._thread.has_finished(other.public_key, self._config.job):
                    raise FinishedError(
                        f"{other.name} has finished this job. Add --resume to fetch its model"
                    )

        self._first(check)

    def note_work(self) -> None:
        """Say that this rank is getting on, though it has nothing to send."""
        self._thread.active = True

    def serve(self, source: Source) -> None:
        """Answer this rank's neighbours' fetches, from another thread."""
        with self._thread.access():
            self._thread.source = source

    def named(self, clients: Iterable[int]) -> str:
        return ", ".join(self.roll.names[client] for client in sorted(clients))

    def say(self, message: str) -> None:
        if not self.me.shard:
            log.warning(message)

    def since(self, moment: float, seconds: float) -> bool:
        """Whether so long has passed, by any rank's clock."""
        return any(self.gather(time.monotonic() - moment > seconds).values())

    def _open(self, config: Site, host: str) -> LinkThread:
        patience, links = min(config.deadline / 2, 15), None
        try:
            if self.me.shard:
                keys, inside = KeyPair.new(), None
            else:
                keys = read_keys(config)
                links = Links(
                    keys, {other.public_key: other.address for other in config.neighbours}, patience
                )
                if config.listen:
                    links.listen(config.listen)
                inside = links.listen(f"{host}:*") if self._home.shards != (1,) else None
            told: Any = [keys.public, inside]
        except DecaError as error:
            if links:
                links.close()
            told = messages.fault(error)
        ranks, addresses = map(list, zip(*self._home.gather(told).values(), strict=True))
        self._keys = keys
        if links:
            links.answer = lambda request: config.job.encode()
            for key in ranks[1:]:
                links.admit(key)
        thread = LinkThread(
            links or Links(keys, {ranks[0]: addresses[0]}, patience), ranks, config.deadline, self.timeout
        )
        if links:
            thread.gateway = Gateway(config, keys.public, len(ranks), thread.send)
        thread.start()
        return thread

    @staticmethod
    def _call_roll(gateway: Gateway) -> tuple[Any, list[str]]:
        roll = gateway.call_roll()
        return (roll.model_dump(), []) if isinstance(roll, Roll) else (None, roll)

    def _await(self, purpose: str, collect: Callable[[Gateway], tuple[Any, list[str]]]) -> Any:
        """`collect` gives a result, and the names of the sites that it still lacks."""
        began, reminder = time.monotonic(), 5

        def glance(gateway: Gateway) -> tuple[Any, list[str], float]:
            self._thread.changed.wait_for(lambda: not collect(gateway)[1], _GLANCE)
            return *collect(gateway), time.monotonic() - began

        while True:
            result, missing, waited = self._first(glance)
            if not missing:
                return result
            self.require_unfinished()
            if waited > self.timeout:
                raise LinkError(
                    f"waited {self.timeout:g} s for {', '.join(missing)} {purpose}. Check the links with "
                    "`deca-ds doctor --site FILE` at both ends, or raise the timeout. If they have finished the run, "
                    "see `deca-ds fetch --help`"
                )
            if waited > reminder and not self.me.shard:
                log.warning("Waiting for %s %s.", ", ".join(missing), purpose)
                reminder *= 4

    def _first(self, action: Callable[[Gateway], Any]) -> Any:
        """Run on the first rank, and give all ranks the JSON result or the error."""
        result = None
        if gateway := self._thread.gateway:
            try:
                with self._thread.access():
                    result = action(gateway)
            except DecaError as error:
                result = messages.fault(error)
        return next(iter(self._home.gather(result).values()))


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().view(torch.uint8).numpy().data if tensor.numel() else memoryview(bytearray())
