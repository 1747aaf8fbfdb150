"""Every client has a rank 0 that saves. Here each gets a place of its own to write to, and to read back."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from deca_ds.integrations.hooks import Hook, around, rewrite
from deca_ds.world import World

_DISTRIBUTED_CHECKPOINT = "torch.distributed.checkpoint.filesystem"
#: Functions, each with its argument that names a folder.
_FOLDERS = {
    "transformers.modeling_utils:PreTrainedModel.save_pretrained": "save_directory",
    "transformers.configuration_utils:PreTrainedConfig.save_pretrained": "save_directory",
    "transformers.generation.configuration_utils:GenerationConfig.save_pretrained": "save_directory",
    "transformers.tokenization_utils_base:PreTrainedTokenizerBase.save_pretrained": "save_directory",
    "transformers.processing_utils:ProcessorMixin.save_pretrained": "save_directory",
    "transformers.trainer:Trainer.save_model": "output_dir",
    "peft.peft_model:PeftModel.save_pretrained": "save_directory",
    "accelerate.accelerator:Accelerator.save_model": "save_directory",
    "accelerate.accelerator:Accelerator.save_state": "output_dir",
    "accelerate.accelerator:Accelerator.load_state": "input_dir",
    "accelerate.utils.dataclasses:ProjectConfiguration.set_directories": "project_dir",
    "torch.utils.tensorboard.writer:SummaryWriter.__init__": "log_dir",
    f"{_DISTRIBUTED_CHECKPOINT}:_FileSystemWriter.__init__": "path",
    f"{_DISTRIBUTED_CHECKPOINT}:_FileSystemWriter.reset": "checkpoint_id",
}


def install(world: World) -> None:
    if world.local_client == 0:
        return
    for target, argument in _FOLDERS.items():
        rewrite(target, **{argument: partial(_own_folder, world)})
    around("deepspeed.monitor.csv_monitor:csvMonitor.setup_log_dir", partial(_own_csv_logs, world))
    rewrite("torch:save", f=partial(_file_to_write, world))
    rewrite("accelerate.accelerator:Accelerator.save", f=partial(_file_to_write, world))
    # What this client never wrote, such as pretrained weights, is read from where the script says.
    rewrite("torch:load", f=partial(_file_to_read, world))
    rewrite(f"{_DISTRIBUTED_CHECKPOINT}:FileSystemReader.__init__", path=partial(_folder_to_read, world))
    rewrite(
        f"{_DISTRIBUTED_CHECKPOINT}:FileSystemReader.reset", checkpoint_id=partial(_folder_to_read, world)
    )


def _is_local(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and "://" not in str(path)


def _own_folder(world: World, path: Any) -> Any:
    if _is_local(path):
        return str(world.own_path(path))
    if isinstance(path, str):  # Path would fold the two slashes of a URL
        scheme, _, rest = path.partition("://")
        return f"{scheme}://{world.own_path(rest)}"
    return path


def _own_file(world: World, path: Any) -> Path:
    return world.own_path(Path(path).parent) / Path(path).name


def _file_to_write(world: World, path: Any) -> Any:
    if not _is_local(path):
        return path
    own = _own_file(world, path)
    own.parent.mkdir(parents=True, exist_ok=True)
    return own


def _file_to_read(world: World, path: Any) -> Any:
    return _own_file(world, path) if _is_local(path) and _own_file(world, path).exists() else path


def _folder_to_read(world: World, path: Any) -> Any:
    own = _own_folder(world, path)
    return path if _is_local(own) and not Path(own).exists() else own


def _own_csv_logs(world: World, set_up: Hook, monitor: Any, *args: Any, **kwargs: Any) -> Any:
    """The job's name is the last part of the path, whether or not the config gives the rest."""
    monitor.job_name = str(world.own_path(monitor.job_name))
    return set_up(monitor, *args, **kwargs)
