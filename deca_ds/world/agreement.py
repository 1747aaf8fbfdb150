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


def require_same(
    world: World, what: str, facts: Mapping[str, Any], remedy: str, *, quote: bool = True, sites: bool = False
) -> None:
    """Raise on every rank of the launch, and on all `sites`, unless all hold the same `facts`."""
    holders: dict[Any, Any] = {}
    # Within a launch, the facts travel only if they differ.
    if len(set(world.gather(digest(facts)).values())) > 1:
        holders = world.gather(dict(facts))
    elif sites and world.site:
        holders = dict(enumerate(world.survey(what, dict(facts))))
    for holder, theirs in holders.items():
        if digest(theirs) != digest(reference := holders[min(holders)]):
            names = [name for name in reference | theirs if reference.get(name) != theirs.get(name)]
            shown = [
                f"{n} ({reference.get(n)} against {theirs.get(n)})" if quote else n for n in names[:SHOWN]
            ]
            more = f" and {len(names) - SHOWN} more" if len(names) > SHOWN else ""
            who = _pair(world, min(holders), holder)
            raise DisagreementError(f"{who} differ in {what}: {', '.join(shown)}{more}. {remedy}")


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
