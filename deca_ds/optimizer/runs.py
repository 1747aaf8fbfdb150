"""A rank's flat buffers, cut wherever the rates change."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from deca_ds.optimizer.planning import RATES
from deca_ds.rules.base import Rates
from deca_ds.sharding.flat_block import FlatBlock


class Runs(NamedTuple):
    groups: list[tuple[slice, Rates]]
    #: The learning rates, under keys that all ranks of all clients share, and the key of each of `groups`.
    rates: dict[Hashable, float]
    keys: list[Hashable]


def block_runs(
    flat: FlatBlock, group_of: Mapping[str, int], groups: list[dict[str, Any]], lrs: Sequence[float]
) -> Runs:
    runs = Runs([], {piece: lrs[group_of[piece.name]] for piece in flat.block.pieces}, [])
    for index, members in groupby(flat.segments, lambda segment: group_of[segment.piece.name]):
        run, rates = list(members), Rates(lrs[index], *(groups[index][key] for key in RATES[1:]))
        runs.groups.append((slice(run[0].place.start, run[-1].place.stop), rates))
        runs.keys.append(run[0].piece)
    return runs
