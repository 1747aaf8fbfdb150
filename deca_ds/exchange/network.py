"""One rank's view of the other clients: how they shard, how much they count, and how it reaches them."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

import torch
import torch.distributed as dist
from torch import Tensor

from deca_ds.algorithm.lapses import Lapses
from deca_ds.algorithm.pieces import Piece
from deca_ds.algorithm.tiles import fingerprint
from deca_ds.algorithm.topology import Topology
from deca_ds.exchange.codec import Codec
from deca_ds.exchange.masks import Masks
from deca_ds.exchange.mixer import Mixer
from deca_ds.exchange.summing import Hop, add_up, plan_hops
from deca_ds.exchange.words import Parts
from deca_ds.sharding.base import Layout, Shards, group_beside
from deca_ds.sharding.common_ranges import CommonRange, arrange
from deca_ds.transport.base import GOSSIP, SUM, TRACK, Pending, Stamp
from deca_ds.world import World

#: Numbers in the comparison of a range's weights: the bytes of a fingerprint, and their squares.
COMPARED = 16


class Network:
    def __init__(
        self,
        world: World,
        topology: Topology,
        shards: Shards,
        trained: Iterable[str],
        share: float,
        device: torch.device,
    ) -> None:
        """Collective. `topology` is of all clients, and `device` holds the block's state."""
        self._world, self._shards, self.device = world, shards, device
        self.transport = world.transport
        told = world.survey("their sharding", [shards.layout, share])
        self.layouts = [Layout(*layout) for layout, _ in told]
        #: How much each client counts, and whether that scales its gradient or else damps its gossip.
        self.shares, self._scaled = [share for _, share in told], False
        self.regroup(0, topology)
        pieces = [Piece(name, shards.shapes[name]) for name in trained]
        self.mixer.connect(arrange(pieces, self.layouts, shards.layout, shards.rank)[1])
        threaded = world.clients > 1 and world.shards > 1 and not self.transport.ordered
        self._beside = group_beside(dist.group.WORLD) if threaded else None
        #: Between sites, those of the current members.
        self.masks: Masks | None = None
        #: An exchange whose result is not needed before the next step.
        self.pending: Pending | None = None
        #: Of this rank's part of the last gossip of weights.
        self.squared_pull = torch.zeros((), device=device)
        remedy = "has been sent values that are not finite in {} exchanges running; see its neighbours' logs"
        self.lapses = {
            phase: Lapses(f"exchanges in which {what}", remedy, device)
            for phase, what in (
                (GOSSIP, "a neighbour's message"),
                (TRACK, "a neighbour's gradient"),
                (SUM, "some of the sum was garbled or"),
            )
        }

    def regroup(self, epoch: int, topology: Topology) -> None:
        """Go on among the clients of `topology`."""
        self.epoch, self.topology = epoch, topology
        #: Of the last two kinds of sum.
        self._hops: deque[tuple[object, list[Hop]]] = deque(maxlen=2)
        self.mixer = Mixer(self.transport, topology, self.layouts, self.shares, self._scaled)

    def weigh(self, shares: list[float], scaled: bool) -> None:
        self.shares, self._scaled = shares, scaled
        self.regroup(self.epoch, self.topology)

    @property
    def weight(self) -> float:
        return self.shares[self._world.client] / fmean(
            self.shares[member] for member in self.topology.members
        )

    def settle(self) -> None:
        pending, self.pending = self.pending, None
        if pending:
            pending.wait()

    def total(self, values: Tensor) -> Tensor:
        """The sum over this client's own ranks, from within a job that runs beside their collectives."""
        if self._beside is None:
            return self._shards.total(values)
        summed = values.to("cpu", copy=True)
        dist.all_reduce(summed, group=self._beside)
        return summed.to(values.device)

    def sum(self, parts: Parts, block: int, step: int, dtype: torch.dtype) -> None:
        """In place. Each tensor goes to the ranks that hold its range."""
        sizes = [(len(values), common) for values, common in parts]
        hops = next((hops for known, hops in self._hops if known == sizes), None)
        if hops is None:
            hops = hops_of(self.topology, self.layouts, self._world.client, sizes, self.transport.ordered)
            self._hops.append((sizes, hops))
        add_up(
            self.transport, hops, [values for values, _ in parts], Stamp(self.epoch, block, step, SUM), dtype
        )

    def pooled(self, values: Tensor, block: int, step: int) -> Tensor:
        """The sum of a few numbers over all ranks of all clients, outside a step."""
        values, first = self._shards.total(values.to(self.device, copy=True)), self._world.shard == 0
        if first:
            whole = CommonRange(dict.fromkeys(self.layouts, 0), slice(0, len(values)))
            self.sum([(values, whole)], block, step, values.dtype)
        return self._shards.total(values if first else torch.zeros_like(values))

    def differing(
        self, values: Tensor, ranges: Sequence[CommonRange], block: int, step: int
    ) -> Iterator[CommonRange]:
        """The ranges in which not all clients hold the same bits."""
        digits = [fingerprint(values[common.place])[None].view(torch.uint8).long() for common in ranges]
        parts = [(torch.cat([own, own.square()]), common) for own, common in zip(digits, ranges, strict=True)]
        self.sum(parts, block, step, torch.int64)
        for total, common in parts:
            sums, squares = total.chunk(2)
            if not sums.square().equal(self.topology.clients * squares):  # their variance is not zero
                yield common

    def average(
        self,
        values: Tensor,
        ranges: Sequence[CommonRange],
        block: int,
        step: int,
        coding: tuple[Codec, Tensor] | None = None,
    ) -> Tensor:
        """In place."""
        self.mixer.average(values, ranges, Stamp(self.epoch, block, step, 0), coding)
        return values


def hops_of(
    topology: Topology,
    layouts: Sequence[Layout],
    client: int,
    parts: Iterable[tuple[int, CommonRange]],
    nccl: bool = False,
) -> list[Hop]:
    """Of a sum of parts of these sizes."""
    neighbours = topology.neighbours(client)
    return plan_hops(
        topology,
        client,
        [(size, {j: common.holders[layouts[j]] for j in neighbours}) for size, common in parts],
        nccl,
    )
