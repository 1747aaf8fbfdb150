"""Which stages of a model are trained, and which have changed."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from deca_ds.adapters.adapter import adapters_in
from deca_ds.fast.families import Family


class Stages:
    """A parameter belongs to the first stage that reads it. It is found anew each time: FSDP2 swaps them."""

    def __init__(self, model: Any, family: Family) -> None:
        base = model.base_model
        embedding = [base.get_input_embeddings()]
        if family.position_embedding:
            embedding.append(getattr(base, family.position_embedding))
        self.layers = len(getattr(base, family.stack))
        self._parts: list[list[nn.Module]] = [embedding, *([layer] for layer in getattr(base, family.stack))]
        self._model = model
        self._versions: list[Any] = [None] * len(self._parts)
        self._by_name: dict[str, int] = {}
        self._vouched = False

    def first_named(self, names: Collection[str]) -> int:
        """The first stage that reads one of these parameters."""
        if not self._by_name.keys() >= set(names):
            stage_of = {
                id(p): stage for stage in reversed(range(len(self._parts))) for p in self._parameters(stage)
            }
            named = self._model.named_parameters(remove_duplicate=False)
            self._by_name = {name: stage_of.get(id(p), len(self._parts)) for name, p in named}
        return min((self._by_name.get(name, 0) for name in names), default=len(self._parts))

    def vouch(self) -> None:
        """Let the next survey take the weights as unchanged. Now is too early: FSDP2 has yet to swap them."""
        self._vouched = True

    def survey(self) -> tuple[int, int]:
        """How many stages are frozen, and how many of those nobody has written to since the last survey.

        The last layer never counts as frozen: it runs at the predicting rows only, so cannot be stored.
        """
        device = "cuda" if torch.cuda.is_available() else "cpu"
        precision = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        frozen, written = self.layers, []
        for stage in range(self.layers):
            parameters = self._parameters(stage)
            if any(p.requires_grad for p in parameters) or any(map(adapters_in, self._parts[stage])):
                frozen = stage
                break
            versions = [precision, *((p._version, p.dtype, p.device) for p in parameters)]
            if versions != self._versions[stage]:
                self._versions[stage] = versions
                written.append(stage)
        vouched, self._vouched = self._vouched, False
        return frozen, self.layers if vouched else min(written, default=self.layers)

    def _parameters(self, stage: int) -> list[nn.Parameter]:
        return [p for module in self._parts[stage] for p in module.parameters()]
