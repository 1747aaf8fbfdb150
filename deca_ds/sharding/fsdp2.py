"""Weights sharded by `torch.distributed.fsdp.fully_shard` over the client's ranks."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard

from deca_ds.algorithm.pieces import Piece
from deca_ds.errors import ConfigError
from deca_ds.sharding.base import Shards
from deca_ds.sharding.gathering import FsdpAllGather


class Fsdp2(Shards):
    cut = "rows"

    def __init__(self, model: nn.Module, rank: int, ranks: int) -> None:
        self._units: list[Any] = [module for module in model.modules() if isinstance(module, FSDPModule)]
        self._reshard()
        for unit in self._units:
            # FSDP2 fixes each unit's gradient dtype once, from the parameters that are trainable then.
            unit._get_fsdp_state()._lazy_init()
        super().__init__(model, rank, ranks)
        for name, parameter in self.parameters.items():
            if not (
                isinstance(parameter, DTensor)
                and parameter.placements == (Shard(0),)
                and dist.get_process_group_ranks(parameter.device_mesh.get_group()) == list(range(ranks))
            ):
                raise ConfigError(
                    f"{name} is not sharded by rows over this client's {ranks} ranks; call fully_shard on the "
                    "root module too, after init_distributed, with its default mesh and placement"
                )
        if self.device.type == "cpu":
            for unit in self._units:
                unit.set_custom_all_gather(FsdpAllGather())

    @property
    def device(self) -> torch.device:
        # Not the parameters', which are on the host under CPU offload.
        device: torch.device = self._units[0]._get_fsdp_state()._device
        return device

    def read(self, name: str) -> Tensor:
        return _local(self.parameters[name])

    def store(self, values: Mapping[Piece, Tensor]) -> None:
        self._reshard({piece.name for piece in values})
        super().store(values)
        if self.device.type != "cpu":
            # FSDP2 orders its gathers after earlier writes only at the start of the root's forward pass.
            written = torch.accelerator.current_stream()
            for unit in self._units:
                unit._get_fsdp_state()._comm_ctx.all_gather_copy_in_stream.wait_stream(written)

    def gradients(self, pieces: Sequence[Piece]) -> Iterator[tuple[Piece, Tensor]]:
        for piece in pieces:
            parameter = self.parameters[piece.name]
            gradient, parameter.grad = parameter.grad, None
            if gradient is not None:
                yield piece, piece.take(_local(gradient), self.span(piece.name)[0])

    def computing(self, name: str) -> Tensor | None:
        groups = filter(None, (unit._get_fsdp_state()._fsdp_param_group for unit in self._units))
        held = (held for group in groups for held in group.fsdp_params)
        return getattr(
            next(x for x in held if x.sharded_param is self.parameters[name]), "_unsharded_param", None
        )

    def train_only(self, names: Collection[str]) -> None:
        self._reshard()
        super().train_only(names)

    def gate(self, layer: nn.Module) -> nn.Module:
        gathered_early = any(unit._get_fsdp_state()._states_to_forward_prefetch for unit in self._units)
        alone = isinstance(layer, FSDPModule) and len(layer._get_fsdp_state()._modules) == 1
        return layer if alone and not gathered_early else self.model

    def _reshard(self, names: Collection[str] | None = None) -> None:
        """Drop gathered copies, which would go stale: of all parameters, or of the units that hold `names`."""
        wanted = None if names is None else {id(self.parameters[name]) for name in names}
        for unit in self._units:
            group = unit._get_fsdp_state()._fsdp_param_group
            if wanted is None or (
                group and any(id(held.sharded_param) in wanted for held in group.fsdp_params)
            ):
                unit.reshard()


def _local(tensor: Tensor) -> Tensor:
    assert isinstance(tensor, DTensor)
    with torch.no_grad():
        return tensor.to_local().detach().view(-1)
