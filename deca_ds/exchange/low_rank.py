"""The sum for slow links: thin factors of the block's gradient, in few bits, with error feedback.

Each matrix M, which is a gradient plus all that is still unsent, goes as M Q at even steps and as M^T P at odd ones.
Q and P are the last step's total, made orthonormal. That is PowerSGD (Vogels et al., 2019) with one sum in a step
(Zhang et al., 2023). The adapters and small parameters go whole. Scales, too, come from earlier totals.

So the code is linear: nothing is coded again on the way, masks cancel, and noise that was added before it is whole.
Every client must decode the same bits, so the total is worked out in fp64, from numbers with few digits.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from deca_ds.exchange.words import Code, Parts, from_words, to_words
from deca_ds.sharding.common_ranges import CommonRange, Segment
from deca_ds.sharding.state import BlockState, Buffers

#: `unsent` is the error feedback. `past` holds, within each item's place, its scales and its last factor.
BUFFERS: Buffers = {"unsent": "own", "past": "gradient"}
#: Numbers that share a scale.
GROUP = 256
#: Elements of a matrix at the most, so that temporaries stay small.
_LARGEST = 2**25
#: A group's range is 2 ** (this + its entry in `past`). The clients' largest numbers, relative to that and squared,
#: are summed with so many bits after the point, and before it.
_FIRST_EXPONENT, _FRACTION, _WHOLE = -9, 11, 14
_GRID = 2.0**-14


class Item(NamedTuple):
    """Elements that are coded together: a matrix of this `width`, or with 0, a run that goes whole."""

    place: slice
    width: int

    @property
    def size(self) -> int:
        return self.place.stop - self.place.start

    def numbers(self, rank: int, side: int) -> int:
        return self.size if not self.width else rank * (self.width if side else self.size // self.width)

    def groups(self, rank: int, side: int) -> int:
        return -(-self.numbers(rank, side) // GROUP)


def items_of(segments: Sequence[Segment], common: CommonRange, rank: int) -> Iterator[Item]:
    """A shard may begin or end within a row."""
    for piece, low, high, place in segments:
        if not common.place.start <= place.start < common.place.stop:
            continue
        width, start = piece.shape[-1] if len(piece.shape) > 1 else 1, place.start
        first, rows = start + -low % width, high // width - -(-low // width)
        count = max(1, -(-rows * width // _LARGEST))
        if (least := rows // count) > 0 and 2 * (rank + 1) * (least + width) <= least * width:
            yield from [Item(slice(start, first), 0)] * (start < first)
            for at in range(count):
                start = first + rows * (at + 1) // count * width
                yield Item(slice(first + rows * at // count * width, start), width)
        yield from [Item(slice(start, place.stop), 0)] * (start < place.stop)


def word_count(item: Item, rank: int, side: int, clients: int, private: bool) -> int:
    return (
        item.numbers(rank, side)
        if private
        else item.groups(rank, side) * (1 + GROUP * _lane(clients).itemsize // 4)
    )


class LowRank(Code):
    def __init__(self, state: BlockState, rank: int, side: int, clients: int, unit: float | None) -> None:
        """With a `unit`, numbers are its multiples, and the error of that rounding is not fed back: noise hides the
        rounding, but only what is linear may carry one step's noisy share into the next."""
        self._ranges = state.ranges
        self._coders = [
            [
                _Coder(item, part, offset, rank, side if item.width else 0, clients, unit)
                for item in items_of(part.flat.segments, common, rank)
            ]
            for part, offset in ((state, 0), (state.adapters, state.flat.size))
            if part
            for common in part.flat.ranges
        ]

    def encode(self, values: Tensor) -> Parts:
        words = (torch.cat([coder.encode(values) for coder in coders]) for coders in self._coders)
        return list(zip(words, self._ranges, strict=True))

    def decode(self, totals: Parts, values: Tensor) -> None:
        for (words, _), coders in zip(totals, self._coders, strict=True):
            for coder, own in zip(coders, words.split([coder.count for coder in coders]), strict=True):
                coder.decode(own, values)

    def commit(self) -> None:
        for coder in (coder for coders in self._coders for coder in coders):
            for target, news in coder.news:
                target.copy_(news)


