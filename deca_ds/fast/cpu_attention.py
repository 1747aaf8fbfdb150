"""Causal attention as tiled matrix products. torch's CPU kernel is several times slower, above all in backward."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deca_ds.fast.ops import product
from deca_ds.fast.stream import Stream

#: Queries in a tile, of all heads that share a key head. Keys past its last token are never touched.
_QUERIES = 384
#: Scores in a tile, where it can hold several key heads or examples. They should stay in the processor's cache.
_SCORES = 1 << 19


class _Tile(NamedTuple):
    #: Which (example, key head) pairs of a group, and which of their tokens ask and are seen.
    pairs: slice
    queries: slice
    keys: slice


class Attention(torch.autograd.Function):
    """Saves only q, k and v, each [row, head, feature]. Scores and softmax are in fp32, as in flash attention."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, stream: Stream, scale: float, window: int | None
    ) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.stream, ctx.scale, ctx.window = stream, scale, window
        layout = _Layout(stream, k.shape[1])
        queries, keys, values = layout.gather(q), layout.gather(k), layout.gather(v)
        output = torch.empty_like(queries)
        with torch.autocast("cpu", enabled=False):
            for q_, k_, v_, out in layout.groups(q.shape[2], queries, keys, values, output):
                for (pairs, asking, seen), weights in _weights(q_, k_, scale, window):
                    out[pairs, asking].flatten(1, 2).copy_(_product(weights, v_[pairs, seen, 0].mT))
        return output.index_select(0, layout.firsts).view(q.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """With w the weights and ds = softmax'(grad @ v.T): dv = w.T @ grad, dk ~ ds.T @ q, dq ~ ds @ k."""
        q, k, v = ctx.saved_tensors
        layout = _Layout(ctx.stream, k.shape[1])
        queries, keys, values = layout.gather(q), layout.gather(k), layout.gather(v)
        # Only a row's first place gave its output, so padding and repeats of a shared prefix get no gradient.
        grads = torch.zeros_like(queries).index_copy_(0, layout.firsts, grad.reshape(len(layout.firsts), -1))
        sums = (torch.empty_like(queries), *keys.new_zeros((2, *keys.shape), dtype=torch.float32))
        with torch.autocast("cpu", enabled=False):
            for q_, k_, v_, g_, dq, dk, dv in layout.groups(q.shape[2], queries, keys, values, grads, *sums):
                for (pairs, asking, seen), weights in _weights(q_, k_, ctx.scale, ctx.window):
                    g = g_[pairs, asking].flatten(1, 2)
                    ds = torch._softmax_backward_data(
                        _product(g, v_[pairs, seen, 0]), weights, -1, weights.dtype
                    )
                    dq[pairs, asking].flatten(1, 2).copy_(_product(ds, k_[pairs, seen, 0].mT))
                    dk[pairs, seen, 0].add_(_product(ds.mT, q_[pairs, asking].flatten(1, 2).mT))
                    dv[pairs, seen, 0].add_(_product(weights.mT, g.mT))
        dq = sums[0].index_select(0, layout.firsts).view(q.shape)
        dk, dv = (
            x.new_zeros(len(layout.firsts), x.shape[1]).index_add_(0, layout.index, x).view(k.shape)
            for x in sums[1:]
        )
        return dq.mul_(ctx.scale), dk.mul_(ctx.scale), dv, None, None, None


class _Layout:
    """Orders the heads by group, example, key head and token, so that each product reads plain matrices."""

    def __init__(self, stream: Stream, key_heads: int) -> None:
        self.index, self.shapes, self.firsts = stream.grouped(key_heads)

    def gather(self, x: Tensor) -> Tensor:
        return x.reshape(len(self.firsts), -1).index_select(0, self.index)

    def groups(self, size: int, *tensors: Tensor) -> Iterator[list[Tensor]]:
        """Views of gathered tensors: [pair, token, head of that key head, feature]."""
        sizes = [pairs * length for pairs, length in self.shapes]
        for shape, *parts in zip(self.shapes, *(x.split(sizes) for x in tensors), strict=True):
            yield [part.view(*shape, -1, size) for part in parts]


def _weights(q: Tensor, k: Tensor, scale: float, window: int | None) -> Iterator[tuple[_Tile, Tensor]]:
    """Tile by tile, the attention weights [pair, query, key]."""
    count, length, heads, _ = q.shape
    tokens = min(length, max(1, _QUERIES // heads // 16) * 16)
    together = max(1, _SCORES // (tokens * heads * length))
    for first in range(0, count, together):
        pairs = slice(first, first + together)
        queries, keys = q[pairs].float() * scale, k[pairs, :, 0].float()
        for start in range(0, length, tokens):
            stop, oldest = min(length, start + tokens), 0 if window is None else max(0, start - window + 1)
            scores = _product(queries[:, start:stop].flatten(1, 2), keys[:, oldest:stop])
            by_token = scores.unflatten(1, (-1, heads))
            by_token[..., start - oldest :].add_(_mask(stop - start, 0, True))
            if window is not None:
                by_token[..., : stop - start].add_(_mask(stop - start, start - oldest - window, False))
            yield _Tile(pairs, slice(start, stop), slice(oldest, stop)), scores.softmax(-1).to(q.dtype)


@lru_cache(64)
def _mask(size: int, diagonal: int, ahead: bool) -> Tensor:
    """[token, 1, key]: minus infinity above the diagonal if `ahead`, else on and below it."""
    hidden = torch.full((size, size), -torch.inf, dtype=torch.float32, device="cpu")
    return (hidden.triu(diagonal + 1) if ahead else hidden.tril(diagonal))[:, None]


def _product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b.T for each pair."""
    return product(a[0], b[0])[None] if len(a) == 1 else torch.bmm(a, b.mT)
