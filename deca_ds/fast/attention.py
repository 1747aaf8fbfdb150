"""Causal attention within each example of a stream, by the fastest route that the device has."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import wrap_torch_function
from torch.utils.checkpoint import checkpoint

from deca_ds.fast import cpu_attention, kernels
from deca_ds.fast.stream import Stream

Angles = tuple[Tensor, Tensor] | None
_QUERIES = 256


@wrap_torch_function(
    lambda stream, q, *_: (q,)
)  # so that the mode in which `deca-ds plan` traces sees the call
def attend(
    stream: Stream,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    angles: Angles,
    scale: float,
    window: int | None,
    dropout: float,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """All tensors are [row, head, feature]. A token sees the last `window` tokens, itself included.

    Scores may have a soft `cap`, and each head one more score in its softmax, among the `sinks`, that has no value.
    """
    q, k = q.to(v.dtype), k.to(v.dtype)
    window = window if window is not None and window < stream.longest else None
    if angles is not None:
        q, k = kernels.rotate(q, *angles), kernels.rotate(k, *angles)
    if is_usual(q, v, dropout, cap, sinks):
        if has_flash(v):
            return _flash(stream, q, k, v, scale, window)
        if v.is_cpu and v.dtype in (torch.float32, torch.bfloat16):
            return cpu_attention.Attention.apply(q, k, v, stream, scale, window)
    kernel: Callable[..., Tensor] = F.scaled_dot_product_attention
    if cap or sinks is not None:
        kernel = partial(_written_out, cap=cap, sinks=sinks)
    return _padded(stream, q, k, v, window, partial(kernel, dropout_p=dropout, scale=scale))


def is_usual(
    q: Tensor, v: Tensor, dropout: float, cap: float | None = None, sinks: Tensor | None = None
) -> bool:
    return not (dropout or cap) and sinks is None and q.shape[-1] == v.shape[-1]


def has_flash(v: Tensor) -> bool:
    if v.is_meta:  # `deca-ds plan` traces the step without weights
        return v.dtype != torch.float32
    return (
        v.is_cuda
        and v.itemsize == 2
        and v.shape[-1] % 8 == 0
        and v.shape[-1] <= 128
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(v.device) >= (8, 0)
    )


def _flash(stream: Stream, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
    # The operator behind torch.nn.attention.varlen, whose wrapper takes no grouped heads in torch 2.11.
    bounds, longest = stream.bounds, stream.longest
    if stream.shared:
        q, k, v = (x.index_select(0, stream.tokens) for x in (q, k, v))
    reach = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    output: Tensor = torch.ops.aten._flash_attention_forward(
        q, k, v, bounds, bounds, longest, longest, 0.0, True, False, scale=scale, **reach
    )[0]
    return output.index_select(0, stream.firsts) if stream.shared else output


def _padded(
    stream: Stream, q: Tensor, k: Tensor, v: Tensor, window: int | None, kernel: Callable[..., Tensor]
) -> Tensor:
    index, shapes, back = stream.grouped(1)
    # Given grouped heads, a GPU without flash attention would fall back to a kernel of quadratic memory.
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    groups = (x.index_select(0, index).split([count * length for count, length in shapes]) for x in (q, k, v))
    outputs = []
    for shape, *parts in zip(shapes, *groups, strict=True):
        mask = None
        if window is not None:
            mask = q.new_ones((shape[1], shape[1]), dtype=torch.bool).tril().triu(1 - window)
        q, k, v = (part.unflatten(0, shape).transpose(1, 2) for part in parts)
        outputs.append(kernel(q, k, v, mask, is_causal=mask is None).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, back)


def _written_out(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    is_causal: bool,
    dropout_p: float,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """No kernel of torch's has a cap or sinks. The scores exist for a few queries at a time, and again in backward."""

    def attended(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, start: int) -> Tensor:
        stop = start + q.shape[2]
        seen = (
            q.new_ones((q.shape[2], stop), dtype=torch.bool).tril(start)
            if mask is None
            else mask[start:stop, :stop]
        )
        scores = q @ k[:, :, :stop].mT * scale
        scores = ((scores / cap).tanh() * cap if cap else scores).float().masked_fill(~seen, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
        return F.dropout(scores.softmax(-1)[..., :stop], dropout_p).to(v.dtype) @ v[:, :, :stop]

    sinks = None if sinks is None else sinks.to(torch.float32, copy=True)
    again: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": bool(dropout_p) and not q.is_meta}
    parts = enumerate(q.split(_QUERIES, 2))
    return torch.cat(
        [checkpoint(attended, part, k, v, sinks, at * _QUERIES, **again) for at, part in parts], 2
    )
