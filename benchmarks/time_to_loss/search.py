"""Tunes a peer, and finds how long DECA takes to reach its loss."""

import math
from typing import NamedTuple

import numpy as np

from benchmarks.time_to_loss.methods import PEERS
from benchmarks.time_to_loss.tasks import GPU, TASKS
from benchmarks.time_to_loss.trial import Result, Trial, Trials

RATES = 4
#: A peer's first batch, and the others that it tries at its best rate.
BATCH, OTHER_BATCHES = (32, (8, 128)) if GPU else (4, (2, 8))
#: A peer's short budget on a GPU, where a step of any of those batches takes about as long.
STEPS = 32
#: DECA's runs are between these multiples of the task's short budget.
SHORTEST, LONGEST = 1 / 8, 8


class Match(NamedTuple):
    trial: Trial
    peer: Result
    #: DECA's, for the peer's test loss.
    seconds: float
    #: "<" if its shortest run is already better, and ">" if its longest is not as good.
    bound: str


def budget_of(task: str) -> int:
    """The examples of a peer's short budget, in its first batch."""
    return STEPS * BATCH if GPU else TASKS[task].budget


def tune(trials: Trials, start: Trial) -> list[tuple[Trial, Result]]:
    """Rates double and halve until there are four, with the best inside. Other batches then get that rate."""
    found: dict[tuple[int, int], tuple[Trial, Result]] = {}

    def run(batch_size: int, doublings: int) -> None:
        trial = start._replace(
            examples=start.examples * batch_size // BATCH if GPU else start.examples,
            batch_size=batch_size,
            settings=start.settings | {"lr": PEERS[start.method].rate * 2**doublings},
        )
        found[batch_size, doublings] = (
            trial,
            trials.run(trial, to_beat=min(map(loss, found), default=math.inf)),
        )

    def loss(key: tuple[int, int]) -> float:
        return float(np.nan_to_num(found[key][1].validation, nan=math.inf))

    run(BATCH, 0)
    while True:
        _, best = min(found, key=loss)
        untried = [at for at in (best + 1, best - 1, best - 2, best + 2) if (BATCH, at) not in found]
        if len(found) >= RATES and not {best - 1, best + 1}.intersection(untried):
            break
        run(BATCH, untried[0])
    for batch_size in OTHER_BATCHES:
        run(batch_size, best)
    return list(found.values())


def match(trials: Trials, start: Trial, budget: int) -> Match:
    """The peer's trial is the one that leaves DECA the least lead on the validation rows."""
    ours = start._replace(method="deca", examples=budget, settings={})
    tried = sorted(tune(trials, start), key=lambda entry: np.nan_to_num(entry[1].validation, nan=math.inf))
    # One that is slower than a better one cannot be it.
    front = [
        (trial, result)
        for at, (trial, result) in enumerate(tried[:1] if GPU else tried)
        if all(result.seconds < better.seconds for _, better in tried[:at])
    ]
    trial, _ = min(
        front,
        key=lambda entry: (
            trials.seconds(entry[0]) / time_to(trials, ours, "validation", entry[1].validation)[0]
        ),
    )
    peer = trials.run(trial)._replace(seconds=trials.seconds(trial))
    assert peer.test is not None
    return Match(trial, peer, *time_to(trials, ours, "test", peer.test))


def time_to(trials: Trials, ours: Trial, part: str, target: float) -> tuple[float, str]:
    """Whole runs double or halve in length until two enclose the loss, which is taken as linear in the log of time."""
    scale, trial = 1.0, ours
    factor = 0.5 if getattr(trials.run(ours), part) <= target else 2
    while SHORTEST <= (scale := scale * factor) <= LONGEST:
        pair = trial, (trial := ours._replace(examples=int(ours.examples * scale)))
        first, second = (getattr(trials.run(each), part) for each in pair)
        if (first <= target) != (second <= target):
            before, after = map(trials.seconds, pair)
            return before * (after / before) ** ((first - target) / (first - second)), ""
    return trials.seconds(trial), "<" if factor < 1 else ">"
