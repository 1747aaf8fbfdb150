"""What clients in lockstep must agree on beside the gradient: whether to take the step, and at what rate."""

from collections.abc import Hashable, Iterable, Mapping

import torch
from torch import Tensor

from deca_ds.algorithm.tiles import screen
from deca_ds.exchange.base import Exchange, Wrapper
from deca_ds.rules import ActiveBlock


def tally_size(rates: int) -> int:
    return 1 + 4 * rates


class Lockstep(Wrapper):
    """Both ride with the sum. One client's finite gradient is enough for a step, and the first client's rates hold:
    a scheduler skips a step where the loss has overflowed, and knows nothing of a site's catching up."""

    def __init__(
        self, inner: Exchange, block: ActiveBlock, rates: Mapping[Hashable, float], runs: Iterable[Hashable]
    ) -> None:
        """`rates` are zero but at the first client. `runs` has a key of it for each group, the adapters' last."""
        super().__init__(inner)
        self._block, self._rates, self._runs = block, rates, runs

    def sum(self, values: Tensor, tally: Tensor | None = None) -> None:
        block, own = self._block, values.new_empty(0) if tally is None else tally
        # As bytes, which a sum with zeros keeps exact in any precision.
        digits = (
            torch.tensor([*self._rates.values()], dtype=torch.float32, device="cpu").view(torch.uint8).float()
        )
        numbers = torch.cat([1 - block.skip[None], digits.to(values.device, non_blocking=True), own])
        self.inner.sum(values, numbers)
        sound = screen(numbers)
        finite, digits, total = numbers.split([1, len(digits), len(own)])
        lrs, places = digits.to(torch.uint8).view(torch.float32), map([*self._rates].index, self._runs)
        block.skip = (sound * finite[0] == 0).float()
        for part in filter(None, (block, block.adapters)):
            part.groups = [(at, rates._replace(lr=lrs[next(places)])) for at, rates in part.groups]
        own.copy_(total)
