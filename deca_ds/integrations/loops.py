"""What a hand-written loop cannot know: that it is one of several, and that blocks take turns."""

import logging
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from deca_ds.algorithm.blocks import FEWEST_STEPS
from deca_ds.algorithm.schedule import INNER_STEPS, Schedule
from deca_ds.errors import ConfigError
from deca_ds.integrations.hooks import Hook, around
from deca_ds.integrations.loaders import Loaders
from deca_ds.optimizer import DECA
from deca_ds.world import World

logger = logging.getLogger("deca_ds")


class Loop:
    """Follows the optimizers of a process that is one of several clients."""

    def __init__(self, world: World) -> None:
        self.world = world
        #: The newest DECA of this world.
        self.optimizer: DECA | None = None
        self._first = True
        self._loaders = Loaders(world)
        around("deca_ds.optimizer.deca:DECA.__init__", self._create)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)

    def _create(self, create: Hook, optimizer: DECA, *args: Any, **kwargs: Any) -> None:
        create(optimizer, *args, **kwargs)
        if optimizer.world is self.world:
            self.optimizer, self._first = optimizer, True

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self.optimizer is None and not isinstance(optimizer, DECA):
            raise ConfigError(
                f"this run has {self.world.clients} clients, but {type(optimizer).__name__} does not gossip, so each "
                'would train a model of its own. Put "optimizer": {"type": "DECA"} in the DeepSpeed config and '
                "pass no optimizer object, or use deca_ds.DECA(model) in a plain loop"
            )
        if self.optimizer is None or optimizer is not self.optimizer:
            return
        if not self._first:
            self._loaders.keep_aligned()
        elif epoch := self._loaders.find_training_loader():
            _reach_every_block(self.optimizer, epoch)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self.optimizer is None or optimizer is not self.optimizer or not self._first:
            return
        self._first = False
        told = self.world.gather(float(self.optimizer.grad_norm))
        norms = [norm for peer, norm in told.items() if peer.shard == 0]
        if (
            len(set(norms)) == 1 < len(norms)
            and 0 < norms[0] < float("inf")
            and not self._loaders.found
            and self.world.is_leader
        ):
            logger.warning(
                "All clients computed the same gradient. Their batches do not come from a DataLoader with indices, "
                "so make the data or its seed depend on deca_ds.current_world().client."
            )


def _reach_every_block(optimizer: DECA, epoch: int) -> None:
    """A run of unknown length lasts an epoch at least, so a round must not take longer than that."""
    blocks, config = len(optimizer.blocks), optimizer.config
    if not (optimizer.steps or config.total_steps or config.inner_steps) and epoch < blocks * INNER_STEPS:
        optimizer.schedule = Schedule(blocks, max(epoch, blocks * FEWEST_STEPS), blocks, None)
