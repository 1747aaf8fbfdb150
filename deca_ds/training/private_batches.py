"""A private run's batches, in place of `Batches`."""

from typing import override

import numpy as np
from numpy.typing import NDArray

from deca_ds.data.batches import Batches, Step, collate
from deca_ds.data.examples import Examples
from deca_ds.privacy.sampling import Hand
from deca_ds.privacy.terms import Terms
from deca_ds.training.engines import Engine


class PrivateBatches(Batches):
    """Each call of `at` draws anew, whatever the step. How many micro-batches there are follows from the draw."""

    repeatable = False

    def __init__(
        self, examples: Examples, units: NDArray[np.integer], terms: Terms, batch_size: int, engine: Engine
    ) -> None:
        """Collective within the client. `units` has each example's."""
        super().__init__(examples, batch_size)
        #: In the mean.
        self.size = max(1, round(terms.rate * len(examples)))
        self._world = engine.optimizer.world
        self._sampler = engine.optimizer.privacy.sampler(terms, units, examples.lengths)
        self._mixed = batch_size > 1 and engine.fast.separates_examples()
        self._own: list[Hand] = []

    @override
    def at(self, step: int) -> Step:
        examples, passes = (
            self.examples,
            self._sampler.draw(self._batch_size, self._world.shards, mixed=self._mixed),
        )
        self._own = [hands[self._world.shard] for hands in passes]
        parts = [[examples.parts(index) for index in hand.examples] for hand in self._own]
        units = [
            [unit for unit, sequences in zip(hand.units, own, strict=False) for _ in sequences]
            for hand, own in zip(self._own, parts, strict=True)
        ]
        drawn = [index for hands in passes for hand in hands if hand.units for index in hand.examples]
        micro_batches = [collate([one for sequences in own for one in sequences]) for own in parts]
        targets, tokens = (int(column[drawn].sum()) for column in (examples.targets, examples.lengths))
        return Step(micro_batches, targets, tokens, units, self._mixed)

    @override
    def hands(self, step: int) -> list[list[int]]:
        """Of the last draw."""
        return [hand.examples for hand in self._own]
