"""Opening the user's model, with a message for whatever is wrong with it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import Any, Self

import torch
from pyarrow import compute
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from deca_ds.algorithm.blocks import matching
from deca_ds.checkpoint.base_model import beside_the_text_model
from deca_ds.data.examples import Examples
from deca_ds.data.source import Source
from deca_ds.errors import ConfigError, DataError
from deca_ds.training.config import RunConfig

#: Clients may be threads, and loading sets flags of the whole process.
_one_thread = Lock()


@dataclass(frozen=True)
class Pretrained:
    """All of a model but its weights."""

    tokenizer: PreTrainedTokenizerBase
    hidden_size: int
    context: int | None
    #: The number of tokens that have an embedding.
    vocabulary: int

    @classmethod
    def open(cls, name: str, needs_weights: bool = True) -> Self:
        config = open_config(name)
        if needs_weights:
            _check_weights(name)
        with _loading(name):
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # Given a folder with no tokenizer files, transformers makes one that knows no words.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ConfigError(f"{name} has no tokenizer; save one there with tokenizer.save_pretrained")
        text = config.get_text_config()
        return cls(
            tokenizer, text.hidden_size, getattr(text, "max_position_embeddings", None), text.vocab_size
        )

    def encode(self, source: Source, labels: Sequence[str] | None, apart: bool = False) -> Examples:
        """Published tokenizers may have tokens without an embedding, which is harmless until the data uses one."""
        examples = source.encode(self.tokenizer, labels, self.context, apart)
        answers = examples.choices.answers if examples.choices else ()
        highest = max([compute.max(compute.list_flatten(examples.table["ids"])).as_py(), *map(max, answers)])
        if highest >= self.vocabulary:
            users = (
                source.place(line)
                for i, line in enumerate(examples.lines)
                if any(highest in part.ids for part in examples.parts(i))
            )
            raise DataError(
                f"{source.name}, {next(users, 'a label')}: the tokenizer gives the token "
                f"{self.tokenizer.convert_ids_to_tokens(highest)!r} (number {highest}), and the model has only "
                f"{self.vocabulary} embedding rows. Use the model's own tokenizer, or call "
                "model.resize_token_embeddings(len(tokenizer)) and save the model again"
            )
        return examples


def open_config(name: str) -> Any:
    with _loading(name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    _check_kind(name, config)
    return config


def load_weights(name: str, dtype: str | None) -> PreTrainedModel:
    with _loading(name):
        # Neither the model's own code nor kernels from the Hub: nothing that is downloaded gets run.
        return AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, trust_remote_code=False, use_kernels=False
        )


def load_model(run: RunConfig) -> PreTrainedModel:
    """Ready to train."""
    torch.manual_seed(run.seed)
    return prepare_model(load_weights(run.model, run.dtype), run)


def base_weights(run: RunConfig) -> dict[str, torch.Tensor]:
    """Those that `load_model` gave, on the host."""
    with _one_thread, torch.random.fork_rng([]):
        return {name: parameter.detach() for name, parameter in load_model(run).named_parameters()}


def prepare_model(model: PreTrainedModel, run: RunConfig) -> PreTrainedModel:
    for name in beside_the_text_model(model):
        model.get_parameter(name).requires_grad_(False)
    for pattern in run.freeze or ():
        for name in matching(model, pattern, "freeze"):
            model.get_parameter(name).requires_grad_(False)
    if run.freeze_embeddings:
        model.get_input_embeddings().requires_grad_(False)
        model.get_output_embeddings().requires_grad_(False)
    if run.activation_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise ConfigError(f"{run.model} has no activation checkpointing; drop --activation-checkpointing")
        model.activation_checkpointing_enable({"use_reentrant": False})
    return model.train()


def _check_kind(name: str, config: Any) -> None:
    kind = config.model_type
    # BERT and its kin load as causal models, but see the answer unless configured as decoders.
    bidirectional = kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
    # The loss of a translator's decoder, and of these, is for labels that are not shifted.
    unshifted = type(config).is_encoder_decoder or kind in ("cpmant", "trocr", "xlm", "xlnet")
    if (
        kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        or config.is_encoder_decoder
        or bidirectional
        or unshifted
    ):
        raise ConfigError(
            f"{name} ({kind}) is not a causal language model. Train it in your own script with deca_ds.DECA"
        )
    if getattr(config, "quantization_config", None):
        raise ConfigError(
            f"{name} is quantized, and its weights cannot be trained; use the full-precision model"
        )


def _check_weights(name: str) -> None:
    if Path(name).is_dir() and not any(
        file.suffix in (".safetensors", ".bin") for file in Path(name).iterdir()
    ):
        raise ConfigError(f"{name} holds no weights; save them there with model.save_pretrained")


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise ConfigError(
            f"cannot load the model '{name}' (a folder, or a name on the Hub): {reason}"
            + ". If it is a folder, give its path from here with --model" * (not Path(name).is_dir())
        ) from None
