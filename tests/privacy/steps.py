"""Private passes by hand, and the plain computation that they must equal."""

import copy
import math

import numpy as np
import torch
from torch.func import functional_call

import deca_ds
from deca_ds.adapters.adapter import adapters_in
from deca_ds.privacy.terms import Terms
from tests.fast.models import flat

CLIP = 0.5
SETTINGS = {"epsilon": 8, "clip_norm": CLIP, "total_steps": 8, "inner_steps": 1, "layers_per_block": 1}


def begin(optimizer, units=100, rate=0.1):
    """Returns a sampler of so many units."""
    return optimizer.privacy.sampler(Terms(units, rate, 1e-5, "row"), np.arange(units), np.ones(units, int))


def private(model, rank=2, **settings):
    step, optimizer = deca_ds.fast_step(model), deca_ds.DECA(model, adapter_rank=rank, **SETTINGS | settings)
    begin(optimizer)
    stir_adapters(optimizer)
    return optimizer, step.separates_examples()


def stir_adapters(optimizer):
    """While B is zero, A has no gradient."""
    for number, adapter in enumerate(adapters_in(optimizer.shards.model).values()):
        adapter.b.data.copy_(
            0.1 * torch.randn(adapter.b.shape, generator=torch.Generator().manual_seed(number))
        )


def clip(optimizer, examples, units, mixed, call=None, backward=torch.Tensor.backward):
    call = call or optimizer.shards.model
    optimizer.privacy.clip(
        units, lambda: call(**flat(examples), num_items_in_batch=1).loss, backward, mixed=mixed
    )


def clipped_sum(optimizer, examples, units, mixed):
    """As the optimizer holds it: the block's, then all A, then all B."""
    optimizer.zero_grad()
    if mixed:
        clip(optimizer, examples, units, True)
    for unit in () if mixed else sorted(set(units)):
        own = [example for example, owner in zip(examples, units, strict=True) if owner == unit]
        clip(optimizer, own, [0] * len(own), False)
    return optimizer._visits.state.gradient.clone()


def expected_sum(plain, names, adapters, examples, units, norm=CLIP):
    """Each unit alone through the stock model, whose weights are written as W + B A. `adapters` has (A, B^T)."""
    total = 0
    for unit in set(units):
        weights = {name: p.detach().clone().requires_grad_() for name, p in plain.named_parameters()}
        factors = {
            name: [x.detach().clone().requires_grad_() for x in pair] for name, pair in adapters.items()
        }
        merged = dict(weights)
        for name, (a, b) in factors.items():
            conv = type(plain.get_submodule(name.rpartition(".")[0])).__name__ == "Conv1D"
            merged[name] = weights[name] + (a.T @ b if conv else b.T @ a)
        loss = 0
        for (ids, labels), owner in zip(examples, units, strict=True):
            if owner == unit:
                logits = functional_call(plain, merged, (ids[None],)).logits[0, :-1]
                loss = loss + torch.nn.functional.cross_entropy(logits, labels[1:], reduction="sum")
        groups = [
            [weights[name] for name in names],
            [pair[side] for side in (0, 1) for pair in factors.values()],
        ]
        parts = []
        for leaves, share in zip(groups, (1 / 16, 15 / 16) if factors else (1, 0), strict=True):
            if leaves:
                found = torch.autograd.grad(loss, leaves, retain_graph=True, materialize_grads=True)
                gradient = torch.cat([each.flatten() for each in found])
                parts.append(gradient * min(1, norm * math.sqrt(share) / gradient.norm().clamp(min=1e-30)))
        total = total + torch.cat(parts)
    return total


def factors_of(model):
    return {
        name: copy.deepcopy((each.a.detach(), each.b.detach())) for name, each in adapters_in(model).items()
    }
