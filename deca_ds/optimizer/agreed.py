"""The model that the clients agree on, in the middle of a run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor

from deca_ds.adapters.adapter import adapters_in
from deca_ds.adapters.factors import merge
from deca_ds.optimizer.membership import Membership
from deca_ds.optimizer.visits import Visits
from deca_ds.sharding.flat_block import FlatBlock
from deca_ds.sharding.state import BlockState


class AgreedModel:
    def __init__(self, visits: Visits, membership: Membership) -> None:
        self._visits, self._membership = visits, membership
        #: Whether the model holds it, for a moment or for good.
        self.held = False
        #: While it does for a moment: this client's own values of the blocks.
        self.set_aside: dict[FlatBlock, Tensor] = {}

    def store(self, merged: Callable[[str], None] = lambda name: None) -> None:
        """`merged` is told of each weight that has got its adapter."""
        visits = self._visits
        for index, state in self._apart().items():
            visits.store(visits.flats[index], mean := self._membership.agreed(index, state), visits.steps)
            if state and state.adapters:
                state.adapters.flat.store(mean[state.flat.size :])
        merge(visits.shards, merged)
        self.held = True

    @contextmanager
    def stored(self) -> Iterator[None]:
        if self.held:
            yield
            return
        visits, self.set_aside = self._visits, self.own_blocks(apart=True)
        try:
            self.store()
            yield
        finally:
            self.held = False
            while self.set_aside:
                visits.store(*(own := self.set_aside.popitem()))
                if visits.adapters and visits.config.closing_average:
                    visits.shards.agreed(set(own[0].block.names) - self._visited())
            if visits.state and visits.position.inner:
                visits.show(visits.state)
            for adapter in adapters_in(visits.shards.model).values():
                adapter.merged = False

    def own_blocks(self, *, apart: bool) -> dict[FlatBlock, Tensor]:
        """Of the blocks that are saved with their adapters, and of finished ones in which clients are `apart`."""
        visits = self._visits
        adapted = {name for name, adapter in adapters_in(visits.shards.model).items() if adapter.b.any()}
        finished = {index for index, state in self._apart().items() if apart and not state}
        return {
            flat: flat.load_compact("cpu")
            for index, flat in enumerate(visits.flats)
            if index in finished or adapted.intersection(flat.block.names)
        }

    def _visited(self) -> set[str]:
        position = self._visits.position
        return set(self._visits.flats[position.block].block.names if position.inner else ())

    def state_dict(self, own: Mapping[str, Tensor]) -> dict[str, Tensor]:
        result, means = dict(own), {}
        blocks = {name: index for index in self._apart() for name in self._visits.flats[index].block.names}
        for name, parameter in self._visits.shards.model.named_parameters(remove_duplicate=False):
            if name in blocks and name in result:
                means[id(parameter)] = self._membership.agreed_whole(result[name], blocks[name])
            if name in result and id(parameter) in means:
                result[name] = means[id(parameter)]
        return result

    def _apart(self) -> dict[int, BlockState | None]:
        """The blocks in which clients may differ, each with its state if it is the one being visited."""
        if self.held:
            return {}
        visits, position = self._visits, self._visits.position
        visited = range(0 if visits.config.closing_average else visits.schedule.reached(visits.steps))
        return dict.fromkeys(visited) | ({position.block: visits.state} if position.inner else {})
