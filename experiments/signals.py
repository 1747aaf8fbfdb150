"""Readings of the consensus step that the package does not offer, swapped in for the paper's during a run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from deca_ds.algorithm.update import Rates, adam_step
from deca_ds.optimizer import inner_step


def _unit_norm(
    of_pull: bool,
    x: Tensor,
    pull: Tensor,
    m: Tensor,
    v: Tensor,
    rates: Rates,
    *,
    taken: Tensor,
    betas: tuple[float, float],
) -> None:
    """h = x' - x+ if `of_pull`, else x+ - x; either scaled to norm 1."""
    x.add_(pull)
    m_scale, v_scale = (1 / (1 - beta ** float(taken)) for beta in rates.betas)
    h = -pull if of_pull else pull - rates.lr * m_scale * m / (v * v_scale).sqrt_().add_(rates.eps)
    h /= h.norm().clamp(min=torch.finfo().tiny)
    m.lerp_(h, 1 - betas[0])
    v.lerp_(h * h, 1 - betas[1])


def _gradient_units(
    x: Tensor, pull: Tensor, m: Tensor, v: Tensor, rates: Rates, *, taken: Tensor, betas: tuple[float, float]
) -> None:
    """h = (x' - x+) / lr, at most one step, times Adam's denominator; it is added to the first moment."""
    x.add_(pull)
    denominator = (v / (1 - rates.betas[1] ** float(taken))).sqrt_().add_(rates.eps)
    m.addcmul_(pull.div_(-rates.lr).clamp_(-1, 1), denominator, value=1 - betas[0])


def _exact_diffusion() -> dict[str, Callable[..., None]]:
    """Half of each pull is applied, and is added again to every later step of the visit."""
    corrections: dict[int, Tensor] = {}

    def step(x: Tensor, *rest: Any, taken: Tensor, **options: Any) -> None:
        adam_step(x, *rest, taken=taken, **options)
        if not taken:
            corrections[x.data_ptr()] = torch.zeros_like(x)
        x.add_(corrections[x.data_ptr()])

    def consensus(x: Tensor, pull: Tensor, *_: Any, **__: Any) -> None:
        x.add_(pull, alpha=0.5)
        corrections[x.data_ptr()].add_(pull, alpha=0.5)

    return {"adam_step": step, "paper_consensus": consensus}


READINGS: dict[str, Callable[[], dict[str, Callable[..., None]]]] = {
    "unit norm": lambda: {"paper_consensus": partial(_unit_norm, False)},
    "local minus aggregated": lambda: {"paper_consensus": partial(_unit_norm, True)},
    "gradient units": lambda: {"paper_consensus": _gradient_units},
    "exact diffusion": _exact_diffusion,
}


@contextmanager
def reading(name: str | None) -> Iterator[None]:
    if name is None:
        yield
    else:
        with patch.multiple(inner_step, **READINGS[name]()):
            yield
