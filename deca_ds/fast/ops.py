"""A layer's operations, each keeping as little as it can for the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from deca_ds.fast import int8, kernels

_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
#: oneDNN builds a kernel for each new shape, which only a product of this many multiplications repays.
_LARGE = 1 << 22
#: Takes a parameter's gradient in place of autograd: its attribute's name, and the rows of its two factors.
type Note = Callable[[str, Tensor | None, Tensor], None]


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, outside autograd."""
    # torch gives fp32 to MKL, which leaves AVX-512 unused on AMD processors.
    if _ONEDNN and x.is_cpu and x.dtype == torch.float32 and len(x) * weight.numel() >= _LARGE:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return torch.mm(x, weight.t()) if bias is None else torch.addmm(bias, x, weight.t())


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """The operands of a matrix product, in the precision that autocast would give it."""
    device = tensors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensors
    return tuple(x if x is None else x.to(torch.get_autocast_dtype(device)) for x in tensors)


class Linear(torch.autograd.Function):
    """y = x W^T + bias + (x a^T) b. With `rounding`, the products by W are in 8 bits, and so is the x that it saves.

    Saves the parameter itself, not a view, so that ZeRO-3 can free it until the backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        a: Tensor | None,
        b: Tensor | None,
        transposed: bool,
        rounding: int8.Weight | None,
        note: Note | None,
    ) -> Tensor:
        matrix, kept, scales, thin = weight.t() if transposed else weight, x, None, None
        if rounding:
            (kept, scales), y = int8.rounded(x), rounding.forward(x, matrix)
            y = y if bias is None else y.add_(bias)
        else:
            y = product(x, matrix, bias)
        if a is not None and b is not None:
            y.addmm_(thin := torch.mm(x, a.t()), b)
        needed = ctx.needs_input_grad[1] or a is not None
        ctx.save_for_backward(kept if needed else None, scales, weight, a, b, thin)
        ctx.transposed, ctx.rounding, ctx.note = transposed, rounding, note
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, scales, weight, a, b, thin = ctx.saved_tensors
        matrix, dx, needs = weight.t() if ctx.transposed else weight, None, ctx.needs_input_grad
        # Each gradient is left^T right.
        pairs: dict[str, tuple[Any, Tensor]] = {"bias": (None, grad)} if needs[2] else {}
        if needs[1]:
            pairs["weight"] = (x, grad) if ctx.transposed else (grad, x)
        if a is not None:
            dthin = torch.mm(grad, b.t())
            scaled = dthin if scales is None else (dthin * scales).to(dthin.dtype)
            pairs |= {"a": (scaled, x.to(dthin.dtype)), "b": (thin, grad)}
        if needs[0]:
            dx = ctx.rounding.backward(grad, matrix) if ctx.rounding else product(grad, matrix.t())
            if a is not None:
                dx.addmm_(dthin, a)
        found = {name: (ctx.note or _gradient)(name, *pair) for name, pair in pairs.items()}
        return dx, *map(found.get, ("weight", "bias", "a", "b")), None, None, None


def _gradient(name: str, left: Tensor | None, right: Tensor) -> Tensor:
    if left is None:
        return right.sum(0)
    return product(left.t(), right.t()) if name == "weight" else torch.mm(left.t(), right)


class RMSNorm(torch.autograd.Function):
    """y = (weight + offset) * x / rms(x). Saves x in its own precision, not in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, offset: float, eps: float) -> Tensor:
        gain = weight.float() + offset
        output, scale = kernels.rms_norm(x, gain, eps)
        ctx.save_for_backward(x, gain, scale)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, scale = ctx.saved_tensors
        dweight = (x * scale).mul_(grad).flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        return kernels.rms_norm_backward(grad, x, gain, scale), dweight, None, None


class SwiGLU(torch.autograd.Function):
    """silu(gate) * up. Recomputes silu(gate) in place of saving it."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return kernels.swiglu(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return kernels.swiglu_backward(grad, *ctx.saved_tensors)
