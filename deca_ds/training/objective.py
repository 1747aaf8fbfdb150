"""What a run minimizes. This is supervised tuning, and `preferences` has the others."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from deca_ds.data.batches import Batches, Step
from deca_ds.data.examples import Examples
from deca_ds.training.evaluation import Scores, evaluate, example_losses
from deca_ds.world import World


class Objective:
    """The mean cross-entropy of the supervised tokens. Whatever takes a model is collective across all clients."""

    #: What a run says of it, unless it is the usual one.
    title: str | None = None
    #: On the default rates.
    lr_scale: float | None = None
    #: Whether it compares with the model that the run began with.
    has_reference = False

    def refer(self, model: nn.Module, *held_out: Examples) -> None:
        """Take from the base model what is needed to score this rank's examples. A second model changes nothing."""

    def prepare(self, model: nn.Module, batches: Batches, drawn: int, steps: int) -> None:
        """The same for so many more `steps`, after `drawn` examples."""

    def state_dict(self) -> dict[str, Tensor]:
        """What spares a resumed run that work."""
        return {}

    def take_state(self, saved: dict[str, Tensor]) -> None:
        """Removes its own entries."""

    def batch(self, batches: Batches, number: int) -> Step:
        return batches.at(number)

    def losses(self, model: nn.Module, batch: Step) -> Iterator[Tensor]:
        """Of each micro-batch. Over all of a client's ranks, they add up to its loss."""
        for micro_batch in batch.micro_batches:
            yield model(**micro_batch, num_items_in_batch=batch.supervised).loss

    def scored(
        self, model: nn.Module, examples: Examples, world: World
    ) -> tuple[NDArray[np.float64], NDArray[Any]]:
        """Each example's summed loss, in a column for each label, and how many terms that sum has."""
        return example_losses(model, examples, world), examples.targets

    def evaluate(self, model: nn.Module, examples: Examples, world: World) -> Scores:
        return evaluate(model, examples, world)
