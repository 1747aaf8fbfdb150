"""accelerate on several clients, and on CPUs."""

from typing import Any

from accelerate import Accelerator, DistributedType
from accelerate.utils import DummyOptim, DummyScheduler
from torch.utils.data import DataLoader

from deca_ds.errors import ConfigError
from deca_ds.integrations.outputs import own_folder
from deca_ds.integrations.sampling import has_batch_order, keep_in_step, shuffles
from deca_ds.model_status import status_of
from deca_ds.optimizer import DECA
from deca_ds.patches import Original, slip_in
from deca_ds.world import current_world


def find_backend(find: Original, *args: Any, **kwargs: Any) -> Any:
    """Without a GPU accelerate overlooks the process group, and every rank takes itself for the only one."""
    backend, kind = find(*args, **kwargs)
    return ("gloo", DistributedType.MULTI_CPU) if kind == DistributedType.NO else (backend, kind)


def initialize(stock: Original, accelerator: Any, *args: Any, **kwargs: Any) -> None:
    slip_in(accelerator, DecaAccelerator)
    stock(accelerator, *args, **kwargs)


class DecaAccelerator(Accelerator):
    def prepare(self, *things: Any, **kwargs: Any) -> Any:
        world = current_world()
        optimizer = next((thing for thing in things if isinstance(thing, DECA | DummyOptim)), None)
        if isinstance(optimizer, DECA) and (
            world.shards > 1 or self.distributed_type in ("DEEPSPEED", "FSDP")
        ):
            raise ConfigError(
                "accelerate and Trainer would clip and save a DECA object as if one rank held all of its state; "
                'name it in a DeepSpeed config instead: "optimizer": {"type": "DECA"}'
            )
        if optimizer is None or world.clients == 1:
            return super().prepare(*things, **kwargs)
        for scheduler in things:
            if isinstance(scheduler, DummyScheduler) and scheduler.total_num_steps is not None:
                # Counted from this client's own loader, and for all of its ranks together.
                ranks = 1 if self.split_batches else world.shards
                longest = max(world.gather(-(-scheduler.total_num_steps // ranks)).values())
                scheduler.total_num_steps = longest * ranks
        prepared = super().prepare(*things, **kwargs)
        # The training loader is known here only if it shuffles. Any other is found out at the first step.
        for index, thing in enumerate(things):
            if isinstance(thing, DataLoader) and has_batch_order(thing) and shuffles(thing.batch_sampler):
                keep_in_step(prepared[index], self.gradient_accumulation_steps)
                break
        return prepared

    def prepare_model(self, model: Any, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        """Keeps DDP off a model under DECA: DDP fixes the set of trained parameters once and for all."""
        under_deca = status_of(model).optimizer is not None
        return super().prepare_model(model, device_placement, evaluation_mode or under_deca)

    @property
    def project_dir(self) -> Any:
        return own_folder(super().project_dir)

    @property
    def logging_dir(self) -> Any:
        return self.project_dir if super().logging_dir == super().project_dir else super().logging_dir

    def save_model(self, model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        return super().save_model(model, own_folder(save_directory), *args, **kwargs)

    def save_state(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().save_state(own_folder(output_dir), *args, **kwargs)

    def load_state(self, input_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = input_dir and str(current_world().saved_path(input_dir))
        return super().load_state(folder, *args, **kwargs)
