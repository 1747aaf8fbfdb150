"""Row-wise functions that are worth fusing: by csrc/rowwise.c on a CPU, and by torch.compile on a GPU."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from deca_ds.fast import native

logger = logging.getLogger("deca_ds")

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled_on_gpu(plain: Function) -> Function:
    """Compiles at the first call on a GPU, for any number of rows."""
    chosen: Callable[..., Any] | None = None

    @wraps(plain)
    def function(first: Tensor, *rest: Any) -> Any:
        nonlocal chosen
        if not first.is_cuda:
            return plain(first, *rest)
        from torch._dynamo.exc import TorchDynamoException

        chosen = chosen or torch.compile(plain, dynamic=True)
        try:
            return chosen(first, *rest)
        except TorchDynamoException as error:  # no Triton, or no C compiler for it
            logger.warning("%s runs unfused, since torch.compile failed: %s", plain.__name__, error)
            chosen = plain
            return plain(first, *rest)

    return cast(Function, function)


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """gain * x / rms(x), and 1 / rms(x). `gain` is fp32."""
    if not native.serves(x):
        return _rms_norm(x, gain, eps)
    output, scale = x.new_empty(x.shape), gain.new_empty((*x.shape[:-1], 1))
    native.call(
        "rms_norm", x.dtype, scale.numel(), x.shape[-1], x.contiguous(), gain, float(eps), output, scale
    )
    return output, scale


@compiled_on_gpu
def _rms_norm(x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    wide = x.float()
    scale = (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (wide * scale * gain).to(x.dtype), scale


def rms_norm_backward(grad: Tensor, x: Tensor, gain: Tensor, scale: Tensor) -> Tensor:
    if not native.serves(x):
        return _rms_norm_backward(grad, x, gain, scale)
    dx = x.new_empty(x.shape)
    sizes = (scale.numel(), x.shape[-1])
    native.call("rms_norm_backward", x.dtype, *sizes, grad.contiguous(), x.contiguous(), gain, scale, dx)
    return dx


@compiled_on_gpu
def _rms_norm_backward(grad: Tensor, x: Tensor, gain: Tensor, scale: Tensor) -> Tensor:
    unit, grad = x * scale, grad * gain
    return ((grad - unit * (grad * unit).mean(-1, keepdim=True)) * scale).to(x.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up, for contiguous tensors of one shape and dtype."""
    if not native.serves(gate):
        return _swiglu(gate, up)
    output = torch.empty_like(gate)
    native.call("swiglu", gate.dtype, gate.numel(), gate, up, output)
    return output


@compiled_on_gpu
def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    if not native.serves(gate):
        return _swiglu_backward(grad, gate, up)
    dgate, dup = torch.empty_like(gate), torch.empty_like(up)
    native.call("swiglu_backward", gate.dtype, gate.numel(), grad.contiguous(), gate, up, dgate, dup)
    return dgate, dup


@compiled_on_gpu
def _swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate) * grad


def cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss and logsumexp, and softmax(logits) - onehot(targets), which may overwrite `logits`."""
    if not native.serves(logits):
        return _cross_entropy(logits, targets)
    losses, totals = torch.empty(2, len(logits), dtype=torch.float32, device="cpu")
    native.call("cross_entropy", logits.dtype, *logits.shape, logits, targets, losses, totals)
    return losses, totals, logits


@compiled_on_gpu
def _cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    wide = logits.float()
    totals = wide.logsumexp(1)
    chosen = torch.arange(wide.shape[1], device=wide.device) == targets[:, None]
    slopes = (wide - totals[:, None]).exp() - chosen.float()
    return totals - wide.gather(1, targets[:, None])[:, 0], totals, slopes.to(logits.dtype)


@compiled_on_gpu
def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding of the leading features of x[row, head], by angles [row, feature]."""
    width = cos.shape[-1]
    first, second = x[..., :width].chunk(2, dim=-1)
    turned = x[..., :width] * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]
    return torch.cat([turned.to(x.dtype), x[..., width:]], dim=-1)
