"""The public terms of a private run. They follow from its settings, and from how many units all clients have."""

import math
from typing import NamedTuple, Self

from deca_ds.config import DecaConfig
from deca_ds.errors import ConfigError

#: A step's expected batch, over the root of the units. Noise wants large batches, and learning many steps.
_BATCH = 3
#: Below this, the fixed-point total cannot wrap, even if all gradients are alike.
_LARGEST_BATCH = 2**15


class Terms(NamedTuple):
    units: int
    rate: float
    delta: float
    #: What a unit is called.
    unit: str

    @classmethod
    def fit(cls, config: DecaConfig, units: int, unit: str = "row") -> Self:
        rate = config.sample_rate or float(f"{min(1, _BATCH / math.sqrt(units)):.2g}")
        delta = config.delta or min(1e-5, float(f"1e-{math.ceil(math.log10(units)) + 1}"))
        if delta >= 1 / units:
            raise ConfigError(
                f"'delta' = {delta:g} would let one of {units:,} rows out whole; drop it, or lower it"
            )
        if rate * units > _LARGEST_BATCH:
            raise ConfigError(f"a private step takes up to {_LARGEST_BATCH:,} rows; lower 'sample_rate'")
        return cls(units, rate, delta, unit)

    @property
    def batch(self) -> float:
        return self.rate * self.units
