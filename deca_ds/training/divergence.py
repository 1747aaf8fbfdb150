"""Telling that training has ruined the model. Every rank knows the same figures, and so decides alike."""

import math

from deca_ds.errors import DivergedError
from deca_ds.sharding.base import Shards

#: A single batch may overflow, and its step is left out.
_MOST_LOST_STEPS = 8
#: No working model has such a weight. Far larger ones overflow a norm layer, whose zeros then hide them.
_HUGE = 1e6


class Divergence:
    def __init__(self, vocabulary: int) -> None:
        self._guessing = math.log(vocabulary)
        self._last_loss, self._lost_steps = 0.0, 0

    def check_start(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise DivergedError(
                f"the model's loss is {loss} before any training; check it, or try another --dtype"
            )

    def note_losses(self, losses: list[float]) -> None:
        """Of each client, in one step."""
        self._last_loss = min(filter(math.isfinite, losses), default=math.inf)
        self._lost_steps = self._lost_steps + 1 if self._last_loss == math.inf else 0
        if self._lost_steps == _MOST_LOST_STEPS:
            raise _diverged(f"no client's loss has been finite for {_MOST_LOST_STEPS} steps")

    def check_end(self, sound_weights: bool, before: float, after: float) -> None:
        """Norm layers can keep the loss of ruined weights finite, though far worse than that of guessing."""
        if not sound_weights:
            raise _diverged("its weights are huge or not finite")
        bad = 2 * max(before, self._guessing)
        # Overfitting raises the evaluation loss too, but leaves the training loss low.
        if not after <= (bad if self._last_loss > bad else 10 * bad):
            raise _diverged(f"its evaluation loss went from {before:.3g} to {after:.3g}")


def has_sound_weights(shards: Shards) -> bool:
    """Of this rank's slices."""
    slices = (values for values in map(shards.read, shards.parameters) if values.numel())
    return all(abs(float(end)) < _HUGE for values in slices for end in values.aminmax())


def _diverged(sign: str) -> DivergedError:
    return DivergedError(
        f"the run has diverged: {sign}. No model was saved, and any earlier one is as it was. "
        "Lower --lr, and start again with --overwrite"
    )
