"""What the base model's files hold beyond the causal model that is trained: a vision tower, a processor."""

import copy
import hashlib
import json
import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import AutoConfig, PreTrainedModel
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

logger = logging.getLogger("deca_ds")

#: By name, since whatever else lies in the folder may be private.
SIDE_FILES = [
    *("*processor_config.json", "chat_template.json", "audio_tokenizer_config.json"),
    *("tokenizer.model", "tokenizer.model.v[0-9]", "spiece.model", "tekken.json", "vocab.json", "merges.txt"),
    *("configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py"),  # for an `auto_map`
    *("LICENSE*", "NOTICE*", "USE_POLICY*"),
]
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
#: Constants that old checkpoints stored, and that every loader now computes.
_CONSTANTS = (".attn.bias", ".attention.bias", ".masked_bias", ".rotary_emb.inv_freq")


class BaseModelFiles:
    """Opened before training, so that a fault shows early and the files need not outlast the run.

    The tensors are mapped, and take no memory until they are copied into the saved model.
    """

    def __init__(self, name: str, model: PreTrainedModel) -> None:
        self._model, folder = model, folder_of(name)
        self._config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if not Path(name).is_dir():
            try:
                # It warns unless some file matches.
                snapshot_download(name, revision=folder.name, allow_patterns=["config.json", *SIDE_FILES])
            except Exception as error:  # the network's errors share no base class
                logger.warning(f"The saved model gets only the cached side files of {name}: {error}")
        paths = [path for pattern in SIDE_FILES for path in folder.glob(pattern) if path.is_file()]
        self._side_files = {path.name: path.read_bytes() for path in paths}
        homes = {key: file for file in weight_files(folder) for key in load_state_dict(file, "meta")}
        self._names, unused = set(homes), _unused(homes, model)
        files = {file: load_state_dict(file) for file in {homes[key] for key in unused}}
        self.dropped = {key: files[homes[key]][key] for key in unused}

    def whole(self, trained: dict[str, Tensor]) -> dict[str, Tensor]:
        """The model's tensors under the names that the base stores them by, with those that it dropped."""
        state, prefix = revert_weight_conversion(self._model, trained), f"{self._model.base_model_prefix}."
        named = {
            prefix + name if name not in self._names and prefix + name in self._names else name: tensor
            for name, tensor in state.items()
        }
        return named | self.dropped

    def complete(self, folder: Path) -> None:
        """Add what `save_pretrained` has left out of `folder`."""
        own: Any = self._model.config
        if type(own) is not type(self._config):  # only the text model was loaded
            config = copy.deepcopy(self._config)
            config.dtype = config.get_text_config().dtype = own.dtype
            config.save_pretrained(folder)
        for name, content in self._side_files.items():
            if not (folder / name).exists():
                (folder / name).write_bytes(content)


def beside_the_text_model(model: PreTrainedModel) -> set[str]:
    """The parameters of the towers that some causal models, such as Gemma 3, load. Text never reaches them."""
    if model.config.get_text_config() is model.config:
        return set()
    text = set(map(id, chain(model.get_decoder().parameters(), model.get_output_embeddings().parameters())))
    return {name for name, parameter in model.named_parameters() if id(parameter) not in text}


def _unused(stored: Iterable[str], model: PreTrainedModel) -> list[str]:
    """The tensors with no place in the text model. `from_pretrained` is silent on those that it expects to drop."""
    held = dict(
        chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    )
    conversions = getattr(model, "_weight_conversions", None) or []
    renamings, converters = (
        [c for c in conversions if isinstance(c, kind)] for kind in (WeightRenaming, WeightConverter)
    )

    def places(key: str) -> set[str]:
        renamed = rename_source_key(key, renamings, converters, model.base_model_prefix, held)[0]
        return {renamed, rename_source_key(key, [], [], model.base_model_prefix, held)[0]}

    trained = held.keys() - beside_the_text_model(model)
    unused = [key for key in stored if not (places(key) & trained or key.endswith(_CONSTANTS))]
    # Under ZeRO stage 3, transformers also keeps the conversions that it did not use, and would undo them.
    model._weight_conversions = [conversion for conversion in conversions if conversion.was_used()]
    return unused


def folder_of(name: str) -> Path:
    return Path(cached_file(name, "config.json")).parent


def weights_hash(folder: Path) -> str:
    """SHA-256 of a line for each tensor, sorted: its name, dtype, shape and own SHA-256. Files may be cut anyhow."""

    def line(name: str, tensor: Tensor) -> str:
        content = hashlib.sha256(tensor.reshape(-1).view(torch.uint8).numpy()).hexdigest()
        return f"{name} {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)} {content}\n"

    with ThreadPoolExecutor() as pool:
        tensors = map(load_state_dict, weight_files(folder))
        lines = [text for each in tensors for text in pool.map(line, each, each.values())]
    return hashlib.sha256("".join(sorted(lines)).encode()).hexdigest()


def weight_files(folder: Path) -> list[Path]:
    """The ones that `from_pretrained` chooses."""
    named = json.loads((folder / "config.json").read_bytes()).get("transformers_weights")
    path = next(folder / name for name in ([named] if named else _WEIGHTS) if (folder / name).is_file())
    if path.suffix != ".json":
        return [path]
    return [folder / name for name in sorted(set(json.loads(path.read_bytes())["weight_map"].values()))]
