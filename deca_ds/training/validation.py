"""Watching the loss on held-out rows: which step's model is the best, and when to stop.

Every rank decides from the same sum, and so alike.
"""

from contextlib import nullcontext
from dataclasses import replace

import torch

from deca_ds.data.examples import Examples
from deca_ds.training.engines import Engine

#: Evaluations without a new best, after which a run of no chosen length stops.
PATIENCE = 4

#: Each step that was evaluated, with its loss; None where that was not finite.
type History = list[tuple[int, float | None]]


def held_out_loss(engine: Engine, examples: Examples) -> float | None:
    """Of the agreed model, on all ranks' `examples`. Only the total leaves a client. Collective."""
    optimizer = engine.optimizer
    with nullcontext() if optimizer.config.signal == "exact" else optimizer.agreed():
        losses, counts = engine.objective.scored(
            engine.forward, replace(examples, choices=None), optimizer.world
        )
    total, tokens = optimizer.total(torch.tensor([losses.sum(), counts.sum()], dtype=torch.float64))
    return float(total / tokens) if total.isfinite() else None


def best_of(history: History) -> tuple[int, float]:
    """The earliest of the lowest."""
    return min(((step, loss) for step, loss in history if loss is not None), key=lambda entry: entry[1])


def has_stalled(history: History, first_pass: float) -> bool:
    """Within the steps of the `first_pass` nothing is overfitted: a level loss is a high rate's noise, which fades."""
    return sum(step > max(first_pass, best_of(history)[0]) for step, _ in history) >= PATIENCE
