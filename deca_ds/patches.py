"""Every patch of another library, and why no callback, subclass or hook of that library serves.

A target is patched when its library is imported, and the handler is imported at the first call, so a script
pays only for the libraries that it uses. A handler takes the original function, then the call's arguments.
"""

import functools
from collections.abc import Callable
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, NamedTuple

from wrapt import register_post_import_hook, resolve_path

Original = Callable[..., Any]


class Patch(NamedTuple):
    target: str
    #: Within `integrations`, unless its module is spelt out. For a target that is not a function, it makes the
    #: new value from the old.
    handler: str
    why: str


#: Once there is a DECA optimizer.
FREEZING = tuple(
    Patch(
        f"{kind}.{name}",
        f"deca_ds.optimizer.freezing:{handler}",
        "freezing a block that waits leaves no trace",
    )
    for kind in ("torch.nn.parameter:Parameter", "torch.distributed.tensor:DTensor")
    for name, handler in (("requires_grad", "noting_flag"), ("requires_grad_", "noting_call"))
)

#: Wherever DECA runs under DeepSpeed.
DEEPSPEED = (
    Patch(
        "deepspeed.runtime.engine:DeepSpeedEngine.__init__",
        "deepspeed_engine:initialize",
        "`initialize` takes no engine class, and optimizers cannot be registered",
    ),
    Patch(
        "deepspeed.comm.torch:build_shm_op",
        "deepspeed_engine:no_shared_memory_op",
        "nothing switches off the minute that a CPU spends compiling an op which training never calls",
    ),
)

#: Once a DECA engine at ZeRO-3 runs on a CPU.
CPU_ZERO3 = (
    Patch(
        "deepspeed.comm.comm:cdb.all_gather_function",
        "deepspeed_engine:gather_by_broadcasts",
        "unlike FSDP2, ZeRO-3 takes no custom all-gather",
    ),
)

#: After `init_distributed`.
SCRIPTS = (
    Patch(
        "multiprocessing.context:_default_context._default_context",
        "startup:fork_by_default",
        "`set_start_method` would make the script's own call of it fail",
    ),
    Patch(
        "torch.distributed:init_process_group",
        "startup:unless_joined",
        "a second call is an error, and an unedited script makes one",
    ),
    Patch(
        "accelerate.state:PartialState._prepare_backend",
        "accelerate:find_backend",
        "the one setting that finds a group of CPUs, `cpu=True`, turns DeepSpeed off",
    ),
    Patch(
        "accelerate.accelerator:Accelerator.__init__",
        "accelerate:initialize",
        "the script names the class, so our subclass is slipped in",
    ),
    Patch(
        "transformers.trainer:Trainer.__init__",
        "trainer:initialize",
        "the script names the class, so our subclass, which adds the callbacks, is slipped in",
    ),
)

_NO_HOOK = "every client has a rank 0 that makes this call, and nothing is told its path"
_FILESYSTEM = "torch.distributed.checkpoint.filesystem"

#: After `init_distributed` with several clients.
CLIENTS = (
    Patch(
        "torch.utils.data.dataloader:DataLoader.__iter__",
        "loops:iterate",
        "a hand-written loop shows its loader to nobody",
    ),
    Patch(
        "transformers.training_args:TrainingArguments.__post_init__",
        "outputs:training_arguments",
        "scripts look for checkpoints in `output_dir` before there is a Trainer",
    ),
    Patch("torch:save", "outputs:torch_save", _NO_HOOK),
    Patch("torch:load", "outputs:read_file", _NO_HOOK),
    Patch(f"{_FILESYSTEM}:_FileSystemWriter.__setattr__", "outputs:checkpoint_writer", _NO_HOOK),
    Patch(f"{_FILESYSTEM}:FileSystemReader.__setattr__", "outputs:checkpoint_reader", _NO_HOOK),
    Patch("torch.utils.tensorboard.writer:SummaryWriter.__init__", "outputs:write_folder", _NO_HOOK),
    # Not `save_file` and `load_file` themselves, which scripts and libraries have already imported by name.
    Patch("safetensors.torch:_flatten_as_ptr", "outputs:safetensors_weights", _NO_HOOK),
    Patch("safetensors.torch:serialize_file", "outputs:safetensors_file", _NO_HOOK),
    Patch("safetensors.torch:safe_open", "outputs:read_file", _NO_HOOK),
    Patch("transformers.modeling_utils:PreTrainedModel.save_pretrained", "outputs:save_model", _NO_HOOK),
    Patch("peft.peft_model:PeftModel.save_pretrained", "outputs:save_model", _NO_HOOK),
    *(
        Patch(f"transformers.{owner}.save_pretrained", "outputs:write_folder", _NO_HOOK)
        for owner in (
            "configuration_utils:PreTrainedConfig",
            "generation.configuration_utils:GenerationConfig",
            "tokenization_utils_base:PreTrainedTokenizerBase",
            "processing_utils:ProcessorMixin",
        )
    ),
)


@functools.cache
def apply(patches: tuple[Patch, ...]) -> None:
    for patch in patches:
        register_post_import_hook(functools.partial(_replace, patch), patch.target.partition(":")[0])


@functools.cache
def handler_of(patch: Patch) -> Any:
    return resolve_name(patch.handler if "." in patch.handler else f"deca_ds.integrations.{patch.handler}")


def _replace(patch: Patch, module: ModuleType) -> None:
    owner, name, original = resolve_path(module, patch.target.partition(":")[2])

    @functools.wraps(original, updated=())
    def patched(*args: Any, **kwargs: Any) -> Any:
        return handler_of(patch)(original, *args, **kwargs)

    setattr(owner, name, patched if callable(original) else handler_of(patch)(original))


def slip_in(instance: Any, *ours: type) -> None:
    """Give `instance` our subclasses of a library's class, below any subclass of the script's own."""
    theirs = type(instance)
    if issubclass(ours[-1], theirs):
        instance.__class__ = ours[-1]
    elif not issubclass(theirs, ours[-1]):
        bases = ours if theirs in ours else (theirs, *ours)
        instance.__class__ = type(theirs.__name__, bases, {"__module__": theirs.__module__})
