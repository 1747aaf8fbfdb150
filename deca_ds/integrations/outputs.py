"""Every client has a rank 0 that saves. Here each writes the clients' average to a place of its own."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from deca_ds.errors import LinkError
from deca_ds.integrations.loops import loop_of
from deca_ds.patches import Original
from deca_ds.world import current_world


def own_folder(path: Any) -> Any:
    world = current_world()
    if _is_local(path):
        return path if (own := world.own_path(path)) == Path(path) else str(own)
    if isinstance(path, str) and world.local_client:  # Path would fold the two slashes of a URL
        scheme, _, rest = path.partition("://")
        return f"{scheme}://{world.own_path(rest)}"
    return path


def _is_local(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and "://" not in str(path)


def _own_file(path: Any) -> Path:
    return current_world().own_path(Path(path).parent, remember=False) / Path(path).name


def _file_to_write(path: Any) -> Any:
    if not _is_local(path) or (own := _own_file(path)) == Path(path):
        return path
    own.parent.mkdir(parents=True, exist_ok=True)
    return own


def _file_to_read(path: Any) -> Any:
    """What this client never wrote, such as pretrained weights, is read from where the script says."""
    return own if _is_local(path) and (own := _own_file(path)).exists() else path


def _redirect(index: int, change: Callable[[Any], Any], call: Original, /, *args: Any, **kwargs: Any) -> Any:
    """Pass the argument at `index` through `change`, whether it comes by position or by name."""
    if index < len(args):
        args = (*args[:index], change(args[index]), *args[index + 1 :])
    elif (name := list(inspect.signature(call).parameters)[index]) in kwargs:
        kwargs[name] = change(kwargs[name])
    return call(*args, **kwargs)


write_folder = partial(_redirect, 1, own_folder)
write_file = partial(_redirect, 1, _file_to_write)
read_file = partial(_redirect, 0, _file_to_read)


def training_arguments(post_init: Original, args: Any) -> None:
    post_init(args)
    args.output_dir = own_folder(args.output_dir)


def checkpoint_writer(assign: Original, writer: Any, name: str, value: Any) -> None:
    assign(writer, name, type(value)(own_folder(value)) if name == "path" else value)


def checkpoint_reader(assign: Original, reader: Any, name: str, value: Any) -> None:
    if name == "path" and (not _is_local(own := own_folder(value)) or Path(own, ".metadata").exists()):
        value = type(value)(own)
    assign(reader, name, value)


def torch_save(save: Original, obj: Any, *args: Any, **kwargs: Any) -> None:
    with _holding_agreed([obj]):
        write_file(save, obj, *args, **kwargs)


def save_model(save: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Before transformers or PEFT rename and merge the weights, after which nothing would recognise them."""
    with _holding_agreed(model if kwargs.get("state_dict") is None else kwargs["state_dict"]):
        return write_folder(save, model, *args, **kwargs)


class _Flattened(dict[str, Any]):
    #: Raised once the file is written: this client's own weights are better than none.
    failure: LinkError | None = None


def safetensors_weights(flatten: Original, tensors: dict[str, Any], *args: Any) -> _Flattened:
    flattened = _Flattened()
    try:
        with _holding_agreed(tensors):
            # These outlive the block, as safetensors needs: it reads their memory later.
            flattened |= flatten(
                {k: v.detach() if torch.is_tensor(v) else v for k, v in tensors.items()}, *args
            )
    except LinkError as error:
        flattened.failure = error
    return flattened


def safetensors_file(serialize: Original, flattened: _Flattened, *args: Any, **kwargs: Any) -> None:
    write_file(serialize, flattened, *args, **kwargs)
    if flattened.failure:
        raise flattened.failure


@contextmanager
def _holding_agreed(thing: Any) -> Iterator[None]:
    """Inside, the weights in `thing` are the clients' average. No container is rebuilt, so any can be saved."""
    loop, failure = loop_of(current_world()), None
    try:
        agreed = loop.agreed_values(thing)
    except LinkError as error:
        agreed, failure = {}, error
    own, nested = {tensor: tensor.data for tensor in agreed}, loop.saving
    try:
        loop.saving = True
        for tensor, mean in agreed.items():
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = mean if mean.is_inference() == tensor.is_inference() else mean.clone()
        yield
    finally:
        loop.saving = nested
        for tensor, values in own.items():
            tensor.data = values
    if failure:
        raise LinkError(
            f"saved this client's own weights, not the clients' average: {failure}. Save on every client, "
            "under `if torch.distributed.get_rank() == 0`, or call the optimizer's finish() first"
        ) from failure
