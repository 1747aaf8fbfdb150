"""The model that the clients agree on, in the middle of a run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor

from deca_ds.optimizer.membership import Membership
from deca_ds.optimizer.visits import Visits
from deca_ds.sharding.flat_block import FlatBlock
from deca_ds.sharding.state import BlockState


class AgreedModel:
    def __init__(self, visits: Visits, membership: Membership) -> None:
        self._visits, self._membership = visits, membership
        #: Whether the model holds it, for a moment or for good.
        self.held = False
        #: While it does for a moment: this client's own values of finished blocks.
        self.set_aside: dict[FlatBlock, Tensor] = {}

    def store(self) -> None:
        visits = self._visits
        for index, state in self._apart().items():
            visits.store(visits.flats[index], self._membership.agreed(index, state), visits.steps)
        self.held = True

    @contextmanager
    def stored(self) -> Iterator[None]:
        apart, nested, flats = self._apart(), self.held, self._visits.flats
        self.set_aside |= self.own_blocks()
        try:
            self.store()
            yield
        finally:
            self.held = nested
            for index, state in apart.items():
                self._visits.store(flats[index], state.master if state else self.set_aside.pop(flats[index]))

    def own_blocks(self) -> dict[FlatBlock, Tensor]:
        finished = (self._visits.flats[index] for index, state in self._apart().items() if not state)
        return {flat: flat.load_compact("cpu") for flat in finished}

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
