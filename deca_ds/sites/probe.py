"""Tries a site's links without training. A neighbour answers while it trains or runs this check itself."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

from deca_ds.errors import ConfigError
from deca_ds.sites.channel import FRAGMENT, WINDOW
from deca_ds.sites.config import Neighbour, Site, read_keys
from deca_ds.sites.links import FINISHED, Links

_PATIENCE = 5.0
_SECONDS_TIMED = 2.0


class Speed(NamedTuple):
    round_trip: float
    bytes_per_second: float


def examine_links(
    config: Site, wait: float, speeds: list[Speed] | None = None
) -> Iterator[tuple[str, str, str]]:
    """The state, subject and text of a line for each neighbour. Adds to `speeds` what it has measured."""
    addresses = {neighbour.public_key: neighbour.address for neighbour in config.neighbours}
    with closing(Links(read_keys(config), addresses, _PATIENCE, visiting=True)) as links:
        links.answer = lambda request: config.job.encode()
        try:
            if config.listen:
                links.listen(config.listen)
        except ConfigError as error:
            yield "note", "port", f"{error}. If this site is training, only its own dialling is checked"
        until = time.monotonic() + wait
        for index, neighbour in enumerate(config.neighbours, 1):
            serve = partial(_serve, links, later=list(addresses)[index:])
            yield _examine(links, serve, neighbour, until, config.job, [] if speeds is None else speeds)
        # Stay for neighbours that are measuring in turn.
        _serve(links, lambda: time.monotonic() - links.probed_at > 1, until + len(addresses) * _PATIENCE)


def _examine(
    links: Links,
    serve: Callable[..., bool],
    neighbour: Neighbour,
    until: float,
    job: str,
    speeds: list[Speed],
) -> tuple[str, str, str]:
    key = neighbour.public_key
    echoes: list[bytes] = []

    def answered(count: int) -> bool:
        echoes.extend(links.echoes(key))
        return len(echoes) >= count

    while not echoes:
        links.probe(key, b"")
        if not serve(partial(answered, 1), time.monotonic() + 0.5) and time.monotonic() > until:
            where = f"at {neighbour.address}" if neighbour.address else "dialling in"
            return "PROBLEM", neighbour.name, (
                f"no answer {where}. It must be running, and list this site's key {links.keys.public}; "
                "check its key here, and the firewalls"
            )  # fmt: skip
    if job and echoes[0].removeprefix(FINISHED) != job.encode():
        return (
            "PROBLEM",
            neighbour.name,
            "it has another job, or none; compare what `deca-ds job check` prints",
        )
    serve(lambda: not answered(0), time.monotonic() + 0.5)  # for the answers to earlier probes
    first, began = len(echoes), time.monotonic()
    links.probe(key, b"")
    serve(partial(answered, first + 1), began + _PATIENCE)
    round_trip, first, began, sent = time.monotonic() - began, first + 1, time.monotonic(), 0
    while time.monotonic() - began < _SECONDS_TIMED:
        links.probe(key, bytes(FRAGMENT))
        sent += 1
        serve(partial(answered, first + sent - WINDOW + 1), began + _SECONDS_TIMED)
    rate = max(1, len(echoes) - first) * FRAGMENT / (time.monotonic() - began)
    speeds.append(Speed(round_trip, rate))
    return (
        "ok",
        neighbour.name,
        f"round trip {1000 * round_trip:.0f} ms, {rate * 8e-6:,.0f} Mbit/s towards it",
    )


def _serve(links: Links, done: Callable[[], bool], until: float, later: Sequence[str] = ()) -> bool:
    """Neighbours that are to be measured `later` hear that they should stay."""
    while not done() and time.monotonic() < until:
        links.greet()
        if time.monotonic() - links.reminded_at > 0.25:
            links.reminded_at = time.monotonic()
            for key in later:
                links.probe(key, b"")
        list(links.receive(min(0.1, until - time.monotonic())))
    return done()
