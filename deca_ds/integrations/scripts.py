"""Everything that makes an ordinary training script safe on several clients."""

from functools import cache
from typing import Any

import torch.distributed as dist

from deca_ds.integrations import accelerate, outputs, trainer, trl
from deca_ds.integrations.agreed_saves import AgreedSaves
from deca_ds.integrations.hooks import Hook, around
from deca_ds.integrations.loops import Loop
from deca_ds.world import World


@cache
def install(world: World) -> None:
    """Hook each library as the script imports it."""
    around("torch.distributed:init_process_group", _unless_joined)
    accelerate.install(world)
    trainer.install(world)
    trl.install()
    if world.clients > 1:
        outputs.install(world)
        loop = Loop(world)
        if world.shard == 0:
            AgreedSaves(loop)


def _unless_joined(init_process_group: Hook, *args: Any, **kwargs: Any) -> None:
    if not dist.is_initialized():
        init_process_group(*args, **kwargs)
