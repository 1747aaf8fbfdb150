"""The output head and cross-entropy in one, a few rows at a time, so that the full logits never exist.

Torch's `linear_cross_entropy` does the same, but on a CPU it takes 1.5 to 6 times as long at equal chunks, holds
up to 8 times the memory in bf16, and rounds the losses to bf16.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deca_ds.fast.kernels import cross_entropy
from deca_ds.fast.ops import Note, autocast, product
from deca_ds.privacy.clipping import Book

#: Most logits that exist at once, by device. Fewer would leave the products waiting for the weights.
MOST_LOGITS = {"cpu": 1 << 23, "cuda": 1 << 27}
#: Logits that a CPU widens to fp32 at once, so that they stay in its cache.
_CACHED = 1 << 17


class Logits(NamedTuple):
    """What a model makes of its head's output z: scale * z, or with a cap, cap * tanh(scale * z / cap)."""

    scale: float = 1.0
    cap: float | None = None


_AS_THEY_ARE = Logits()


def token_losses(
    head: Any, hidden: Tensor, targets: Tensor, logits: Logits = _AS_THEY_ARE, book: Book | None = None
) -> Tensor:
    """The cross-entropy of each row of `hidden`, in fp32."""
    bias = head.bias
    if logits.scale != 1:
        hidden, bias = hidden * logits.scale, None if bias is None else bias * logits.scale
    return _CrossEntropy.apply(
        *autocast(hidden, head.weight, bias), targets, logits.cap, book and partial(book.note, head)
    )


def _capped(logits: Tensor, cap: float | None) -> Tensor | None:
    """In place. Returns the derivative."""
    if cap is None:
        return None
    slope = logits.div_(cap).tanh_().square().neg_().add_(1)
    logits.mul_(cap)
    return slope


def _count(like: Tensor, width: int) -> int:
    return max(1, MOST_LOGITS["cpu" if like.is_cpu else "cuda"] // width)


class _CrossEntropy(torch.autograd.Function):
    """With p = softmax(logits) - onehot(target): the gradients are p @ W (hidden) and p.T @ hidden (W)."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        cap: float | None,
        note: Note | None,
    ) -> Tensor:
        losses, totals = hidden.new_empty((2, len(hidden)), dtype=torch.float32)
        # Taken now, while the logits are at hand, so that a frozen head computes them only once.
        slope = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        chunk = _count(hidden, len(weight))
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            p = product(hidden[rows], weight, bias)
            through_cap = _capped(p, cap)
            few = max(1, _CACHED // len(weight)) if p.is_cpu else chunk
            found = zip(*map(cross_entropy, p.split(few), targets[rows].split(few)), strict=True)
            losses[rows], totals[rows] = (torch.cat(parts) for parts in found)
            if slope is not None:
                slope[rows] = product(p if through_cap is None else p.mul_(through_cap), weight.t())
            del p, through_cap
        ctx.cap, ctx.note, trained = cap, note, any(ctx.needs_input_grad[1:3])
        ctx.save_for_backward(slope, *((hidden, weight, bias, targets, totals) if trained else ()))
        return losses.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        slope, *saved = ctx.saved_tensors
        dhidden = None if slope is None else (slope * grad[:, None]).to(slope.dtype)
        if not saved:
            return dhidden, None, None, None, None, None
        hidden, weight, bias, targets, totals = saved
        dweight = hidden.new_empty(len(hidden), len(weight)) if ctx.note else torch.empty_like(weight)
        dbias = None if bias is None else torch.empty_like(bias)
        # By slices of the vocabulary, so that each slice of the gradient is written once, not accumulated.
        chunk = _count(hidden, 8 * max(hidden.shape))
        for start in range(0, len(weight), chunk):
            words = slice(start, start + chunk)
            logits = product(hidden, weight[words], None if bias is None else bias[words])
            through_cap = _capped(logits, ctx.cap)
            p = logits.float().sub_(totals[:, None]).exp_()
            local = targets[:, None] - start
            inside = (local >= 0) & (local < p.shape[1])
            p.scatter_add_(1, local * inside, -inside.float()).mul_(grad[:, None])
            p = p if through_cap is None else p.mul_(through_cap)
            if ctx.note:
                dweight[:, words] = p
                continue
            dweight[words] = product(p.to(hidden.dtype).t(), hidden.t())
            if dbias is not None:
                dbias[words] = p.sum(0)
        if not ctx.note:
            return dhidden, dweight, dbias, None, None, None
        if ctx.needs_input_grad[1]:
            ctx.note("weight", dweight, hidden)
        if ctx.needs_input_grad[2]:
            ctx.note("bias", None, dweight)
        return dhidden, None, None, None, None, None
