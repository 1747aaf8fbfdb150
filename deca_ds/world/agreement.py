"""Checks that clients start from the same settings and weights, and names what differs."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from deca_ds.errors import DisagreementError
from deca_ds.world import World

SHOWN = 4


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def differences(
    first: Mapping[str, Any], second: Mapping[str, Any], *, quote: bool = True, common: bool = False
) -> str | None:
    """With `common`, what only one of them states does not count."""
    names = [name for name in {**first, **second} if not common or (name in first and name in second)]
    names = [name for name in names if digest(first.get(name)) != digest(second.get(name))]
    shown = [
        f"{n} ({_shown(first.get(n))} against {_shown(second.get(n))})" if quote else n for n in names[:SHOWN]
    ]
    return ", ".join(shown) + f" and {len(names) - SHOWN} more" * (len(names) > SHOWN) or None


def require_same(
    world: World, what: str, facts: Mapping[str, Any], remedy: str, *, sites: bool = False, **how: bool
) -> None:
    """Raise on every rank of the launch, and on all `sites`, unless all hold the same `facts`."""
    holders: dict[Any, Any] = {}
    # Within a launch, the facts travel only if they differ.
    if len(set(world.gather(digest(facts)).values())) > 1:
        holders = world.gather(dict(facts))
    elif sites and world.site:
        holders = dict(enumerate(world.survey(what, dict(facts))))
    for holder, theirs in holders.items():
        if found := differences(holders[min(holders)], theirs, **how):
            raise DisagreementError(
                f"{_pair(world, min(holders), holder)} differ in {what}: {found}. {remedy}"
            )


def require_same_weights(world: World, checksums: Mapping[str, int], *, sites: bool = False) -> None:
    remedy = "Load the same model everywhere, and set one seed before creating any new layer"
    require_same(world, "their starting weights", checksums, remedy, quote=False, sites=sites)


def require_same_program(world: World, program: str) -> None:
    """`deca-ds train` asks the other sites about their data, which a script would never answer."""
    if world.site:
        remedy = "Either all sites run `deca-ds train`, or all run scripts of their own"
        require_same(world, "what they run", {"program": program}, remedy, sites=True)


def _pair(world: World, first: Any, second: Any) -> str:
    """Two ranks, or two sites by their numbers."""
    if world.site and isinstance(first, int):
        return f"sites {world.site.named([first])} and {world.site.named([second])}"
    if first.client == second.client:
        return f"ranks 0 and {second.shard} of client {first.client}"
    return f"clients 0 and {second.client}"


def _shown(value: Any) -> str:
    """It may be another party's text, and must not act on the terminal."""
    text = str(value)[:300]
    return text if text.isprintable() else repr(text)
