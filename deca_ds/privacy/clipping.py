"""The sum of the units' clipped gradients, from one backward pass (book-keeping: Bu et al., 2023).

A unit's gradient of a weight is left^T right, over the unit's rows of two matrices that backward has at hand. Its
norm follows from their Gram matrices (ghost clipping), and the clipped sum is one product with the rows scaled.
Only the thin gradients of adapters, norms and biases are formed for each unit.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import product, starmap
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deca_ds.errors import ConfigError

#: What is kept in 16 bits is rounded once more when it is scaled. This keeps its norm below the limit.
_MARGIN = {2: 1 - 2.0**-7, 4: 1 - 2.0**-20, 8: 1.0}
_COLUMNS = 2**14


class _Rows(NamedTuple):
    """Of one kind of matrix in a pass. A unit's rows are consecutive."""

    units: Tensor
    #: [unit, place]: its rows, padded with its last, and which of those are not padding.
    places: Tensor
    real: Tensor

    @classmethod
    def of(cls, counts: NDArray[np.int64], device: torch.device) -> "_Rows":
        ends, steps = np.cumsum(counts)[:, None], np.arange(counts.max())
        places = np.minimum(ends - counts[:, None] + steps, ends - 1).clip(min=0)
        arrays = np.repeat(np.arange(len(counts)), counts), places, steps < counts[:, None]
        return cls(*(torch.from_numpy(array).to(device, non_blocking=True) for array in arrays))

    def padded(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.places.view(-1)).unflatten(0, self.places.shape)

    def zero_padded(self, x: Tensor) -> Tensor:
        return self.padded(x).masked_fill_(~self.real[..., None], 0)


class _Outer(NamedTuple):
    """An embedding's `left` holds token ids, in place of one-hot rows."""

    left: Tensor
    right: Tensor
    rows: _Rows


class Book:
    """Of one pass. Gradients go by the names of their parameters."""

    def __init__(self, units: Sequence[int], names: Mapping[Hashable, str]) -> None:
        """`units` has the unit of each example. `names` are by module and attribute."""
        self._units, self._names, self.count = np.array(units, np.int64), names, len(set(units))
        self._rows: dict[int, _Rows] = {}
        self._formed: dict[str, Tensor] = {}
        self._outer: dict[str, list[_Outer]] = defaultdict(list)
        self.laid_out = False

    def lay_out(self, tokens: Sequence[int], targets: Sequence[int], device: torch.device) -> None:
        """Each example's rows, in order: in the layers, and where only those that predict are left."""
        if self.laid_out or (self.count and len(tokens) != len(self._units)):
            raise ConfigError(
                "a private batch must hold one sequence for each row of the data, and be computed once; use a plain "
                "collator, or a batch size of 1"
            )
        self.laid_out, self.count = True, self.count * bool(sum(targets))
        for counts in (targets, tokens) if self.count else ():
            self._rows[sum(counts)] = _Rows.of(np.bincount(self._units, counts).astype(np.int64), device)

    def has_rows(self, count: int) -> bool:
        return count in self._rows

    def note(self, module: Hashable, attribute: str, left: Tensor | None, right: Tensor) -> None:
        """Without `left`, the gradient is the sum of the rows of `right`."""
        if not self.count:
            return
        name, rows = self._names[module, attribute], self._rows[len(right)]
        if left is None:
            self.note_whole(name, rows.zero_padded(right).sum(1, dtype=torch.float32))
        elif attribute in ("a", "b"):
            self.note_whole(name, torch.bmm(rows.zero_padded(left).mT, rows.padded(right)))
        else:
            self._outer[name].append(_Outer(left, right, rows))

    def note_whole(self, name: str, gradients: Tensor) -> None:
        """One for each unit."""
        if self.count:
            self._formed[name] = self._formed[name] + gradients if name in self._formed else gradients

    def clipped(self, shapes: Mapping[str, tuple[int, ...]], limit: float) -> dict[str, Tensor]:
        """In fp32, the sums over the units of these gradients, with each unit's cut to the norm `limit` as a whole.

        A unit whose gradient is not finite adds nothing.
        """
        names = [name for name in shapes if name in self._formed or name in self._outer]
        if not names:
            return {}
        norms = torch.stack([self._squared_norms(name) for name in names]).sum(0).clamp(min=0).sqrt()
        factors = (limit / norms).clamp(max=1).nan_to_num(0) * norms.isfinite()
        sound = factors.is_cpu and bool(norms.isfinite().all())
        return {
            name: reduce(Tensor.add_, self._sums(name, shapes[name], factors, sound)).view(shapes[name])
            for name in names
        }

    def _squared_norms(self, name: str) -> Tensor:
        if name in self._formed:
            return torch.linalg.vector_norm(
                self._formed[name].flatten(1), dim=1, dtype=torch.float32
            ).square()
        # Tied weights have two terms, whose inner product counts too.
        return reduce(Tensor.add_, starmap(_inner_products, product(self._outer[name], repeat=2)))

    def _sums(self, name: str, shape: tuple[int, ...], factors: Tensor, sound: bool) -> Iterator[Tensor]:
        def finite(x: Tensor) -> Tensor:
            return x if sound else x.nan_to_num(0, 0, 0)

        if name in self._formed:
            yield (factors * _MARGIN[4]) @ finite(self._formed.pop(name)).flatten(1).float()
        for left, right, rows in self._outer.pop(name, ()):
            scaled = finite(right * (factors * _MARGIN[right.itemsize])[rows.units, None])
            if left.ndim == 1:
                yield scaled.new_zeros(shape).index_add_(0, left, scaled)
            elif left.is_cuda and left.itemsize == 2:
                yield torch.mm(finite(left).t(), scaled.to(left.dtype), out_dtype=torch.float32)
            else:
                yield torch.mm(finite(left).t().float(), scaled.float())


def _inner_products(one: _Outer, other: _Outer) -> Tensor:
    """For each unit, <left^T right, left'^T right'> = sum of (left left'^T) * (right right'^T)"""
    if one.left.ndim > other.left.ndim:
        one, other = other, one
    if other.left.ndim == 1:
        lefts = one.rows.padded(one.left)[:, :, None] == other.rows.padded(other.left)[:, None]
    elif one.left.ndim == 1:
        lefts = other.left[other.rows.places[:, None], one.rows.padded(one.left)[:, :, None]]
    else:  # the head's has a column for each word
        parts = zip(one.left.split(_COLUMNS, 1), other.left.split(_COLUMNS, 1), strict=True)
        grams = (one.rows.padded(own).float() @ other.rows.padded(theirs).float().mT for own, theirs in parts)
        lefts = reduce(Tensor.add_, grams)
    right = one.rows.zero_padded(one.right).float()
    rights = right @ (right if other is one else other.rows.zero_padded(other.right).float()).mT
    return rights.mul_(lefts).sum((1, 2))
