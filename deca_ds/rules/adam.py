"""Adam's step, which every rule takes."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from deca_ds.rules.base import ActiveBlock, Rates

#: Inner steps between measurements of the step's length, each of which reads both moments.
MEASURE_EVERY = 8


def adam(block: ActiveBlock) -> None:
    """In one fused pass, with r steps taken before; nothing changes if the gradient is left out:

    m' = a1*m + (1-a1)*g        v' = a2*v + (1-a2)*g*g
    x' = x*(1 - lr*decay) - lr * (m' / (1 - a1^(r+1))) / (sqrt(v' / (1 - a2^(r+1))) + eps)

    Adapters take the same step, with their own rates, and with r counted from the run's start.
    """
    divisor = block.excess
    if block.loss_scale != 1:
        divisor = block.loss_scale * (torch.ones_like(block.skip) if divisor is None else divisor)
    for part in filter(None, (block, block.adapters)):
        for at, (lr, (a1, a2), eps, decay) in part.groups:
            adamw(
                [part.x[at]], [part.g[at]], [part.m[at]], [part.v[at]], [], [part.taken.clone()],
                fused=True, grad_scale=divisor, found_inf=block.skip, amsgrad=False, maximize=False,
                lr=lr, beta1=a1, beta2=a2, eps=eps, weight_decay=decay,
            )  # fmt: skip
        part.taken += 1 - block.skip
    if block.position.inner % MEASURE_EVERY == 0:
        # At a rate of 1, since `adam_move` takes none that is on the device.
        moves = (
            (r.lr, adam_move(m, v, r._replace(lr=1.0), block.taken))
            for r, (m, v) in block.tiles(block.m, block.v)
        )
        squares = (torch.dot(move, move) * lr**2 for lr, move in moves)
        block.squared_move = sum(squares, torch.zeros_like(block.skip)) * (1 - block.skip)


def adam_move(m: Tensor, v: Tensor, rates: Rates, taken: Tensor, onto: Tensor | None = None) -> Tensor:
    """x' - x of the step just taken, weight decay aside, added `onto` a tensor. It spares a copy of the old x."""
    m_scale, v_scale = (1 / (1 - beta ** taken.clamp(min=1).double()) for beta in rates.betas)
    root = v.sqrt().mul_(v_scale.sqrt().float()).add_(rates.eps)
    return (torch.zeros_like(m) if onto is None else onto).addcdiv_(
        m * m_scale.float(), root, value=-rates.lr
    )
