"""Where a rank stands in the run: the step, the active block, and that block's state."""

from collections.abc import Callable, Collection, Sequence

from torch import Tensor

from deca_ds.algorithm.blocks import Block
from deca_ds.algorithm.schedule import Position, Schedule
from deca_ds.config import DecaConfig
from deca_ds.exchange.network import Network
from deca_ds.model_status import status_of
from deca_ds.optimizer.adapting import Adapters
from deca_ds.rules import Rule
from deca_ds.sharding.base import Shards
from deca_ds.sharding.flat_block import FlatBlock
from deca_ds.sharding.state import BlockState, Buffers


class Visits:
    #: These may change until the first step, as the run's length is set or a saved state is loaded.
    config: DecaConfig
    rule: Rule
    buffers: Buffers
    schedule: Schedule
    flats: list[FlatBlock]

    def __init__(self, shards: Shards, network: Network, activate: Callable[[Collection[str]], None]) -> None:
        self.shards, self._network, self._activate = shards, network, activate
        self.steps = 0
        #: None until the visit's first gradient.
        self.state: BlockState | None = None
        self.adapters: Adapters | None = None

    def cut(self, blocks: Sequence[Block]) -> None:
        self.flats = [
            FlatBlock(block, self.shards, self._network.layouts, self._network.device) for block in blocks
        ]
        self.state = None

    @property
    def position(self) -> Position:
        return self.schedule.at(self.steps)

    def go_to(self, step: int) -> None:
        self.steps = step
        self._activate(self.flats[self.position.block].block.names)

    def open(self) -> BlockState:
        adapters = self.adapters.state if self.adapters else None
        self.state = self.state or BlockState(self.flats[self.position.block], self.buffers, adapters)
        return self.state

    def show(self, state: BlockState) -> None:
        """Write the result of a step into the model."""
        self.store(state.flat, state.master)
        if self.adapters:
            self.adapters.show()

    def close(self, state: BlockState, mean: Tensor | None, step: int) -> None:
        """End a visit. `mean` is the clients' average of `state.masters()`."""
        self.store(state.flat, state.master if mean is None else mean, step)
        if self.adapters and mean is not None:
            self.adapters.state.master.copy_(mean[state.flat.size :])
            self.adapters.show()
            self.adapters.state.gradient = mean.new_empty(0)  # a view, which would keep the whole buffer
        self.state = None

    def store(self, flat: FlatBlock, values: Tensor, final_at: int | None = None) -> None:
        """Values that no master copy backs any more are final: they are rounded without bias, keyed by step."""
        flat.store(values, None if final_at is None else f"{self.config.seed}:{final_at}")
        status_of(self.shards.model).changed(flat.block.names)
