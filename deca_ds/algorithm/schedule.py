"""Which block is active at each step, and how far along its own training it is."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

INNER_STEPS = 48
_WARM_UP = 0.1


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


def warm_up_steps(steps: int) -> int:
    return max(1, round(_WARM_UP * steps))


def rate_factor(decay: str, steps: int, step: int) -> float:
    """The share of the peak learning rate: a warm-up, then a linear or cosine decay."""
    warm_up = warm_up_steps(steps)
    if step < warm_up:
        return (step + 1) / warm_up
    done = (step - warm_up) / max(1, steps - warm_up)
    return 1 - done if decay == "linear" else (1 + math.cos(math.pi * done)) / 2
