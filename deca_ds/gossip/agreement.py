"""Checks that clients start from the same settings and weights, and names what differs."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from deca_ds.errors import DisagreementError
from deca_ds.sharding.base import Shards
from deca_ds.world import World

SHOWN = 4


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def require_same(
    world: World, what: str, facts: Mapping[str, Any], remedy: str, *, quote: bool = True
) -> None:
    """Raise on every rank unless all hold the same `facts`. The facts travel only if they differ."""
    if len(set(world.gather(digest(facts)).values())) == 1:
        return
    (first, reference), *others = sorted(world.gather(dict(facts)).items())
    peer, theirs = next((peer, theirs) for peer, theirs in others if digest(theirs) != digest(reference))
    names = [name for name in reference | theirs if reference.get(name) != theirs.get(name)]
    shown = [f"{n} ({reference.get(n)} against {theirs.get(n)})" if quote else n for n in names[:SHOWN]]
    more = f" and {len(names) - SHOWN} more" if len(names) > SHOWN else ""
    who = (
        f"ranks 0 and {peer.shard} of client 0"
        if peer.client == first.client
        else f"clients 0 and {peer.client}"
    )
    raise DisagreementError(f"{who} differ in {what}: {', '.join(shown)}{more}. {remedy}")


def require_same_weights(world: World, shards: Shards) -> None:
    require_same(
        world,
        "their starting weights",
        dict(zip(shards.parameters, shards.checksums(), strict=True)),
        "Load the same model everywhere, and set one seed before creating any new layer",
        quote=False,
    )
