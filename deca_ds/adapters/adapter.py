"""One linear layer's adapter. Hooks make the layer compute, save and load as if its weight were W + B A.

They hold nothing of the optimizer, so a copy of the model is the model as it was when it was copied.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from deca_ds.algorithm.rounding import round_randomly
from deca_ds.algorithm.tiles import tile_size
from deca_ds.sharding.base import Layout

_KEY = "_deca_adapter"


class Adapter:
    def __init__(self, module: nn.Module, name: str, a: Tensor, b: Tensor) -> None:
        """`name` is the weight's. `a` is [rank, inputs], and `b` is [rank, outputs]: B transposed."""
        self.name, self.a, self.b, self.transposed = name, a, b, is_transposed(module)
        #: Whether the weight, for the moment, already holds B A.
        self.merged = False
        #: Set when B has been cleared, until the optimizer has seen that.
        self.cleared = False
        vars(module)[_KEY] = self
        self._handles = [
            module.register_forward_hook(_add_output, prepend=True, with_kwargs=True),
            module.register_state_dict_post_hook(_save_merged),
            module.register_load_state_dict_pre_hook(_clear_on_load),
        ]

    def remove(self, module: nn.Module) -> None:
        del vars(module)[_KEY]
        for handle in self._handles:
            handle.remove()

    def clear(self) -> None:
        """For a weight that is about to be replaced by a whole one."""
        self.b.detach().zero_()
        self.cleared = True

    @torch.no_grad()
    def added_to(self, weights: Tensor, start: int = 0) -> Tensor:
        """`weights` are the flattened W from element `start` on. Any sharding and any device give the same bits."""
        if not self.b.any():
            return weights
        left, right = map(_on_grid, (self.a, self.b) if self.transposed else (self.b, self.a))
        width, result = right.shape[1], torch.empty_like(weights)
        for low in range(0, len(weights), size := max(tile_size(right.device), width)):
            part, (row, column) = weights[low : low + size], divmod(start + low, width)
            change = left[:, row : row + -(-(column + len(part)) // width)].t() @ right
            total = change.view(-1)[column : column + len(part)].add_(part.to(change.device))
            total = total.to(torch.promote_types(part.dtype, torch.float32))
            result[low : low + size] = round_randomly(total, part.dtype, f"merged:{self.name}", start + low)
        return result


def adapter_of(module: nn.Module) -> Adapter | None:
    """If the module has one that its weight does not hold."""
    adapter: Adapter | None = vars(module).get(_KEY)
    return None if adapter is None or adapter.merged else adapter


def adapters_in(model: nn.Module) -> dict[str, Adapter]:
    """By the names of their weights."""
    found = ((path, vars(module).get(_KEY)) for path, module in model.named_modules())
    return {f"{path}.weight".removeprefix("."): adapter for path, adapter in found if adapter}


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's linear layers keep their weight as [inputs, outputs]."""
    return type(module).forward.__qualname__ == "Conv1D.forward"


def extend_zero_grad(model: nn.Module) -> None:
    """A loop may drop a batch with `model.zero_grad()`, which knows only registered parameters."""
    vars(model)["zero_grad"] = partial(_zero_grad, model)


def _zero_grad(model: nn.Module, set_to_none: bool = True) -> None:
    type(model).zero_grad(model, set_to_none)
    for adapter in adapters_in(model).values():
        adapter.a.grad = adapter.b.grad = None


def _on_grid(factor: Tensor) -> Tensor:
    """In fp64, with so few digits that the product of two factors is exact, whatever the order of its sums."""
    digits = (53 - (len(factor) - 1).bit_length()) // 2
    wide = factor.detach().double()
    unit = torch.ldexp(wide.new_ones(()), wide.abs().max().frexp().exponent - digits)
    return (wide / unit).round_().mul_(unit)


def _add_output(module: nn.Module, args: Any, kwargs: dict[str, Any], output: Tensor) -> Tensor | None:
    # The fast step passes `via`, and has added it.
    if (adapter := adapter_of(module)) is None or kwargs.get("via"):
        return None
    (x,) = args or kwargs.values()
    return output + F.linear(x, adapter.a.to(x)) @ adapter.b.to(x)


def _save_merged(module: nn.Module, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
    adapter, weight = adapter_of(module), state_dict.get(key := f"{prefix}weight")
    # Under ZeRO-3, a weight that has not been gathered is empty.
    if adapter is None or weight is None or not weight.numel() or not adapter.b.any():
        return
    if isinstance(weight, DTensor):
        mesh, state_dict[key] = weight.device_mesh, weight.detach().clone()
        start, _ = Layout("rows", mesh.size()).span(tuple(weight.shape), mesh.get_local_rank())
        rows = state_dict[key].to_local().view(-1)
        rows.copy_(adapter.added_to(rows, start))
    else:
        merged = adapter.added_to(weight.detach().reshape(-1)).view(weight.shape)
        state_dict[key] = merged.cpu() if _is_crowded(weight.device) else merged


def _is_crowded(device: torch.device) -> bool:
    """A GPU may have no room for a second copy of the model."""
    if device.type != "cuda":
        return False
    return 2 * torch.cuda.memory_allocated(device) > torch.cuda.get_device_properties(device).total_memory


def _clear_on_load(module: nn.Module, state_dict: Mapping[str, Any], prefix: str, *_: Any) -> None:
    if f"{prefix}weight" in state_dict:
        vars(module)[_KEY].clear()
