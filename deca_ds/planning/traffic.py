"""The bytes that clients send each other in a run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from deca_ds.adapters.factors import Sizes, factor_block
from deca_ds.algorithm.blocks import Block
from deca_ds.algorithm.pieces import Piece
from deca_ds.algorithm.schedule import Position, Schedule
from deca_ds.algorithm.topology import Topology
from deca_ds.config import Compression
from deca_ds.exchange.codec import CODECS
from deca_ds.exchange.low_rank import items_of, word_count
from deca_ds.exchange.masks import HEADER
from deca_ds.exchange.mixer import chunk_size
from deca_ds.exchange.network import COMPARED, hops_of
from deca_ds.exchange.step import gossiped, turn_at
from deca_ds.exchange.summing import length
from deca_ds.optimizer.elastic import is_masked
from deca_ds.optimizer.lockstep import tally_size
from deca_ds.rules import Rule
from deca_ds.sharding.base import Layout
from deca_ds.sharding.common_ranges import CommonRange, Segment, arrange
from deca_ds.transport.messages import HEADER_BYTES


@dataclass(frozen=True)
class Traffic:
    """Over the whole run."""

    kinds: dict[str, int]
    by_client: list[int]

    @property
    def busiest_client(self) -> int:
        return max(self.by_client)

    @property
    def total(self) -> int:
        return sum(self.kinds.values())


def payload(count: int, compression: Compression, itemsize: int = 4) -> int:
    codec = CODECS[compression]
    return codec.message_size(count) if codec else itemsize * count


def has_header(rule: Rule, topology: Topology, sites: bool) -> bool:
    """Whether masks need a small sum first, for want of a scale that all know."""
    coded = rule.config.gradient_rank or rule.config.private
    return is_masked(rule, topology.clients) and sites and not coded


def count_traffic(
    rule: Rule,
    blocks: Sequence[Block],
    schedule: Schedule,
    topology: Topology,
    layouts: Sequence[Layout],
    itemsize: int,
    adapted: Sizes,
    evaluations: int = 0,
    sites: bool = False,
    nccl: bool = False,
) -> Traffic:
    """`itemsize` is that of the weights, and so of the gradients that are sent. `evaluations` are of held-out rows."""
    config, clients, chunk, steps = (
        rule.config,
        range(topology.clients),
        chunk_size(topology, nccl),
        schedule.total_steps or 0,
    )
    # Without their names, the blocks of like layers are the same, and are worked out once.
    shapes = [tuple(piece._replace(name="") for piece in block.pieces) for block in blocks]

    factors = factor_block(adapted, config.rank).pieces if adapted else ()

    @cache
    def arranged(shape: tuple[Piece, ...], layout: Layout) -> list[tuple[list[Segment], list[CommonRange]]]:
        return [arrange(shape, layouts, layout, rank) for rank in range(layout.ranks)]

    @cache
    def once(
        shape: tuple[Piece, ...], compression: Compression, comb: slice = slice(None), size: int = 4
    ) -> int:
        """These elements of each common range, from one client to another."""
        held = (common.place for _, ranges in arranged(shape, layouts[0]) for common in ranges)
        counts = (divmod(len(range(place.stop - place.start)[comb]), chunk) for place in held)
        return sum(
            whole * _message(chunk, compression, size) + _message(rest, compression, size)
            for whole, rest in counts
        )

    @cache
    def summed(shape: tuple[Piece, ...], side: int | None) -> np.ndarray:
        """By client, for a sum of gradients with its tally at an even or odd step, or else a comparison of weights."""
        sent, rank = np.zeros(topology.clients, object), config.gradient_rank
        tally = tally_size(len(shape) + 2 * len(adapted)) + sites  # who add a wish for a new view

        def count(segments: list[Segment], common: CommonRange) -> int:
            if not rank:
                return common.place.stop - common.place.start
            items = items_of(segments, common, rank)
            return sum(word_count(item, rank, side or 0, topology.clients, config.private) for item in items)

        for client in clients:
            for parts_of_rank in zip(
                *(arranged(part, layouts[client]) for part in (shape, factors)), strict=True
            ):
                values = [
                    (count(segments, common), common)
                    for segments, ranges in parts_of_rank
                    for common in ranges
                ]
                held = [common for _, common in values]
                if side is None:
                    sums = [([(COMPARED, common) for common in held], 8)]
                elif has_header(rule, topology, sites):
                    sums = [([(HEADER + tally, common) for common in held], 8), (values, 4)]
                elif rank or config.private:
                    sums = [(values + [(1 + tally, common) for common in held], 4)]
                else:
                    sums = [(values + [(tally, common) for common in held], itemsize)]
                for parts, size in sums:
                    hops = hops_of(topology, layouts, client, parts, nccl)
                    counts = (length(chunks) for hop in hops for chunks in hop.sends.values())
                    sent[client] += sum(_message(count, "none", size) for count in counts)
        return sent

    by_turn: Counter[int] = Counter()
    sums, averaged = np.zeros(topology.clients, object), 0
    for (first, taken), repeats in _visits(schedule, steps, topology.period).items():
        shape = shapes[first.block]
        for every, weights in ((rule.weights_every, True), (rule.others_every, False)):
            for position in (first._replace(inner=inner) for inner in range(taken if every else 0)):
                if comb := gossiped(config, position, every, weights):
                    sent = once(shape, config.compression, comb, 4 if weights else itemsize)
                    by_turn[turn_at(position, every) % topology.period] += repeats * sent
        # A visit that the end of the run cuts short is closed all the same.
        if rule.lockstep:
            sums += repeats * (
                (taken + 1) // 2 * summed(shape, 0) + taken // 2 * summed(shape, 1) + summed(shape, None)
            )
        elif config.closing_average:
            averaged += repeats * once(shape, config.closing_compression)
    if not config.closing_average:
        averaged = sum(once(shape, "none") for shape in shapes[: schedule.reached(steps)])

    loss_and_tokens = [(2, CommonRange(dict.fromkeys(layouts, 0), slice(0, 2)))]
    for client in clients:
        messages = sum(len(hop.sends) for hop in hops_of(topology, layouts, client, loss_and_tokens))
        sums[client] += evaluations * messages * _message(2, "none", 8)

    gossip = [sum(sent * len(topology.targets(c, turn)) for turn, sent in by_turn.items()) for c in clients]
    # An average crosses each edge of the spanning tree once in each direction.
    averages = [averaged * (len(topology.children(c)) + (topology.parent(c) is not None)) for c in clients]
    kinds = {"sums": list(sums), "gossip": gossip, "averages": averages}
    return Traffic(
        {kind: sum(sent) for kind, sent in kinds.items()}, list(map(sum, zip(*kinds.values(), strict=True)))
    )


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
