"""The DECA update rule, on flat fp32 tensors. Gossip happens between its two halves."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from deca_ds.algorithm.tiles import tiles
from deca_ds.config import Signal


class Rates(NamedTuple):
    """A parameter group's settings at one step."""

    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float


def adam_step(
    x: Tensor, g: Tensor, m: Tensor, v: Tensor, rates: Rates, *, taken: Tensor, divisor: Tensor, skip: Tensor
) -> None:
    """In one fused pass, with g divided by `divisor` and r = `taken`; nothing changes where `skip` is 1:

    m' = a1*m + (1-a1)*g        v' = a2*v + (1-a2)*g*g
    x' = x*(1 - lr*decay) - lr * (m' / (1 - a1^(r+1))) / (sqrt(v' / (1 - a2^(r+1))) + eps)
    """
    adamw(
        [x], [g], [m], [v], [], [taken.clone()],
        fused=True, grad_scale=divisor, found_inf=skip, amsgrad=False, maximize=False,
        lr=rates.lr, beta1=rates.betas[0], beta2=rates.betas[1], eps=rates.eps, weight_decay=rates.weight_decay,
    )  # fmt: skip


def squared_adam_step(m: Tensor, v: Tensor, rates: Rates, taken: Tensor) -> Tensor:
    """The squared length of the step that Adam has just taken, weight decay aside."""
    m_scale, v_scale = _corrections(rates, taken)
    steps = (m_ / v_.sqrt().mul_(v_scale).add_(rates.eps) for m_, v_ in tiles(m, v))
    return torch.stack([torch.dot(step, step) for step in steps]).sum() * (rates.lr * m_scale).square()


def _corrections(rates: Rates, taken: Tensor) -> tuple[Tensor, Tensor]:
    """Adam's bias corrections after `taken` steps: the factors on m and on sqrt(v)."""
    m_scale, v_scale = (1 / (1 - beta ** taken.clamp(min=1).double()) for beta in rates.betas)
    return m_scale.float(), v_scale.sqrt().float()


def consensus_step(
    x: Tensor,
    pull: Tensor,
    m: Tensor,
    v: Tensor,
    rates: Rates,
    *,
    taken: Tensor,
    signal: Signal,
    betas: tuple[float, float],
) -> None:
    """Apply `pull` = sum of w[i][j] * (x'[j] - x'[i]), and feed it to the moments (BMA). It is used up."""
    if signal == "none" or (signal == "gradient" and rates.lr == 0):
        x.add_(pull)
        return
    m_scale, v_scale = _corrections(rates, taken)
    for x_, h, m_, v_ in tiles(x, pull, m, v):
        x_.add_(h)  # x+ = x' + pull
        denominator = v_.sqrt().mul_(v_scale).add_(rates.eps)
        if signal == "paper":
            # h = x+ - x, with Adam's share rebuilt from the moments, so that the old x needs no buffer
            h.addcdiv_(m_ * m_scale, denominator, value=-rates.lr)
            m_.lerp_(h, 1 - betas[0])  # m = b1*m' + (1-b1)*h
            v_.mul_(betas[1]).addcmul_(h, h, value=1 - betas[1])  # v = b2*v' + (1-b2)*h*h
        else:
            # h = (x' - x+) / lr * denominator: the gradient that would have made the pull. It counts for
            # at most one step, or a decayed lr and coding noise would inflate it without bound.
            m_.addcmul_(h.div_(-rates.lr).clamp_(-1, 1), denominator, value=1 - betas[0])  # m = m' + (1-b1)*h
