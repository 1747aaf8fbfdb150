"""Which rank of a client holds which slice of a block."""

from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from deca_ds.errors import ConfigError
from deca_ds.sharding.aliased import COMMON, Aliased
from deca_ds.sharding.base import Shards
from deca_ds.sharding.fsdp2 import Fsdp2
from deca_ds.sharding.replicated import Replicated


def find_shards(model: nn.Module, rank: int, ranks: int) -> Shards:
    """The sharding of a model that no DeepSpeed engine runs."""
    if isinstance(model, nn.parallel.DistributedDataParallel | FullyShardedDataParallel):
        raise ConfigError(
            f"{type(model).__name__} cannot follow a changing block. Give DECA the bare model, whose gradients "
            "it averages over the client's ranks itself, or shard the model with fully_shard"
        )
    if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        raise ConfigError(
            'this model is partitioned by ZeRO-3; put "optimizer": {"type": "DECA"} in its config'
        )
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        return Fsdp2(model, rank, ranks)
    return (Aliased if hasattr(model, COMMON) else Replicated)(model, rank, ranks)
