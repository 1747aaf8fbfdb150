"""Epsilon for Poisson-sampled Gaussian steps, by Opacus's PRV accountant (Gopi et al., 2021)."""

import logging
import math
import warnings
from collections import Counter
from collections.abc import Mapping
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, NamedTuple


class Mechanism(NamedTuple):
    rate: float
    #: The noise's standard deviation over the clipping norm.
    noise: float


type Steps = Mapping[Mechanism, int]


def epsilon_of(steps: Steps, delta: float, *, tight: bool = True) -> float:
    """An upper bound. Unless `tight`, it is Rényi's, which takes milliseconds and not a second."""
    return _epsilon(tuple(sorted((+Counter(steps)).items())), delta, tight)


def with_reserve(steps: int) -> int:
    """Failed and replayed steps count too."""
    return steps + steps // 10 + 4


@lru_cache(64)
def noise_for(epsilon: float, delta: float, rate: float, steps: int) -> float:
    """The least on a grid of 1% steps. Rényi's bound is looser and far quicker, so it begins the search."""

    def least(low: int, high: int, *, tight: bool) -> int:
        while high - low > 1:
            middle = (low + high) // 2
            spent = _epsilon(((Mechanism(rate, _on_grid(middle)), steps),), delta, tight)
            low, high = (low, middle) if spent <= epsilon else (middle, high)
        return high

    loose = least(-160, 1400, tight=False)
    return _on_grid(least(loose - 16, loose, tight=True))


@cache
def _accountants() -> Any:
    """Importing Opacus sets up the root logger, unless that has a handler."""
    logging.root.addHandler(stand_in := logging.NullHandler())
    try:
        return import_module("opacus.accountants")
    finally:
        logging.root.removeHandler(stand_in)


def _on_grid(index: int) -> float:
    return float(f"{1.01**index:.4g}")


@lru_cache(256)
def _epsilon(steps: tuple[tuple[Mechanism, int], ...], delta: float, tight: bool) -> float:
    if not steps:
        return 0.0
    if not all(mechanism.noise for mechanism, _ in steps):
        return math.inf
    loose, fine = _accountants().RDPAccountant(), _accountants().PRVAccountant()
    loose.history = fine.history = [(noise, rate, count) for (rate, noise), count in steps]
    with warnings.catch_warnings(action="ignore"):  # about the ends of their grids
        bound = float(loose.get_epsilon(delta, [*loose.DEFAULT_ALPHAS, 128, 256, 512, 1024]))
        # Its grid grows with epsilon, and its exponentials overflow.
        return (
            min(bound, fine.get_epsilon(delta, eps_error=bound / 500)) if tight and 0 < bound < 100 else bound
        )
