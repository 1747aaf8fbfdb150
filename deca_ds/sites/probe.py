"""Tries a site's links without training. A neighbour answers while it trains or runs this check itself."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

from deca_ds.errors import ConfigError
from deca_ds.sites.channel import FRAGMENT, WINDOW
from deca_ds.sites.config import Neighbour, SiteConfig, read_keys
from deca_ds.sites.links import Links

_PATIENCE = 5.0
_SECONDS_TIMED = 2.0


def examine_links(config: SiteConfig, wait: float) -> Iterator[tuple[str, str, str]]:
    """The state, subject and text of a line for each neighbour."""
    addresses = {neighbour.public_key: neighbour.address for neighbour in config.neighbours}
    with closing(Links(read_keys(config), addresses, _PATIENCE, visiting=True)) as links:
        try:
            if config.listen:
                links.listen(config.listen)
        except ConfigError as error:
            yield "note", "port", f"{error}. If this site is training, only its own dialling is checked"
        until = time.monotonic() + wait
        for neighbour in config.neighbours:
            yield _examine(links, neighbour, until)
        # Stay for neighbours that are measuring in turn.
        _serve(links, lambda: time.monotonic() - links.probed_at > 1, until + len(addresses) * _PATIENCE)


def _examine(links: Links, neighbour: Neighbour, until: float) -> tuple[str, str, str]:
    key = neighbour.public_key

    def answered(count: int) -> bool:
        return links.echoes(key) >= count

    while not links.echoes(key):
        links.probe(key, b"")
        if not _serve(links, partial(answered, 1), time.monotonic() + 0.5) and time.monotonic() > until:
            where = f"at {neighbour.address}" if neighbour.address else "dialling in"
            return "PROBLEM", neighbour.name, (
                f"no answer {where}. It must be running, and list this site's key {links.keys.public}; "
                "check its key here, and the firewalls"
            )  # fmt: skip
    _serve(links, lambda: False, time.monotonic() + 0.5)  # for the answers to earlier probes
    first, began = links.echoes(key), time.monotonic()
    links.probe(key, b"")
    _serve(links, partial(answered, first + 1), began + _PATIENCE)
    round_trip, first, began, sent = time.monotonic() - began, first + 1, time.monotonic(), 0
    while time.monotonic() - began < _SECONDS_TIMED:
        links.probe(key, bytes(FRAGMENT))
        sent += 1
        _serve(links, partial(answered, first + sent - WINDOW + 1), began + _SECONDS_TIMED)
    rate = (links.echoes(key) - first) * FRAGMENT * 8e-6 / (time.monotonic() - began)
    return "ok", neighbour.name, f"round trip {1000 * round_trip:.0f} ms, {rate:,.0f} Mbit/s towards it"


def _serve(links: Links, done: Callable[[], bool], until: float) -> bool:
    while not done() and time.monotonic() < until:
        links.greet()
        list(links.receive(min(0.1, until - time.monotonic())))
    return done()
