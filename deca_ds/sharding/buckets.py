"""Collectives over many pieces at once: one row of a bucket for each rank."""

from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from deca_ds.algorithm.pieces import Piece
from deca_ds.sharding.base import Shards
from deca_ds.sharding.gathering import all_gather

BUCKET_SIZE = 2**25

#: Each piece with the first column that it fills.
Bucket = list[tuple[Piece, int]]


def reduce_gradients(
    shards: Shards, pieces: Sequence[Piece], given: dict[str, Tensor] | None = None
) -> Iterator[tuple[Piece, Tensor]]:
    """Turn whole local gradients into slices of the client's mean, summing in fp32. Of `given` ones, it is the sum.

    It runs after backward rather than from hooks: a rank whose expert got no token adds zeros, in step.
    """
    ranks = shards.layout.ranks
    if ranks == 1:
        for piece in pieces:
            if (gradient := _pop_gradient(shards, piece, given)) is not None:
                yield piece, piece.take(gradient, 0)
        return
    for bucket, width in _buckets(shards, pieces):
        rows = torch.zeros(ranks, width, dtype=torch.float32, device=shards.device)
        for piece, column in bucket:
            if (gradient := _pop_gradient(shards, piece, given)) is not None:
                for rank, row in enumerate(rows):
                    start, stop = shards.layout.span(piece.shape, rank)
                    _cells(shards, row, piece, column, rank).copy_(piece.take(gradient[start:stop], start))
        mean = _reduce_scatter(rows).div_(ranks if given is None else 1)
        for piece, column in bucket:
            yield piece, _cells(shards, mean, piece, column, shards.rank)


def share_weights(shards: Shards, values: Mapping[Piece, Tensor]) -> None:
    """Write every rank's slices into this rank's whole parameters."""
    ranks = shards.layout.ranks
    for bucket, width in _buckets(shards, list(values)):
        mine = shards.parameters[bucket[0][0].name].new_zeros(width)
        for piece, column in bucket:
            _cells(shards, mine, piece, column, shards.rank).copy_(values[piece])
        rows = mine.new_empty(ranks, width)
        all_gather(rows.view(-1), mine)
        for piece, column in bucket:
            whole = shards.parameters[piece.name].detach().view(-1)
            for rank, row in enumerate(rows):
                start, stop = shards.layout.span(piece.shape, rank)
                piece.put(whole[start:stop], start, _cells(shards, row, piece, column, rank))


def _reduce_scatter(rows: Tensor) -> Tensor:
    if rows.is_cpu:
        # gloo's reduce-scatter is a whole all-reduce, at twice the traffic.
        received = torch.empty_like(rows)
        dist.all_to_all_single(received, rows)
        return received.sum(0)
    mine = rows.new_empty(rows.shape[1])
    dist.reduce_scatter_tensor(mine, rows.view(-1))
    return mine


def _pop_gradient(shards: Shards, piece: Piece, given: dict[str, Tensor] | None) -> Tensor | None:
    parameter = shards.parameters[piece.name]
    gradient, parameter.grad = parameter.grad if given is None else given.pop(piece.name, None), None
    return None if gradient is None else gradient.to_dense().reshape(-1)


def _cells(shards: Shards, row: Tensor, piece: Piece, column: int, rank: int) -> Tensor:
    low, high = shards.layout.part(piece, rank)
    return row[column : column + high - low]


def _buckets(shards: Shards, pieces: Sequence[Piece]) -> Iterator[tuple[Bucket, int]]:
    """Runs of pieces of one dtype, with the width that each run needs."""
    bucket: Bucket = []
    width = 0
    for piece in pieces:
        mixed = bucket and shards.parameters[piece.name].dtype != shards.parameters[bucket[0][0].name].dtype
        if mixed or width * shards.layout.ranks >= BUCKET_SIZE:
            yield bucket, width
            bucket, width = [], 0
        bucket.append((piece, width))
        parts = (shards.layout.part(piece, rank) for rank in range(shards.layout.ranks))
        width += max(high - low for low, high in parts)
    if bucket:
        yield bucket, width
