"""Readings of the consensus step that the package does not offer, swapped in for its own during a run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from deca_ds.algorithm.update import Rates, adam_step
from deca_ds.optimizer import deca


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
    **_: Any,
) -> None:
    """h = x' - x+ if `of_pull`, else x+ - x; either scaled to norm 1."""
    x.add_(pull)
    m_scale, v_scale = (1 / (1 - beta ** float(taken)) for beta in rates.betas)
    h = -pull if of_pull else pull - rates.lr * m_scale * m / (v * v_scale).sqrt_().add_(rates.eps)
    h /= h.norm().clamp(min=torch.finfo().tiny)
    m.lerp_(h, 1 - betas[0])
    v.lerp_(h * h, 1 - betas[1])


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

    return {"adam_step": step, "consensus_step": consensus}


READINGS: dict[str, Callable[[], dict[str, Callable[..., None]]]] = {
    "unit norm": lambda: {"consensus_step": partial(_unit_norm, False)},
    "local minus aggregated": lambda: {"consensus_step": partial(_unit_norm, True)},
    "exact diffusion": _exact_diffusion,
}


@contextmanager
def reading(name: str | None) -> Iterator[None]:
    if name is None:
        yield
    else:
        with patch.multiple(deca, **READINGS[name]()):
            yield
