"""Whole weights on every rank: plain PyTorch and ZeRO stages 0 to 2. The block's state is still sharded."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from deca_ds.algorithm.pieces import Piece
from deca_ds.algorithm.tiles import sum_of_bits
from deca_ds.sharding.base import Shards
from deca_ds.sharding.buckets import reduce_gradients, share_weights


class Replicated(Shards):
    def weight_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.parameters.values())

    def read(self, name: str) -> Tensor:
        parameter = self.parameters[name]
        if not parameter.is_contiguous():
            parameter.data = parameter.data.contiguous()
        return parameter.detach().view(-1)[slice(*self.span(name))]

    def store(self, values: Mapping[Piece, Tensor]) -> None:
        if self.layout.ranks == 1:
            super().store(values)
        else:
            share_weights(self, values)

    def full(self, name: str) -> Tensor:
        return self.parameters[name].detach()

    def checksums(self) -> list[int]:
        # Of this rank's own copy, so that ranks of one client that differ are found too.
        return torch.stack([sum_of_bits(p.detach().reshape(-1)) for p in self.parameters.values()]).tolist()

    def gradients(self, pieces: Sequence[Piece]) -> Iterator[tuple[Piece, Tensor]]:
        return reduce_gradients(self, pieces)
