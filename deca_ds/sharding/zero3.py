"""Weights partitioned by ZeRO stage 3. DeepSpeed gathers them for compute; gradients are reduced here."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from deca_ds.algorithm.pieces import Piece
from deca_ds.sharding.base import Shards
from deca_ds.sharding.buckets import reduce_gradients


class Zero3(Shards):
    def __init__(self, model: nn.Module, rank: int, ranks: int, partitioner: Any) -> None:
        """`partitioner` is the engine's `DeepSpeedZeRoOffload`."""
        super().__init__(model, rank, ranks)
        self._partitioner = partitioner

    def _shape(self, parameter: Any) -> tuple[int, ...]:
        return tuple(parameter.ds_shape)

    def read(self, name: str) -> Tensor:
        start, stop = self.span(name)
        parameter: Any = self.parameters[name]
        padded: Tensor = parameter.ds_tensor.detach()
        return padded[: stop - start]

    def store(self, values: Mapping[Piece, Tensor]) -> None:
        # A gathered copy (persistent, prefetched, or kept for reuse) would silently go stale.
        arriving: Any = self.model.ds_inflight_param_registry
        for piece in values:
            parameter: Any = self.parameters[piece.name]
            if parameter in arriving:
                arriving.pop(parameter).wait()
            parameter.ds_active_sub_modules.clear()
            parameter.partition()
        super().store(values)
        if self.device.type == "cuda":  # DeepSpeed gathers on a stream of its own
            written = torch.cuda.current_stream(self.device).record_event()
            self._partitioner.get_param_coordinator().wait_for_external_allgather_dependencies([written])

    def gradients(self, pieces: Sequence[Piece]) -> Iterator[tuple[Piece, Tensor]]:
        self.end_backward()
        return reduce_gradients(self, pieces)

    def end_backward(self) -> None:
        self._partitioner.release_backward_leftovers()

    def train_only(self, names: Collection[str]) -> None:
        super().train_only(names)
        # Backward now stops elsewhere. The old trace would keep and prefetch layers that it no longer needs.
        self._partitioner.partition_all_parameters()
        coordinator = self._partitioner.get_param_coordinator()
        if not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()
