"""The output head and cross-entropy in one, a few rows at a time, so that the full logits never exist.

Torch's `linear_cross_entropy` does the same, but on a CPU it takes 1.5 to 6 times as long at equal chunks, holds
up to 8 times the memory in bf16, and rounds the losses to bf16.
"""

from typing import Any

import torch
from torch import Tensor, nn

from deca_ds.fast.kernels import cross_entropy
from deca_ds.fast.ops import autocast, product

#: Most logits that exist at once, by device. Fewer would leave the products waiting for the weights.
MOST_LOGITS = {"cpu": 1 << 23, "cuda": 1 << 27}
#: Logits that a CPU widens to fp32 at once, so that they stay in its cache.
_CACHED = 1 << 17


def token_losses(head: nn.Module, hidden: Tensor, targets: Tensor) -> Tensor:
    """The cross-entropy of each row of `hidden`, in fp32."""
    return _CrossEntropy.apply(*autocast(hidden, head.weight, head.bias), targets)


def _count(like: Tensor, width: int) -> int:
    return max(1, MOST_LOGITS["cpu" if like.is_cpu else "cuda"] // width)


class _CrossEntropy(torch.autograd.Function):
    """With p = softmax(logits) - onehot(target): the gradients are p @ W (hidden) and p.T @ hidden (W)."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
        losses, totals = hidden.new_empty((2, len(hidden)), dtype=torch.float32)
        # Taken now, while the logits are at hand, so that a frozen head computes them only once.
        slope = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        chunk = _count(hidden, len(weight))
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            p = product(hidden[rows], weight, bias)
            few = max(1, _CACHED // len(weight)) if p.is_cpu else chunk
            found = zip(*map(cross_entropy, p.split(few), targets[rows].split(few)), strict=True)
            losses[rows], totals[rows] = (torch.cat(parts) for parts in found)
            if slope is not None:
                slope[rows] = product(p, weight.t())
            del p
        trained = any(ctx.needs_input_grad[1:3])
        ctx.save_for_backward(slope, *((hidden, weight, bias, targets, totals) if trained else ()))
        return losses.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        slope, *saved = ctx.saved_tensors
        dhidden = None if slope is None else (slope * grad[:, None]).to(slope.dtype)
        if not saved:
            return dhidden, None, None, None
        hidden, weight, bias, targets, totals = saved
        dweight, dbias = torch.empty_like(weight), None if bias is None else torch.empty_like(bias)
        # By slices of the vocabulary, so that each slice of the gradient is written once, not accumulated.
        chunk = _count(hidden, 8 * max(hidden.shape))
        for start in range(0, len(weight), chunk):
            words = slice(start, start + chunk)
            logits = product(hidden, weight[words], None if bias is None else bias[words])
            p = logits.float().sub_(totals[:, None]).exp_()
            local = targets[:, None] - start
            inside = (local >= 0) & (local < p.shape[1])
            p.scatter_add_(1, local * inside, -inside.float()).mul_(grad[:, None])
            dweight[words] = product(p.to(hidden.dtype).t(), hidden.t())
            if dbias is not None:
                dbias[words] = p.sum(0)
        return dhidden, dweight, dbias, None
