"""What a hand-written loop cannot know: that it is one of several, and that blocks take turns."""

import atexit
import logging
import sys
from contextlib import suppress
from functools import cache
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from deca_ds.algorithm.blocks import FEWEST_STEPS
from deca_ds.algorithm.schedule import INNER_STEPS, Schedule
from deca_ds.errors import ConfigError, DecaError
from deca_ds.integrations.agreed_weights import agreed_values
from deca_ds.integrations.loaders import Loaders
from deca_ds.model_status import status_of
from deca_ds.optimizer import DECA
from deca_ds.patches import Original
from deca_ds.world import World, current_world

logger = logging.getLogger("deca_ds")


class Loop:
    """Follows the optimizers of a process that is one of several clients."""

    def __init__(self, world: World) -> None:
        self.world = world
        #: The newest DECA of this world.
        self.optimizer: DECA | None = None
        self.loaders = Loaders(world)
        #: Set during a save, so that the saves which it makes in turn do not average again.
        self.saving = False
        self._first = True
        world.optimizer_hooks.append(self._follow)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        atexit.register(self._before_leaving)

    def _follow(self, optimizer: DECA) -> None:
        self.optimizer, self._first, optimizer.model_is_saved_agreed = optimizer, True, True

    def agreed_values(self, thing: Any) -> dict[Tensor, Tensor]:
        optimizer = self.optimizer
        if self.saving or self.world.shard or not optimizer:
            return {}
        return (
            agreed_values(thing, optimizer)
            if status_of(optimizer.shards.model).optimizer is optimizer
            else {}
        )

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
            self.loaders.keep_aligned()
        elif epoch := self.loaders.find_training_loader(self.optimizer):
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
            and not self.loaders.found
            and self.world.is_leader
        ):
            logger.warning(
                "All clients computed the same gradient. Their batches do not come from a DataLoader with indices, "
                "so make the data or its seed depend on deca_ds.current_world().client."
            )

    def _before_leaving(self) -> None:
        optimizer, world = self.optimizer, self.world
        if optimizer is None or world.shard or world.closed or hasattr(sys, "last_value"):
            return
        optimizer.membership.leave()
        # Serve a last save that only some clients make, as under `if local_rank == 0`.
        with suppress(DecaError):  # nobody is saving, and they have left
            self.agreed_values(optimizer.shards.model)
        reached, blocks = optimizer.schedule.reached(optimizer.steps), len(optimizer.blocks)
        if 0 < reached < blocks and not optimizer.config.total_steps and world.is_leader:
            logger.warning(
                "The run's %d steps trained only %d of %d blocks. Set 'total_steps' to fit the blocks to it.",
                *(optimizer.steps, reached, blocks),
            )


loop_of = cache(Loop)


def iterate(stock: Original, loader: Any) -> Any:
    return loop_of(current_world()).loaders.iterate(stock, loader)


def _reach_every_block(optimizer: DECA, epoch: int) -> None:
    """A run of unknown length lasts an epoch at least, so a round must not take longer than that."""
    blocks, config = len(optimizer.blocks), optimizer.config
    if not (optimizer.steps or config.total_steps or config.inner_steps) and epoch < blocks * INNER_STEPS:
        optimizer.schedule = Schedule(blocks, max(epoch, blocks * FEWEST_STEPS), blocks, None)