class _Coder:
    def __init__(
        self,
        item: Item,
        state: BlockState,
        offset: int,
        rank: int,
        side: int,
        clients: int,
        unit: float | None,
    ) -> None:
        self._item, self._rank, self._side, self._clients, self._unit = item, rank, side, clients, unit
        self._place = slice(item.place.start + offset, item.place.stop + offset)
        self._unsent, past = (state.lasting[name][item.place] for name in BUFFERS)
        self.count = word_count(item, rank, side, clients, unit is not None)
        self._exponents = past[side * item.groups(rank, 0) :][: item.groups(rank, side)]
        self._factor = past[item.groups(rank, 0) + item.groups(rank, 1) :]
        self._top = (2 ** (8 * _lane(clients).itemsize - 1) - 1) // clients
        self._basis = self._orthonormal(self._factor[: item.numbers(rank, 1 - side)]) if item.width else None
        #: What `past` is to hold once the step has been taken.
        self.news: list[tuple[Tensor, Tensor]] = []

    def encode(self, values: Tensor) -> Tensor:
        wanted, basis = self._unsent.add_(values[self._place]), self._basis
        numbers = wanted.clone() if basis is None else (self._matrix(wanted) @ basis.float()).view(-1)
        words, sent = (to_words(numbers.clone(), self._unit), numbers) if self._unit else self._round(numbers)
        if basis is None:
            wanted.sub_(sent)
        else:
            left, right = self._ordered(sent.view(-1, self._rank), basis.float())
            wanted.view(-1, self._item.width).addmm_(left, right.t(), alpha=-1)
        return words

    def decode(self, words: Tensor, values: Tensor) -> None:
        total = from_words(words, self._unit) if self._unit else self._restore(words)
        if self._basis is None:
            values[self._place] = total
            return
        self.news.append((self._factor[: len(total)], total))
        left, right = self._ordered(total.view(-1, self._rank).double(), self._basis)
        rows = max(1, 2**18 // len(right)) if left.is_cpu else len(left)
        for target, part in zip(
            values[self._place].view(len(left), -1).split(rows), left.split(rows), strict=True
        ):
            target.copy_(part @ right.t())

    def _round(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """Lanes are offset to be positive, and so narrow that all clients' together never carry into the next."""
        ranges, top = self._ranges(), self._top
        relative = pad(numbers, (0, -len(numbers) % GROUP)).view(-1, GROUP) / ranges
        largest = relative.abs().amax(1).square_().clamp_(max=2**_WHOLE - 1).mul_(2**_FRACTION).ceil_().int()
        codes = relative.mul_(top).round_().clamp_(-top, top)
        lanes = (codes + top).int().to(_lane(self._clients)).view(-1).view(torch.int32)
        return torch.cat([largest, lanes]), codes.mul_(ranges / top).view(-1)[: len(numbers)]

    def _restore(self, words: Tensor) -> Tensor:
        squares, lanes = (
            words[: len(self._exponents)],
            words[len(self._exponents) :].view(_lane(self._clients)),
        )
        codes = (lanes.int() & 2 ** (8 * lanes.itemsize) - 1).sub_(self._clients * self._top).view(-1, GROUP)
        # The next range is the power of two nearest to the root of that sum, and so seldom cuts any client's numbers.
        change = (squares.clamp(min=1).float().frexp().exponent - _FRACTION) // 2
        self.news.append((self._exponents, (self._exponents + change * (squares > 0)).clamp(-40, 40)))
        return (codes.float() * self._ranges() * (1 / self._top)).view(-1)[
            : self._item.numbers(self._rank, self._side)
        ]

    def _ranges(self) -> Tensor:
        exponents = self._exponents.clamp(-40, 40).int() + _FIRST_EXPONENT
        return ((exponents + 127) << 23).view(torch.float32)[:, None]

    def _orthonormal(self, last: Tensor) -> Tensor:
        """Rows without a gradient stay zero in P. Q gets a little that is random, and is nothing else at first."""
        factor = last.view(-1, self._rank).double()
        factor = factor / factor.norm().clamp(min=1e-60)
        if not self._side:
            signs = torch.randint(2, factor.shape, generator=torch.Generator().manual_seed(0), device="cpu")
            factor += (2 * signs - 1).to(factor, non_blocking=True) * (1e-2 / factor.numel() ** 0.5)
        gram = factor.t() @ factor + 1e-8 * torch.eye(self._rank, dtype=factor.dtype, device=factor.device)
        upper = torch.linalg.cholesky_ex(gram, upper=True).L
        return (
            torch.linalg.solve_triangular(upper, factor, upper=True, left=False)
            .div(_GRID)
            .round_()
            .mul_(_GRID)
        )

    def _matrix(self, flat: Tensor) -> Tensor:
        matrix = flat.view(-1, self._item.width)
        return matrix.t() if self._side else matrix

    def _ordered(self, factor: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
        return (basis, factor) if self._side else (factor, basis)


def _lane(clients: int) -> torch.dtype:
    """Many clients would leave each too few of 8 bits."""
    return torch.uint8 if clients <= 8 else torch.int16
