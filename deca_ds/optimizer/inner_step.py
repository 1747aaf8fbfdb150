"""One inner step on the active block: the update rule, and the exchanges that belong between its parts."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from deca_ds.algorithm.schedule import Position
from deca_ds.algorithm.update import Rates, adam_step, correct, paper_consensus, squared_adam_step
from deca_ds.gossip.network import Network
from deca_ds.optimizer.health import Health
from deca_ds.sharding.state import BlockState
from deca_ds.transport.background import Job


@dataclass
class InnerStep:
    state: BlockState
    #: The flat buffers, cut wherever the parameter group changes.
    runs: Sequence[tuple[slice, Rates]]
    position: Position
    step: int
    #: Undoes the loss scale, and clips.
    divisor: Tensor
    network: Network
    health: Health

    def begin(self) -> Job | None:
        """Do all that needs no neighbour. Returns the rest, which may run on another thread or stream."""
        state, due = self.state, self.network.due(self.position)
        if state.correction is not None:
            correct(state.gradient, state.correction, self.divisor / self.network.weight, self.health.skipped)
        if due.gradients:
            return lambda: self._track_and_update(gossip=due.weights)
        self._adam()
        if not due.weights:
            return None
        if self.network.config.stagger:
            exchange = self.network.stagger(state, self.position, self.step)
            return lambda: self.health.note_pull(*exchange())
        return self._gossip

    def _track_and_update(self, gossip: bool) -> None:
        self.health.note_tracking(self.network.track(self.state, self.position, self.step))
        self._adam()
        if gossip:
            self._gossip()

    def _adam(self) -> None:
        state, skip = self.state, self.health.skipped
        divisor = self.divisor if state.correction is None else None  # `correct` has applied it
        state.apply_late()
        for at, rates in self.runs:
            adam_step(*state.part(at), rates, taken=state.taken, divisor=divisor, skip=skip)
        state.taken += 1 - skip
        squares = (squared_adam_step(*state.part(at)[2:], rates, state.taken) for at, rates in self.runs)
        self.health.note_update(self.position.inner, squares)

    def _gossip(self) -> None:
        state, config = self.state, self.network.config
        pull, spoilt = self.network.gossip(state, self.position, self.step)
        self.health.note_pull(pull, spoilt)
        if config.signal != "paper":
            state.master += pull
            return
        for at, rates in self.runs:
            paper_consensus(*state.part(at), rates, taken=state.taken, betas=config.consensus_betas)
