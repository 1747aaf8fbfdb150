"""Causal attention within each example of a stream, by the fastest route that the device has."""

import ctypes
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from deca_ds.fast import kernels, native
from deca_ds.fast.stream import Stream

Angles = tuple[Tensor, Tensor] | None
#: The CPU kernel keeps several tiles of this width on the stack.
_LARGEST_HEAD = 256


def attend(
    stream: Stream,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    angles: Angles,
    scale: float,
    window: int | None,
    dropout: float,
) -> Tensor:
    """All tensors are [row, head, feature]. A token sees the last `window` tokens, itself included."""
    q, k = q.to(v.dtype), k.to(v.dtype)
    window = window if window is not None and window < stream.longest else None
    if not dropout and v.shape[-1] <= _LARGEST_HEAD and native.serves(v):
        return _Native.apply(q.contiguous(), k.contiguous(), v.contiguous(), stream, angles, scale, window)
    if angles is not None:
        q, k = kernels.rotate(q, *angles), kernels.rotate(k, *angles)
    if not dropout and _has_flash(v):
        return _flash(stream, q, k, v, scale, window)
    return _padded(stream, q, k, v, scale, window, dropout)


def _has_flash(v: Tensor) -> bool:
    return (
        v.is_cuda
        and v.dtype != torch.float32
        and v.shape[-1] % 8 == 0
        and v.shape[-1] <= 128
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(v.device) >= (8, 0)
    )


def _flash(stream: Stream, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
    # The operator behind torch.nn.attention.varlen, whose wrapper takes no grouped heads in torch 2.11.
    bounds, longest = stream.bounds.int(), stream.longest
    q, k, v = (x.index_select(0, stream.tokens) for x in (q, k, v))
    reach = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    output: Tensor = torch.ops.aten._flash_attention_forward(
        q, k, v, bounds, bounds, longest, longest, 0.0, True, False, scale=scale, **reach
    )[0]
    return output.index_select(0, stream.firsts)


def _padded(
    stream: Stream, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, dropout: float
) -> Tensor:
    index, shapes, back = stream.padded
    # Given grouped heads, a GPU without flash attention would fall back to a kernel of quadratic memory.
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    groups = (x.index_select(0, index).split([count * length for count, length in shapes]) for x in (q, k, v))
    outputs = []
    for shape, *parts in zip(shapes, *groups, strict=True):
        mask = None
        if window is not None:
            mask = q.new_ones((shape[1], shape[1]), dtype=torch.bool).tril().triu(1 - window)
        q, k, v = (part.unflatten(0, shape).transpose(1, 2) for part in parts)
        output = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=mask is None, scale=scale)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, back)


class _Problem(ctypes.Structure):
    """Mirrors `Problem` in csrc/attention.c."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("examples", "heads", "key_heads", "size", "rotary", "window")),
        ("scale", ctypes.c_double),
        *((name, ctypes.c_void_p) for name in ("bounds", "rows", "shared", "cos", "sin")),
        *((name, ctypes.c_void_p) for name in ("q", "k", "v", "out", "totals", "scratch")),
        ("scratch_size", ctypes.c_int64),
    )


class _Native(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> Tensor:
        tensors = (q, k, v, torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32))
        _launch("attention", tensors, (), *settings)
        ctx.save_for_backward(*tensors)
        ctx.settings = settings
        return tensors[3]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, *_ = tensors = ctx.saved_tensors
        tokens = ctx.settings[0].tokens
        dq, by_token = torch.empty_like(q), q.new_empty((2, len(tokens), *k.shape[1:]), dtype=torch.float32)
        _launch("attention_backward", tensors, (grad.contiguous(), dq, *by_token), *ctx.settings)
        dk, dv = (x.new_zeros(k.shape).index_add_(0, tokens, x).to(k.dtype) for x in by_token)
        return dq, dk, dv, *(None for _ in ctx.settings)


def _launch(
    kernel: str,
    tensors: tuple[Tensor, ...],
    more: tuple[Tensor, ...],
    stream: Stream,
    angles: Angles,
    scale: float,
    window: int | None,
) -> None:
    q, k = tensors[:2]
    room = native.call("attention_scratch", q.dtype, stream.longest, q.shape[2])
    scratch = q.new_empty((torch.get_num_threads(), room), dtype=torch.float32)
    cos, sin = angles or (q.new_empty(0),) * 2
    sizes = (len(stream.rows), q.shape[1], *k.shape[1:], cos.shape[-1], window or stream.longest)
    arrays = (stream.bounds, stream.tokens, torch.from_numpy(stream.shared), cos, sin, *tensors, scratch)
    native.call(kernel, q.dtype, _Problem(*sizes, scale, *(x.data_ptr() for x in arrays), room), *more)
