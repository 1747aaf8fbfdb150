"""Reads a padded or flat batch as a list of examples, on the host."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from deca_ds.errors import DataError

IGNORED = -100
Indices = NDArray[np.int64]


class Example(NamedTuple):
    #: One (token id, position) pair in each row.
    tokens: Indices
    #: What each token must predict, or `IGNORED`.
    targets: Indices

    def trimmed(self) -> "Example":
        """Without the tokens after the last prediction, on which no loss depends."""
        stop = int(np.flatnonzero(self.targets != IGNORED).max(initial=-1)) + 1
        return Example(self.tokens[:stop], self.targets[:stop])


#: Stands in where a rank has nothing to compute but must call the modules that its peers call.
FILLER = Example(np.zeros((1, 2), np.int64), np.zeros(1, np.int64))


class Batch:
    """An example ends with its row, or where the positions stop counting up by one."""

    def __init__(
        self, input_ids: Tensor, labels: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None
    ) -> None:
        ids, self.labels = _host(input_ids), _host(labels)
        self.real = np.ones(ids.shape, bool) if attention_mask is None else _host(attention_mask) != 0
        counted = np.arange(ids.shape[1]) if position_ids is None else _host(position_ids)
        if not ids.shape == self.labels.shape == self.real.shape or counted.shape[-1] != ids.shape[1]:
            raise DataError(
                f"input_ids have shape {ids.shape}; labels, attention_mask and position_ids must match it"
            )
        positions = np.broadcast_to(counted, ids.shape)
        follows = np.zeros(ids.shape, bool)
        follows[:, 1:] = self.real[:, :-1] & (np.diff(positions) == 1)
        first = self.real & ~follows
        targets = np.full_like(self.labels, IGNORED)
        targets[:, :-1] = self.labels[:, 1:]
        holes = (np.diff(self.real.astype(np.int8), prepend=0) == 1).sum(1) > 1
        #: False if the loss depends on what the model computes at masked positions.
        self.separable = not (holes.any() or (targets[~self.real] != IGNORED).any())
        #: Whether some row holds several examples.
        self.packed = bool((first.sum(1) > 1).any() and not holes.any())
        targets[:, :-1][first[:, 1:]] = IGNORED  # no example predicts the start of the next
        cuts = np.flatnonzero(first[self.real])
        tokens = np.stack([ids[self.real], positions[self.real]], axis=1)
        self.examples = list(map(Example, np.split(tokens, cuts)[1:], np.split(targets[self.real], cuts)[1:]))


def _host(values: Tensor) -> Indices:
    return values.cpu().numpy().astype(np.int64, copy=False)
