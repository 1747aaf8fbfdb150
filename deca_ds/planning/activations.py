"""What a forward pass keeps for backward, counted by running the real step on tensors without values."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from deca_ds.adapters.adapter import adapters_in
from deca_ds.algorithm.blocks import find_layers
from deca_ds.data.batches import IGNORED, MicroBatch
from deca_ds.errors import ConfigError
from deca_ds.fast import fast_step
from deca_ds.fast.attention import attend, is_usual


@dataclass(frozen=True)
class Activations:
    """Of one micro-batch, in bytes."""

    #: What each layer keeps when it is trained, and when backward only passes through it.
    trained: dict[str, int]
    passed: dict[str, int]
    #: What the embedding, the last norm and the loss keep.
    outside: int
    #: The input of one layer, and its rows.
    boundary: int
    rows: int
    #: Rows that reach the output head.
    predictions: int
    fast: bool

    @property
    def working(self) -> int:
        """Short-lived tensors of the layer being computed. Each that it keeps gets a gradient of its size."""
        return max(self.trained.values(), default=0)

    def kept(self, active: Collection[str], lowest: int, checkpointing: bool) -> tuple[int, int]:
        """After the forward pass, and in the first layer of a backward pass that ends in the `lowest`-th."""
        reached = [(self.trained if name in active else self.passed)[name] for name in self.trained][lowest:]
        if not reached:
            return self.outside, self.outside
        saved = self.outside + (len(reached) * self.boundary if checkpointing else sum(reached))
        return saved, saved + self.working + max(reached) * checkpointing


def trace(model: Any, batch: MicroBatch, on_gpu: bool) -> Activations:
    """`model` is on the meta device, in training mode and without checkpointing. It is left all trainable."""
    step = fast_step(model)
    with _WithoutValues(on_gpu):
        step.verify()
    fast = step.is_fast
    if fast:
        inputs, predictions = batch, int((batch["labels"] != IGNORED).sum())
    else:
        # The plain step pads every example to the longest.
        positions = batch["position_ids"]
        ids = torch.zeros(
            int((positions == 0).sum()), int(positions.max()) + 1, dtype=torch.long, device="meta"
        )
        inputs, predictions = {"input_ids": ids, "labels": ids}, ids.numel()

    def forward() -> None:
        with _WithoutValues(on_gpu):
            model(**inputs)

    model.requires_grad_(False).get_input_embeddings().requires_grad_(True)
    passed, _ = _saved_by_layer(model, forward)
    model.requires_grad_(True)
    trained, entering = _saved_by_layer(model, forward)
    return Activations(
        {name: trained[name] for name in entering},
        {name: passed[name] for name in entering},
        trained[None],
        boundary=max((hidden.nbytes for hidden in entering.values()), default=0),
        rows=max((hidden.shape[:-1].numel() for hidden in entering.values()), default=1),
        predictions=predictions,
        fast=fast,
    )


def _saved_by_layer(
    model: nn.Module, forward: Callable[[], None]
) -> tuple[dict[Any, int], dict[str, Tensor]]:
    """Bytes that autograd saves within each layer (under None, outside them), and each layer's input."""
    saved: dict[str | None, int] = defaultdict(int)
    entering: dict[str, Tensor] = {}
    factors = [factor for adapter in adapters_in(model).values() for factor in (adapter.a, adapter.b)]
    seen = {tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers(), *factors)}
    current: str | None = None

    def enter(name: str | None, module: nn.Module, args: tuple[Any, ...], *_: Any) -> None:
        nonlocal current
        current = name
        if name and args:
            entering[name] = args[0]

    def count(tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage()) not in seen:
            seen.add(storage)
            saved[current] += storage.nbytes()

    hooks = []
    for name in find_layers(model):
        layer = model.get_submodule(name)
        hooks += [layer.register_forward_pre_hook(partial(enter, name))]
        hooks += [layer.register_forward_hook(partial(enter, None))]
    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda nothing: nothing):
            forward()
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"{type(model).__name__} cannot be planned, since its step does not run without values ({reason}). "
            "Train for a few steps instead, and read peak_memory_bytes in summary.json"
        ) from None
    finally:
        for hook in hooks:
            hook.remove()
    return saved, entering


class _KeepsItsInputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return torch.empty_like(inputs[0])


class _WithoutValues(TorchFunctionMode):
    """Makes the meta device take the routes of a real one."""

    def __init__(self, on_gpu: bool) -> None:
        super().__init__()
        self._on_gpu = on_gpu

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is attend:
            _, q, k, v, _, _, _, *unusual = args
            # A CPU's many small tiles would take long to trace, and leave nothing behind.
            if is_usual(q, v, *unusual) and not self._on_gpu:
                return _KeepsItsInputs.apply(q.clone(), k.clone(), v)
            with self:
                return unwrap(attend)(*args)
        if function is nn.functional.scaled_dot_product_attention:
            names = ("query", "key", "value", "attn_mask", "dropout_p")
            given = dict(zip(names, args, strict=False)) | (kwargs or {})
            # On its own the meta device keeps every attention weight, as only a CPU with dropout does.
            if self._on_gpu or not given.get("dropout_p"):
                fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
                output = fused(given["query"], given["key"], given["value"])[0]
                return output[..., : given["value"].shape[-1]]
        # transformers asks whether all positions belong to one example, and they do.
        if function is Tensor.__bool__ and args[0].is_meta:
            return True
        return function(*args, **kwargs or {})
