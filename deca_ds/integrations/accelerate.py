"""accelerate on several clients, and on CPUs."""

from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from deca_ds.errors import ConfigError
from deca_ds.integrations.hooks import Hook, around
from deca_ds.integrations.sampling import has_batch_order, keep_in_step, shuffles
from deca_ds.model_status import status_of
from deca_ds.optimizer import DECA
from deca_ds.world import World


def install(world: World) -> None:
    around("accelerate.state:PartialState._prepare_backend", _find_backend)
    around("accelerate.accelerator:Accelerator.prepare", partial(_prepare, world))
    around("accelerate.accelerator:Accelerator.prepare_model", _prepare_model)


def _find_backend(find: Hook, state: Any, *args: Any, **kwargs: Any) -> Any:
    """Without a GPU accelerate overlooks the process group, and every rank takes itself for the only one."""
    from accelerate import DistributedType

    backend, kind = find(state, *args, **kwargs)
    return ("gloo", DistributedType.MULTI_CPU) if kind == DistributedType.NO else (backend, kind)


def _prepare(world: World, prepare: Hook, accelerator: Any, *things: Any, **kwargs: Any) -> Any:
    from accelerate.utils import DummyOptim, DummyScheduler

    optimizer = next((thing for thing in things if isinstance(thing, DECA | DummyOptim)), None)
    if optimizer is None:
        return prepare(accelerator, *things, **kwargs)
    if isinstance(optimizer, DECA) and (
        world.shards > 1 or accelerator.distributed_type in ("DEEPSPEED", "FSDP")
    ):
        raise ConfigError(
            "accelerate and Trainer would clip and save a DECA object as if one rank held all of its state; "
            'name it in a DeepSpeed config instead: "optimizer": {"type": "DECA"}'
        )
    if world.clients == 1:
        return prepare(accelerator, *things, **kwargs)
    for scheduler in things:
        if isinstance(scheduler, DummyScheduler) and scheduler.total_num_steps is not None:
            # Counted from this client's own loader, and for all of its ranks together.
            ranks = 1 if accelerator.split_batches else world.shards
            longest = max(world.gather(-(-scheduler.total_num_steps // ranks)).values())
            scheduler.total_num_steps = longest * ranks
    prepared = prepare(accelerator, *things, **kwargs)
    # The training loader is known here only if it shuffles. Any other is found out at the first step.
    for index, thing in enumerate(things):
        if isinstance(thing, DataLoader) and has_batch_order(thing) and shuffles(thing.batch_sampler):
            keep_in_step(prepared[index], accelerator.gradient_accumulation_steps)
            break
    return prepared


def _prepare_model(
    prepare: Hook, accelerator: Any, model: Any, device_placement: Any = None, evaluation_mode: bool = False
) -> Any:
    """Keeps DDP off a model under DECA: DDP fixes the set of trained parameters once and for all."""
    return prepare(
        accelerator, model, device_placement, evaluation_mode or status_of(model).optimizer is not None
    )
