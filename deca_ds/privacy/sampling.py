"""Poisson sampling: at every step, each unit is taken with the same probability, by itself and in secret."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from deca_ds.privacy.randomness import Secret


class Hand(NamedTuple):
    """What one rank computes in one pass."""

    examples: list[int]
    #: The unit of each, counted from 0. Empty if the example only keeps this rank in step with the others.
    units: list[int]


class Sampler:
    """With one key, all ranks of a client draw the same."""

    def __init__(
        self, units: NDArray[np.integer], lengths: NDArray[np.integer], rate: float, key: bytes
    ) -> None:
        """Both arrays have an entry for each example."""
        self._order = np.argsort(units, kind="stable")
        self._bounds = np.append(np.unique(units[self._order], return_index=True)[1], len(units))
        self._lengths, self._rate, self._secret = lengths, rate, Secret(key)

    def draw(self, size: int, ranks: int, *, mixed: bool) -> list[list[Hand]]:
        """By pass and rank. A hand has up to `size` examples, of one unit unless `mixed`.

        A unit is never divided, so one with more examples gives `size` of them, drawn anew each time.
        """
        taken = np.flatnonzero(self._secret.uniform(len(self._bounds) - 1).numpy() < self._rate)
        units = [self._some(self._order[self._bounds[at] : self._bounds[at + 1]], size) for at in taken]
        hands: list[Hand] = []
        # Like lengths together, so that little is padded and no rank waits for another.
        for examples in sorted(units, key=lambda examples: -self._lengths[examples].sum()):
            if not (mixed and hands and len(hands[-1].examples) + len(examples) <= size):
                hands.append(Hand([], []))
            hands[-1].units.extend([len(set(hands[-1].units))] * len(examples))
            hands[-1].examples.extend(examples)
        hands += [Hand([0], [])] * (-len(hands) % ranks if hands else ranks)
        return [hands[at : at + ranks] for at in range(0, len(hands), ranks)]

    def _some(self, examples: NDArray[np.intp], most: int) -> list[int]:
        if len(examples) > most:
            examples = examples[self._secret.uniform(len(examples)).argsort()[:most].numpy()]
        return list(map(int, examples))
