"""One rank's view of the other clients: how they shard, how much they count, and what it sends them."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate, pairwise, starmap
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from deca_ds.algorithm.pieces import Piece
from deca_ds.algorithm.schedule import Position
from deca_ds.algorithm.topology import among, build_topology
from deca_ds.config import DecaConfig, OwnGraph
from deca_ds.gossip.codec import CODECS
from deca_ds.gossip.mixer import Mixer
from deca_ds.sharding.base import Layout, Shards
from deca_ds.sharding.common_ranges import CommonRange, arrange
from deca_ds.sharding.state import BlockState
from deca_ds.transport.base import Stamp
from deca_ds.world import World


class Pull(NamedTuple):
    values: Tensor
    #: 1 if a message that was not finite has been left out of them.
    spoilt: Tensor


class Due(NamedTuple):
    """What a step exchanges with the neighbours."""

    gradients: bool
    weights: bool


def due_at(position: Position, config: DecaConfig, clients: int) -> Due:
    """Nothing before a closing average, which would give much the same result without it."""
    if config.stagger:
        return Due(False, clients > 1 and position.inner < position.length - 2)
    if (position.last and config.closing_average) or (clients == 1 and config.signal != "paper"):
        return Due(False, False)
    count = position.inner + 1
    return Due(
        config.tracks(clients) and count % config.gossip_every == 0, count % weights_every(config) == 0
    )


def weights_every(config: DecaConfig) -> int:
    """Tracking keeps clients so close that, with a closing average, every second step is enough."""
    return max(config.gossip_every, 2 if config.signal == "tracking" and config.closing_average else 1)


def turn_at(position: Position, every: int) -> int:
    """Consecutive within a visit, so that a time-varying graph goes through its whole period."""
    return position.visit + position.inner // every


class Network:
    def __init__(
        self, world: World, config: DecaConfig, shards: Shards, shapes: Mapping[str, tuple[int, ...]]
    ) -> None:
        self.config = config
        graph = OwnGraph(edges=world.site.roll.edges) if world.site else config.topology
        #: Of all clients, lost ones too.
        self.topology = build_topology(graph, world.clients, config.seed)
        told = world.survey("their sharding", [shards.layout, config.client_weight])
        self.layouts, self.shares = [Layout(*layout) for layout, _ in told], [share for _, share in told]
        scaled = config.mixes_every_gradient
        #: The factor on this client's gradient.
        self.weight = config.client_weight / fmean(self.shares) if scaled else 1.0
        self._mixer_on = partial(
            Mixer, world.transport, layouts=self.layouts, shares=self.shares, even_gossip=scaled
        )
        self._epoch, self._mixer = 0, self._mixer_on(self.topology)
        pieces = [Piece(name, shape) for name, shape in shapes.items()]
        self._mixer.connect(arrange(pieces, self.layouts, shards.layout, shards.rank)[1])

    def regroup(self, epoch: int, members: list[int], edges: list[tuple[int, int]]) -> None:
        self._epoch, self._mixer = epoch, self._mixer_on(among(members, edges))

    def due(self, position: Position) -> Due:
        return due_at(position, self.config, self._mixer.topology.clients)

    def track(self, state: BlockState, position: Position, step: int) -> Tensor:
        """Draw the corrected gradient towards the neighbours'. Returns 1 if a message was not finite."""
        assert state.correction is not None
        stamp, turn = Stamp(self._epoch, position.block, step, 0), turn_at(position, self.config.gossip_every)
        codec = CODECS[self.config.compression]
        return self._mixer.track(state.gradient, state.correction, state.flat.ranges, stamp, turn, codec)

    def gossip(self, state: BlockState, position: Position, step: int) -> Pull:
        """The pull of the neighbours on the master weights, in the state's scratch buffer."""
        spoilt = self._exchange(
            state.master, state.gradient, state.flat.ranges, state.start, state.residual, position, step
        )
        return Pull(state.gradient, spoilt)

    def stagger(self, state: BlockState, position: Position, step: int) -> Callable[[], Pull]:
        """Copy out this step's share of the elements. The job returned gossips it while training goes on,
        and leaves the pull in `state.late`."""
        every = self.config.gossip_every
        combs = [
            slice(common.place.start + position.inner % every, common.place.stop, every)
            for common in state.flat.ranges
        ]
        sizes = [len(state.master[comb]) for comb in combs]
        places = starmap(slice, pairwise(accumulate(sizes, initial=0)))
        ranges = [
            CommonRange(common.holders, place)
            for common, place in zip(state.flat.ranges, places, strict=True)
        ]

        def pack(flat: Tensor) -> Tensor:
            return torch.cat([flat[:0], *(flat[comb] for comb in combs)])

        x = pack(state.master)
        pull = torch.empty_like(x)

        def job() -> Pull:
            start, residual = (None if flat is None else pack(flat) for flat in (state.start, state.residual))
            spoilt = self._exchange(x, pull, ranges, start, residual, position, step)
            for comb, common in zip(combs, ranges, strict=True):
                if state.residual is not None and residual is not None:
                    state.residual[comb] = residual[common.place]
                state.late.append((comb, pull[common.place]))
            return Pull(pull, spoilt)

        return job

    def _exchange(
        self,
        x: Tensor,
        pull: Tensor,
        ranges: list[CommonRange],
        start: Tensor | None,
        residual: Tensor | None,
        position: Position,
        step: int,
    ) -> Tensor:
        coding = None
        if codec := CODECS[self.config.compression]:
            assert start is not None and residual is not None
            coding = codec, start, residual
        stamp = Stamp(self._epoch, position.block, step, 0)
        return self._mixer.gossip(
            x, pull, ranges, stamp, turn_at(position, weights_every(self.config)), coding
        )

    def average(
        self, values: Tensor, ranges: list[CommonRange], block: int, step: int, start: Tensor | None = None
    ) -> Tensor:
        """In place. Given the block's common `start`, messages may be coded against it."""
        codec = CODECS[self.config.closing_compression]
        coding = (codec, start) if codec and start is not None else None
        self._mixer.average(values, ranges, Stamp(self._epoch, block, step, 0), coding)
        return values

    def average_among_first_ranks(self, values: Tensor, block: int, step: int) -> Tensor:
        common = CommonRange(dict.fromkeys(self.layouts, 0), slice(0, len(values)))
        return self.average(values, [common], block, step)
