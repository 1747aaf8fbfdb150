"""Which block is active at each step, and how far along its own training it is."""

import copy
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

INNER_STEPS = 48


class Position(NamedTuple):
    visit: int  # blocks activated before this one
    round: int
    block: int
    inner: int
    length: int  # inner steps of this visit

    @property
    def last(self) -> bool:
        return self.inner == self.length - 1


@dataclass(frozen=True)
class Schedule:
    """Visits blocks in ascending order, `visits` of them in every `steps` steps, as evenly as possible."""

    blocks: int
    steps: int
    visits: int
    total_steps: int | None

    @classmethod
    def fit(cls, blocks: int, inner_steps: int | None, total_steps: int | None) -> Self:
        """Without `inner_steps`, a run of known length ends exactly at the end of a round."""
        if inner_steps or not total_steps:
            return cls(blocks, inner_steps or INNER_STEPS, 1, total_steps)
        rounds = max(1, round(total_steps / (blocks * INNER_STEPS)))
        return cls(blocks, total_steps, min(blocks * rounds, total_steps), total_steps)

    def at(self, step: int) -> Position:
        visit = ((step + 1) * self.visits - 1) // self.steps
        start, stop = (v * self.steps // self.visits for v in (visit, visit + 1))
        return Position(visit, *divmod(visit, self.blocks), step - start, stop - start)

    def reached(self, steps: int) -> int:
        """How many blocks the first `steps` steps train."""
        return min(self.blocks, self.at(steps - 1).visit + 1) if steps else 0

    def own_time(self, step: int) -> int:
        """The step of the run that is as far along as the active block is in its own steps."""
        assert self.total_steps is not None
        here, end = self.at(step), self.at(self.total_steps - 1)
        visits = max(1, len(range(here.block, end.visit + 1, self.blocks)))
        progress = (here.round + (here.inner + 0.5) / here.length) / visits
        return min(int(progress * self.total_steps), self.total_steps - 1)


def tabulate_rates(scheduler: Any, groups: list[dict[str, Any]], steps: int) -> np.ndarray:
    """Each group's learning rate at each of the scheduler's next `steps` steps. Leaves both as they were."""
    state, settings = copy.deepcopy(scheduler.state_dict()), [dict(group) for group in groups]
    rates = np.empty((steps, len(groups)))
    with warnings.catch_warnings(action="ignore"):  # about stepping the scheduler before the optimizer
        for step in range(steps):
            if step:
                scheduler.step()
            rates[step] = [float(group["lr"]) for group in groups]
    scheduler.load_state_dict(state)
    for group, saved in zip(groups, settings, strict=True):
        group.update(saved)
    return rates
