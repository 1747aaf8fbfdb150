"""The DECA update rule, on flat fp32 tensors. The exchanges with neighbours happen between its parts."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from deca_ds.algorithm.tiles import tiles

#: What a correction loses at each exchange. The clients' corrections must add up to zero, and a lost message or
#: neighbour upsets that; this lets the error fade.
LEAK = 0.05


class Rates(NamedTuple):
    """A parameter group's settings at one step."""

    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float


def correct(g: Tensor, c: Tensor, divisor: Tensor, skip: Tensor) -> None:
    """y = g / divisor + c, in g's place. Where `skip` is 1, g counts as zero: neighbours still expect a y."""
    factor = torch.where(skip.bool(), 0, 1 / divisor)
    for g_, c_ in tiles(g, c):
        g_.mul_(factor).nan_to_num_(0, 0, 0).add_(c_)


def track(y: Tensor, c: Tensor, pull: Tensor) -> None:
    """Gradient tracking. With `pull` = sum of w[i][j] * (y[j] - y[i]), which is used up:

    z = y + pull, in y's place        c' = (1 - LEAK) * (c + pull)
    """
    for y_, c_, pull_ in tiles(y, c, pull):
        y_.add_(pull_)
        torch.mul(pull_.add_(c_), 1 - LEAK, out=c_)


def adam_step(
    x: Tensor,
    g: Tensor,
    m: Tensor,
    v: Tensor,
    rates: Rates,
    *,
    taken: Tensor,
    divisor: Tensor | None,
    skip: Tensor,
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


def paper_consensus(
    x: Tensor, pull: Tensor, m: Tensor, v: Tensor, rates: Rates, *, taken: Tensor, betas: tuple[float, float]
) -> None:
    """Apply `pull` = sum of w[i][j] * (x'[j] - x'[i]), and feed the move to the moments (BMA). It is used up."""
    m_scale, v_scale = _corrections(rates, taken)
    for x_, h, m_, v_ in tiles(x, pull, m, v):
        x_.add_(h)  # x+ = x' + pull
        # h = x+ - x, with Adam's share rebuilt from the moments, so that the old x needs no buffer
        h.addcdiv_(m_ * m_scale, v_.sqrt().mul_(v_scale).add_(rates.eps), value=-rates.lr)
        m_.lerp_(h, 1 - betas[0])  # m = b1*m' + (1-b1)*h
        v_.mul_(betas[1]).addcmul_(h, h, value=1 - betas[1])  # v = b2*v' + (1-b2)*h*h
