"""Row-wise functions. A GPU compiles them for large tensors; elsewhere that would cost more than it gains."""

import logging
from collections.abc import Callable
from functools import wraps
from threading import Lock
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

logger = logging.getLogger("deca_ds")

#: Elements from which fusing repays the seconds of compiling, and the slower call.
_LARGE = 2**24
#: Simulated clients are threads, and tracing sets flags of the whole process.
_one_thread = Lock()


def compiled_on_gpu[Function: Callable[..., Any]](plain: Function) -> Function:
    """Compiles at the first call, for any number of rows."""
    chosen: Callable[..., Any] | None = None

    @wraps(plain)
    def function(first: Tensor, *rest: Any) -> Any:
        nonlocal chosen
        if not (first.is_cuda and first.numel() >= _LARGE):
            return plain(first, *rest)
        from torch._dynamo.exc import TorchDynamoException

        chosen = chosen or torch.compile(plain, dynamic=True)
        try:
            with _one_thread:
                return chosen(first, *rest)
        except TorchDynamoException as error:  # no Triton, or no C compiler
            logger.warning("%s runs unfused, since torch.compile failed: %s", plain.__name__, error)
            chosen = plain
            return plain(first, *rest)

    return cast(Function, function)


@compiled_on_gpu
def rms_norm(x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """gain * x / rms(x), and 1 / rms(x). `gain` is fp32."""
    wide = x.to(torch.float32, copy=True)
    scale = (torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / x.shape[-1] + eps).rsqrt()
    return wide.mul_(scale).mul_(gain).to(x.dtype), scale


@compiled_on_gpu
def rms_norm_backward(grad: Tensor, x: Tensor, gain: Tensor, scale: Tensor) -> Tensor:
    wide, grad = x.float(), grad.to(torch.float32, copy=True).mul_(gain)
    along = (grad * wide).mean(-1, keepdim=True) * scale.square()
    return grad.sub_(wide * along).mul_(scale).to(x.dtype)


@compiled_on_gpu
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate).mul_(up)


@compiled_on_gpu
def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate).mul_(grad)


@compiled_on_gpu
def cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss and logsumexp, in fp32. Overwrites `logits` with softmax(logits) - onehot(targets)."""
    wide, targets = logits.float(), targets[:, None]
    p = wide.softmax(1)
    # The largest probability gives the denominator without a second exponential, and cannot underflow.
    top, excess = wide.amax(1), -p.amax(1).log()
    losses = top - wide.gather(1, targets)[:, 0] + excess
    logits.copy_(p).scatter_(1, targets, (-losses).expm1().to(logits.dtype)[:, None])
    return losses, top + excess


@compiled_on_gpu
def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding of the leading features of x[row, head]; `sin` comes with its first half negated."""
    width = cos.shape[-1]
    part = x if width == x.shape[-1] else x[..., :width]
    turned = torch.addcmul(part * cos, part.roll(width // 2, -1), sin).to(x.dtype)
    return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], dim=-1)
