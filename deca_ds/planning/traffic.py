"""The bytes that clients send each other in a run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from deca_ds.algorithm.blocks import Block
from deca_ds.algorithm.pieces import Piece
from deca_ds.algorithm.schedule import Position, Schedule
from deca_ds.algorithm.topology import Topology
from deca_ds.config import Compression, DecaConfig
from deca_ds.gossip.codec import CODECS
from deca_ds.gossip.mixer import chunk_size
from deca_ds.gossip.network import due_at, turn_at, weights_every
from deca_ds.sharding.base import Layout
from deca_ds.sharding.common_ranges import arrange
from deca_ds.transport.messages import HEADER_BYTES


@dataclass(frozen=True)
class Traffic:
    """Over the whole run."""

    gossip: int
    averages: int
    busiest_client: int

    @property
    def total(self) -> int:
        return self.gossip + self.averages


def payload(count: int, compression: Compression, itemsize: int = 4) -> int:
    codec = CODECS[compression]
    return codec.message_size(count) if codec else itemsize * count


def count_traffic(
    config: DecaConfig,
    blocks: Sequence[Block],
    schedule: Schedule,
    topology: Topology,
    layouts: Sequence[Layout],
    itemsize: int,
) -> Traffic:
    """`itemsize` is that of the weights, and so of the gradients that are sent."""
    clients, chunk, steps = range(topology.clients), chunk_size(topology), schedule.total_steps or 0

    # Without their names, the blocks of like layers are the same, and are arranged once.
    ranges = [
        _ranges(tuple(piece._replace(name="") for piece in b.pieces), frozenset(layouts)) for b in blocks
    ]
    stride = config.gossip_every if config.stagger else 1

    def once(block: int, compression: Compression, first: int = 0, stride: int = 1, size: int = 4) -> int:
        """Elements `first::stride` of each common range of the block, from one client to another."""
        counts = (divmod(len(range(first, common, stride)), chunk) for common in ranges[block])
        return sum(
            whole * _message(chunk, compression, size) + _message(rest, compression, size)
            for whole, rest in counts
        )

    by_turn: Counter[int] = Counter()
    averaged = 0
    for (first, taken), repeats in _visits(schedule, steps, topology.period).items():
        for position in (first._replace(inner=inner) for inner in range(taken)):
            due = due_at(position, config, topology.clients)
            if due.gradients:
                turn = turn_at(position, config.gossip_every) % topology.period
                by_turn[turn] += repeats * once(first.block, config.compression, size=itemsize)
            if due.weights:
                turn = turn_at(position, weights_every(config)) % topology.period
                by_turn[turn] += repeats * once(
                    first.block, config.compression, position.inner % stride, stride
                )
        # A visit that the end of the run cuts short is averaged all the same.
        averaged += repeats * once(first.block, config.closing_compression) * config.closing_average
    if not config.closing_average:
        averaged = sum(once(block, "none") for block in range(schedule.reached(steps)))

    gossip = np.array(
        [sum(sent * len(topology.targets(c, turn)) for turn, sent in by_turn.items()) for c in clients],
        object,
    )
    # An average crosses each edge of the spanning tree once in each direction.
    averages = np.array(
        [averaged * (len(topology.children(c)) + (topology.parent(c) is not None)) for c in clients], object
    )
    return Traffic(gossip.sum(), averages.sum(), max(gossip + averages))


def _message(count: int, compression: Compression, itemsize: int) -> int:
    return HEADER_BYTES + payload(count, compression, itemsize) if count else 0


def _visits(schedule: Schedule, steps: int, period: int) -> Counter[tuple[Position, int]]:
    """How often each kind of visit occurs: its first position within the graph's period, and its steps."""
    visits: Counter[tuple[Position, int]] = Counter()
    step = 0
    while step < steps:
        first = schedule.at(step)
        visits[first._replace(visit=first.visit % period, round=0), min(first.length, steps - step)] += 1
        step += first.length
    return visits


@cache
def _ranges(pieces: tuple[Piece, ...], layouts: frozenset[Layout]) -> list[int]:
    """Their sizes. Every client's ranks hold the same ranges between them, so the fewest ranks are asked."""
    layout = min(layouts, key=lambda layout: layout.ranks)
    ranges = (common for rank in range(layout.ranks) for common in arrange(pieces, layouts, layout, rank)[1])
    return [common.place.stop - common.place.start for common in ranges]
