"""The batches of one rank, as a pure function of the seed and the step: a resumed run needs no data state."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from deca_ds.data.examples import Example, Examples

IGNORED = -100
MicroBatch = dict[str, torch.Tensor]


def collate(examples: Sequence[Example]) -> MicroBatch:
    """One flat stream with no padding: `input_ids`, unshifted `labels` and `position_ids`, each [1, T]."""
    ids = np.concatenate([example.ids for example in examples], dtype=np.int64)
    supervised = np.concatenate([example.supervised for example in examples])
    arrays = {
        "input_ids": ids,
        "labels": np.where(supervised, ids, IGNORED),
        "position_ids": np.concatenate([np.arange(len(example.ids)) for example in examples]),
    }
    return {name: torch.from_numpy(array)[None] for name, array in arrays.items()}


class Step(NamedTuple):
    #: This rank's, `accumulation` of them.
    micro_batches: list[MicroBatch]
    #: Supervised tokens over all ranks and micro-batches of the client: the denominator of its loss.
    supervised: int
    #: All tokens, over the same.
    tokens: int
    #: In a private step, the unit of each sequence of each micro-batch, and whether one may hold several units.
    units: list[list[int]] | None = None
    mixed: bool = False


class Batches:
    """Runs through a client's examples without end, in a new order at each pass.

    A step takes the next `size = batch_size * shards * accumulation` examples, so the client's batch is
    the same for any three factors with that product.
    """

    #: Whether it can be known ahead which examples a step has.
    repeatable = True

    def __init__(
        self,
        examples: Examples,
        batch_size: int,
        shard: int = 0,
        shards: int = 1,
        accumulation: int = 1,
        seed: int = 0,
    ) -> None:
        self.examples = examples
        self.size = batch_size * shards * accumulation
        self._hands = range(shard, shards * accumulation, shards)
        self._batch_size, self._seed = batch_size, seed
        self._shuffled = (-1, np.arange(0))

    def at(self, step: int) -> Step:
        """The batch of `step`, counted from 0."""
        indices, examples = self.indices(step), self.examples
        micro_batches = [
            collate([part for index in hand for part in examples.parts(index)]) for hand in self.hands(step)
        ]
        return Step(micro_batches, int(examples.targets[indices].sum()), int(examples.lengths[indices].sum()))

    def hands(self, step: int) -> list[list[int]]:
        """The examples of each of this rank's micro-batches."""
        indices = self.indices(step)
        lengths = self.examples.lengths[indices]
        # Dealt out by length, back and forth, so that no rank waits for one that drew the long examples.
        dealt = indices[np.argsort(lengths, kind="stable")].reshape(self._batch_size, -1)
        dealt[1::2] = dealt[1::2, ::-1]
        return [dealt[:, hand].tolist() for hand in self._hands]

    def indices(self, step: int) -> NDArray[np.int64]:
        """The examples of the client's whole batch."""
        passes, places = np.divmod(np.arange(step * self.size, (step + 1) * self.size), len(self.examples))
        return np.concatenate(
            [self._order(at)[places[passes == at]] for at in range(passes[0], passes[-1] + 1)]
        )

    def passes(self, steps: int) -> float:
        """How many times `steps` steps go through the examples."""
        return steps * self.size / len(self.examples)

    def _order(self, number: int) -> NDArray[np.int64]:
        if self._shuffled[0] != number:
            self._shuffled = (
                number,
                np.random.default_rng([self._seed, 3, number]).permutation(len(self.examples)),
            )
        return self._shuffled[1]
