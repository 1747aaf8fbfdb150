"""What the optimizer does to its model: freezing, stopping backward, and holding readers until a step lands."""

from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from deca_ds.algorithm.blocks import enclosing, find_layers
from deca_ds.model_status import status_of
from deca_ds.optimizer.freezing import Freezer
from deca_ds.sharding.base import Shards


def restore_trainable(model: nn.Module) -> None:
    """Undo the freezing that an earlier optimizer left on this model, or on the one it was copied from."""
    seen = status_of(model)
    if seen.optimizer is not None:
        seen.optimizer.release()
    elif seen.trainable is not None:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in seen.trainable)


class _Hook:
    """Calls `action`. In a copy or pickle of the model it does nothing, instead of dragging the optimizer along."""

    def __init__(self, action: Callable[[], None] | None = None) -> None:
        self.action = action

    def __call__(self, *_: Any) -> None:
        if self.action:
            self.action()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class ModelHooks:
    def __init__(self, optimizer: Any, shards: Shards, on_load: Callable[[], None]) -> None:
        self._shards = shards
        self._model = model = shards.model
        self._layers = set(find_layers(model))
        uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
        self._tied = {name for name, p in shards.parameters.items() if uses[id(p)] > 1}
        self._settle = _Hook(optimizer.settle)
        self._gates: list[RemovableHandle] = []
        self.freezer = Freezer(shards)
        self._handles = [
            model.register_forward_pre_hook(_Hook(self._check_frozen)),
            model.register_forward_pre_hook(_Hook(self._keep_backward_short)),
            model.register_load_state_dict_post_hook(_Hook(on_load)),
        ]
        self.status = status_of(model)
        self.status.optimizer = optimizer
        self.status.trainable = self.freezer.trainable

    def activate(self, names: Collection[str]) -> None:
        self.status.active = frozenset(names)
        self.freezer.train_only(self.status.active)

    def close_gates(self, names: Collection[str]) -> None:
        """Until `open_gates`, whatever is about to read or replace these parameters settles first."""
        modules = set()
        for name in names:
            # A layer's weights are read within the layer. Others may be read anywhere: tied heads are.
            layer = enclosing(name, self._layers)
            inside = layer and name not in self._tied
            modules.add(self._shards.gate(self._model.get_submodule(layer or "")) if inside else self._model)
            modules.add(self._model.get_submodule(name.rpartition(".")[0]))
        for module in modules:
            self._gates += [
                module.register_forward_pre_hook(self._settle, prepend=True),
                module.register_state_dict_pre_hook(self._settle),
                module.register_load_state_dict_pre_hook(self._settle),
            ]

    def open_gates(self) -> None:
        while self._gates:
            self._gates.pop().remove()

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self.freezer.release()
        self.status.forget_optimizer()

    def _check_frozen(self) -> None:
        if self._model.training and torch.is_grad_enabled():
            self.freezer.check()

    def _keep_backward_short(self) -> None:
        """transformers' activation checkpointing makes the embeddings' output require a gradient, which sends
        backward through every layer. Checkpointing that is not re-entrant has no need of it."""
        model: Any = self._model
        if not getattr(model, "_require_grads_hooks", None):
            return
        model.disable_input_require_grads()
        for module in model.modules():
            checkpoint = vars(module).get("_gradient_checkpointing_func")
            if isinstance(checkpoint, partial) and checkpoint.keywords.get("use_reentrant", True):
                module._gradient_checkpointing_func = partial(checkpoint, use_reentrant=False)
