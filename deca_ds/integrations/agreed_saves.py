"""A script that saves in the middle of a block, on rank 0 alone, gets the clients' average."""

import atexit
import logging
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from deca_ds.errors import DecaError, LinkError
from deca_ds.integrations.hooks import Hook, around
from deca_ds.integrations.loops import Loop
from deca_ds.model_status import status_of
from deca_ds.optimizer import DECA

logger = logging.getLogger("deca_ds")


class AgreedSaves:
    """For the first rank of each client."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._averaged_at: int | None = None
        around("transformers.modeling_utils:PreTrainedModel.save_pretrained", self._save_pretrained)
        around("peft.peft_model:PeftModel.save_pretrained", self._save_pretrained)
        around("accelerate.accelerator:Accelerator.save", self._accelerator_save)
        around("torch:save", self._torch_save)
        atexit.register(self.before_leaving)

    def _save_pretrained(self, save: Hook, model: Any, *args: Any, **kwargs: Any) -> Any:
        if status_of(model).optimizer is None:
            return save(model, *args, **kwargs)
        given = kwargs.pop("state_dict", None)
        weights = model.state_dict() if given is None else given
        return self._write(weights, lambda agreed: save(model, *args, state_dict=agreed, **kwargs))

    def _accelerator_save(self, save: Hook, accelerator: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
        return self._write(obj, lambda agreed: save(accelerator, agreed, *args, **kwargs))

    def _torch_save(self, save: Hook, obj: Any, *args: Any, **kwargs: Any) -> Any:
        return self._write(obj, lambda agreed: save(agreed, *args, **kwargs))

    def _write(self, thing: Any, write: Callable[[Any], Any]) -> Any:
        optimizer = self._loop.optimizer
        if optimizer is None or not _holds_own_weights(thing, optimizer):
            return write(thing)
        self._averaged_at = optimizer.steps
        try:
            agreed = optimizer.agreed_state_dict(thing)
        except LinkError as error:
            self._loop.optimizer = None  # `write` may come back here
            write(thing)
            raise LinkError(
                f"saved this client's own weights, not the clients' average: {error}. Save on every client, "
                "under `if torch.distributed.get_rank() == 0`, or call the optimizer's finish() first"
            ) from error
        return write(agreed)

    def before_leaving(self) -> None:
        """Serve a last save that only some clients make, as under `if local_rank == 0`."""
        optimizer, world = self._loop.optimizer, self._loop.world
        if optimizer is None or world.closed or hasattr(sys, "last_value"):
            return
        if optimizer.membership:
            optimizer.membership.leave(optimizer.steps, optimizer.config.total_steps)
        elif optimizer.steps != self._averaged_at:
            with suppress(DecaError):  # nobody is saving, and they have left
                # Whole parameters only: gathering shards would wait for ranks that may be gone.
                if _holds_own_weights(weights := optimizer.shards.parameters, optimizer):
                    optimizer.agreed_state_dict(weights)
        reached, blocks = optimizer.schedule.reached(optimizer.steps), len(optimizer.blocks)
        if 0 < reached < blocks and not optimizer.config.total_steps and world.is_leader:
            logger.warning(
                "The run's %d steps trained only %d of %d blocks. Set 'total_steps' to fit the blocks to it.",
                *(optimizer.steps, reached, blocks),
            )


def _holds_own_weights(thing: Any, optimizer: DECA) -> bool:
    """Whether this is a state dict, or part of one, with whole weights as this client has them now."""
    shards = optimizer.shards
    if not isinstance(thing, Mapping) or status_of(shards.model).optimizer is not optimizer:
        return False
    names = [name for name in shards.parameters if name in thing]
    if not names or not all(_is_whole(thing[name], shards.shapes[name]) for name in names):
        return False
    optimizer.settle()
    for name in names:
        given = thing[name].detach().reshape(-1)[slice(*shards.span(name))]
        if not torch.equal(given, shards.read(name).to(given)):
            return False
    return True


def _is_whole(value: Any, shape: tuple[int, ...]) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.shape == shape
