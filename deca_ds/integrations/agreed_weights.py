"""Finds this client's own weights in whatever a script saves, and the clients' average for each of them."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from deca_ds.adapters.adapter import adapters_in
from deca_ds.optimizer import DECA


def agreed_values(thing: Any, optimizer: DECA) -> dict[Tensor, Tensor]:
    """For each tensor in `thing` that must change. Collective among first ranks if it holds the model's weights."""
    seen: dict[int, Any] = {}
    names = _own_weights(_tables(thing, seen), optimizer)
    if optimizer.config.rank:  # a module that is saved whole brings its adapters along
        whole = {p for part in seen.values() if isinstance(part, nn.Module) for p in part.parameters()}
        names = {tensor: name for tensor, name in names.items() if tensor not in whole}
    own = {name: tensor.detach() for tensor, name in names.items()}
    agreed = optimizer.agreed_state_dict(own) if own else {}
    for name, adapter in adapters_in(optimizer.shards.model).items():
        if name in own and not adapter.merged and adapter.b.any():
            agreed[name] = adapter.added_to(own[name].reshape(-1)).view(own[name].shape)
    changed = {tensor: name for tensor, name in names.items() if agreed[name] is not own[name]}
    # Tensors share memory afterwards exactly if they did before: safetensors refuses any that do.
    means = {
        t.data_ptr(): agreed[n].to(t, copy=t.data_ptr() != own[n].data_ptr()) for t, n in changed.items()
    }
    return {tensor: means[tensor.data_ptr()] for tensor in changed}


def _own_weights(tables: Iterable[dict[Any, Tensor]], optimizer: DECA) -> dict[Tensor, str]:
    """The model's own tensors under any key, and copies of them under their names, each with its parameter."""
    shards, first = optimizer.shards, dict[Tensor, str]()
    named = shards.model.named_parameters(remove_duplicate=False)
    names = {name: first.setdefault(parameter, name) for name, parameter in named}
    # Of a sharded model, clients may have different parameters gathered.
    whole = all(_is_plain(p) and p.shape == shards.shapes.get(name) for p, name in first.items())
    places = {(p.data_ptr(), p.shape): name for p, name in first.items() if whole}

    def is_own(tensor: Tensor, name: str) -> bool:
        if tensor.shape != shards.shapes.get(name):
            return False
        optimizer.settle()
        part = tensor.detach().reshape(-1)[slice(*shards.span(name))]
        return torch.equal(part, shards.read(name).to(part))

    found = {}
    for table in tables:
        by_prefix: dict[str, dict[Tensor, str]] = defaultdict(dict)
        for key, tensor in table.items():
            if (name := places.get((tensor.data_ptr(), tensor.shape))) and is_own(tensor, name):
                found[tensor] = name
            parts = str(key).split(".")
            for cut in range(len(parts)):
                if name := names.get(".".join(parts[cut:])):
                    by_prefix[".".join(parts[:cut])][tensor] = name
        # All or none: an average over time, or an older copy, equals the model only in the blocks not yet trained.
        for copies in by_prefix.values():
            if all(is_own(tensor, name) for tensor, name in copies.items()):
                found |= copies
    return found


def _tables(thing: Any, seen: dict[int, Any]) -> Iterator[dict[Any, Tensor]]:
    """The tensors of each container in `thing`, by key."""
    if isinstance(thing, nn.Module):
        entries: Any = thing.named_parameters()
    elif isinstance(thing, Mapping):
        # The optimizer's state is what brings the client's own weights back.
        entries = () if "deca" in thing and "param_groups" in thing else thing.items()
    elif isinstance(thing, list | tuple):
        entries = enumerate(thing)
    elif is_dataclass(thing) or isinstance(thing, Namespace | SimpleNamespace):
        entries = getattr(thing, "__dict__", {}).items()
    else:
        return
    if id(thing) not in seen:
        seen[id(thing)], entries = thing, list(entries)
        yield {key: value for key, value in entries if _is_plain(value)}
        for _, value in entries:
            yield from _tables(value, seen)


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_nested
