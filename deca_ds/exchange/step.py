"""The exchanges of one inner step."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, starmap

import torch
from torch import Tensor
from torch.nn.functional import pad

from deca_ds.algorithm.schedule import Position
from deca_ds.algorithm.tiles import screen, squared_norm
from deca_ds.config import DecaConfig
from deca_ds.exchange import low_rank
from deca_ds.exchange.base import Exchange
from deca_ds.exchange.codec import CODECS, Coding
from deca_ds.exchange.masks import Garbled, Masks
from deca_ds.exchange.network import Network
from deca_ds.exchange.words import Code, FixedPoint, Parts
from deca_ds.sharding.common_ranges import CommonRange
from deca_ds.sharding.state import BlockState, Buffers, Kind
from deca_ds.transport.base import GOSSIP, SUM, TRACK, Stamp

#: Bits after the point of a tally that goes with a code's words.
_TALLY_FRACTION = 12


def coding_buffers(config: DecaConfig) -> Buffers:
    """Compression codes differences from the weights that all clients began the visit with."""
    wanted: list[tuple[str, Kind, bool]] = [
        ("start", "weights", config.compressed),
        ("residual", "fp32", config.compression != "none"),
    ]
    own = low_rank.BUFFERS if config.gradient_rank else {}
    return {**own, **{name: kind for name, kind, needed in wanted if needed}}


def gossiped(config: DecaConfig, position: Position, every: int, weights: bool) -> slice | None:
    """Which elements of each range a step gossips, if any."""
    if weights and config.stagger:
        # A pull is mixed in a step late, and that too should come before the last step.
        return slice(position.inner % every, None, every) if position.inner < position.length - 2 else None
    closes = position.last and config.closing_average
    return None if closes or (position.inner + 1) % every else slice(None)


def turn_at(position: Position, every: int) -> int:
    """Consecutive within a visit, so that a time-varying graph goes through its whole period."""
    return position.visit + position.inner // every


class StepExchange(Exchange):
    def __init__(
        self,
        network: Network,
        config: DecaConfig,
        state: BlockState,
        position: Position,
        step: int,
        unit: float | None = None,
    ) -> None:
        """With a `unit`, a sum is of its multiples."""
        self._network, self._config, self._state, self._position, self._step = (
            network,
            config,
            state,
            position,
            step,
        )
        self.clients, self.weight = network.topology.clients, network.weight
        #: Whether the step may have to wait for a neighbour, and so is worth running beside the next forward pass.
        self.waits = self.clients > 1 and not config.stagger
        self._code: Code | None = FixedPoint(state.ranges, unit) if unit else None
        if config.gradient_rank:
            self._code = low_rank.LowRank(state, config.gradient_rank, position.inner % 2, self.clients, unit)
        while state.late:
            elements, pull = state.late.pop()
            state.master[elements] += pull

    def sum(self, values: Tensor, tally: Tensor | None = None) -> None:
        if self._code or self._network.masks:
            self._integer_sum(values, values.new_empty(0) if tally is None else tally)
            return
        # A range's holders are not another's, so each has a tally. It rides with the first chunk.
        tallies = [(tally.clone(), common) for common in self._state.ranges if tally is not None]
        self._add_up([*self._parts(values), *tallies], self._state.wire_dtype)
        self._network.lapses[SUM].note(1 - screen(values))
        if tallies and tally is not None:
            tally.copy_(tallies[0][0])

    def commit(self) -> None:
        """Once the step has been taken."""
        if self._code:
            self._code.commit()

    def _integer_sum(self, values: Tensor, tally: Tensor) -> None:
        lapses, masks, wide = self._network.lapses[SUM], self._network.masks, values.float()
        try:
            if self._code:
                self._coded_sum(self._code, masks, wide, tally)
            elif masks:
                masks.sum(self._parts(wide), tally, self._step, self._add_up)
        except Garbled:
            lapses.note(wide.new_ones(()))
            raise
        lapses.note(wide.new_zeros(()))
        values.copy_(wide)

    def _coded_sum(self, code: Code, masks: Masks | None, values: Tensor, tally: Tensor) -> None:
        """Each range's tally comes after a zero, which shows that the masks have cancelled."""
        header = pad(tally * 2**_TALLY_FRACTION, (1, 0)).round().int()
        words, headers = code.encode(values), [(header.clone(), common) for common in self._state.ranges]
        parts = [*words, *headers]
        self._add_up(masks.masked(parts, self._step) if masks else parts, torch.int32)
        if masks and any(total[0] for total, _ in headers):
            raise Garbled
        code.decode(words, values)
        if headers:
            tally.copy_(headers[0][0][1:] / 2**_TALLY_FRACTION)

    def _parts(self, values: Tensor) -> Parts:
        return [(values[common.place], common) for common in self._state.ranges]

    def _add_up(self, parts: Parts, dtype: torch.dtype) -> None:
        self._network.sum(parts, self._position.block, self._step, dtype)

    def pulls(self, values: Tensor, every: int = 1) -> Iterator[tuple[slice, Tensor]]:
        state, codec, weights = self._state, CODECS[self._config.compression], values is self._state.master
        comb = gossiped(self._config, self._position, every, weights)
        if comb is None:
            return
        if not weights:
            yield from self._pulls(values, state.flat.ranges, TRACK, every, Coding(state.wire_dtype, codec))
            return
        coding = Coding(torch.float32, codec, state.lasting.get("start"), state.lasting.get("residual"))
        if self._config.stagger:
            self._stagger(comb, coding)
        else:
            yield from self._pulls(values, state.flat.ranges, GOSSIP, every, coding)

    def _pulls(
        self, values: Tensor, ranges: Sequence[CommonRange], phase: int, every: int, coding: Coding
    ) -> Iterator[tuple[slice, Tensor]]:
        network, sound, squared = self._network, values.new_ones(()), values.new_zeros(())
        stamp = Stamp(network.epoch, self._position.block, self._step, phase)
        for at, pull, finite in network.mixer.pulls(
            values, ranges, stamp, turn_at(self._position, every), coding
        ):
            sound *= finite
            if phase == GOSSIP:
                squared += squared_norm(pull)
            yield at, pull
        network.lapses[phase].note(1 - sound)
        if phase == GOSSIP:
            network.squared_pull = squared

    def _stagger(self, comb: slice, coding: Coding) -> None:
        """Copy out a comb of the weights, and gossip it while training goes on. The next step gets the pull."""
        state = self._state
        combs = [
            slice(common.place.start + comb.start, common.place.stop, comb.step)
            for common in state.flat.ranges
        ]
        places = starmap(slice, pairwise(accumulate((len(state.master[comb]) for comb in combs), initial=0)))
        ranges = [
            common._replace(place=place) for common, place in zip(state.flat.ranges, places, strict=True)
        ]

        def pack(flat: Tensor) -> Tensor:
            return torch.cat([flat[:0], *(flat[comb] for comb in combs)])

        def job() -> None:
            start, residual = (
                None if flat is None else pack(flat) for flat in (coding.start, coding.residual)
            )
            for at, pull in self._pulls(
                x, ranges, GOSSIP, comb.step, coding._replace(start=start, residual=residual)
            ):
                x[at] = pull
            for elements, common in zip(combs, ranges, strict=True):
                if coding.residual is not None and residual is not None:
                    coding.residual[elements] = residual[common.place]
                state.late.append((elements, x[common.place]))

        x = pack(state.master)
        self._network.pending = self._network.transport.background(job)
