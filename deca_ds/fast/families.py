"""Which models the fast step reproduces exactly, and where their parts are."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules import module as all_modules
from transformers import GenerationMixin

from deca_ds.algorithm.blocks import find_layers
from deca_ds.fast import forward_override, layers


class Family(NamedTuple):
    """The last four fields name attributes of the base model."""

    layer: Callable[[Any, Tensor, layers.Context], Tensor]
    stack: str = "layers"
    norm: str = "norm"
    position_embedding: str | None = None
    embedding_dropout: str | None = None


#: By the class whose `forward` the model runs. Written out, they also have the prefix cache and CUDA graphs.
FAMILIES = {
    "LlamaForCausalLM": Family(layers.llama),
    "MistralForCausalLM": Family(layers.llama),
    "Qwen2ForCausalLM": Family(layers.llama),
    "Qwen3ForCausalLM": Family(layers.llama),
    "GemmaForCausalLM": Family(layers.llama),
    "PhiForCausalLM": Family(layers.phi, norm="final_layernorm", embedding_dropout="embed_dropout"),
    "GPT2LMHeadModel": Family(layers.gpt2, "h", "ln_f", "wpe", "drop"),
    "GPTNeoXForCausalLM": Family(layers.neox, norm="final_layer_norm", embedding_dropout="emb_dropout"),
}

_ATTENTION = frozenset({"full_attention", "sliding_attention"})
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
#: Where hooks come from that gather weights, steer autograd or count, and so care for no shape and change no value.
_HARMLESS = (
    "deca_ds.",
    "deepspeed.",
    "peft.mixed_model",
    "peft.peft_model",
    "peft.utils.other",
    "torch.distributed.",
    "torch.utils.module_tracker",
    "transformers.modeling_utils",
    "transformers.utils.output_capturing",
    "trl.models.activation_offloading",
)


def family_of(model: Any) -> Family | None:
    """None unless the layers that are written out here are this model's."""
    family = FAMILIES.get(inspect.unwrap(type(model).forward).__qualname__.partition(".")[0])
    if family is None or not _is_stock(model):
        return None
    rope = getattr(getattr(model.base_model, "rotary_emb", None), "rope_type", "")
    return None if "dynamic" in rope or rope == "longrope" else family


def obstacle(model: Any) -> str | None:
    """Why the fast step would not give this model's own result, as far as that shows without running it."""
    if not (_is_stock(model) and isinstance(model, GenerationMixin)) or model.config.is_encoder_decoder:
        return f"{type(model).__name__} is not one of transformers' causal language models"
    config, family = model.config.get_text_config(), family_of(model)
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", None) in (
        True,
        "all",
    ):
        return "its attention is not causal"
    if getattr(model, "is_quantized", False) or getattr(model, "tp_size", None):
        return "it is quantized or tensor-parallel"
    if "_loss_function" in vars(model):
        return "it has a loss function of its own"
    head = model.get_output_embeddings()
    if not head or type(head).forward is not nn.Linear.forward or forward_override.is_foreign(head):
        return "its output head is not a plain linear layer"
    if family and len(getattr(model.base_model, family.stack)) != config.num_hidden_layers:
        return "its config counts another number of layers than it has"
    if next(model.parameters(recurse=False), None) is not None:
        return "it has parameters beside its head"
    layers = [model.get_submodule(path) for path in find_layers(model)]
    for module in containers(model, family) if family else map(_unwrapped, layers):
        if (family and not _is_stock(module)) or forward_override.is_foreign(module):
            return f"{type(module).__name__} does not run transformers' own code"
    return None


def need_for_rows(model: Any) -> str | None:
    """Why the model's own layers cannot run on a stream, as far as that shows without running them."""
    config = model.config.get_text_config()
    if not _ATTENTION.issuperset(getattr(config, "layer_types", None) or ()):
        return "it has layers other than full or sliding attention"
    # Llama 4 and RoBERTa, in which a short trial may show nothing.
    if getattr(config, "attn_temperature_tuning", False) or any(
        hasattr(module, "create_position_ids_from_input_ids") for module in model.modules()
    ):
        return "it counts positions in its own way"
    if not model._can_set_attn_implementation():
        return "it does not use transformers' attention registry"
    return (
        None
        if "position_ids" in inspect.signature(type(model).forward).parameters
        else "it takes no positions"
    )


def foreign_hook(model: Any, modules: Sequence[nn.Module]) -> str | None:
    """A user's hook inside the model. The fast step would hand it flat rows, shared between examples or cached."""
    if forward_override.is_foreign(model.get_input_embeddings()):
        return "a replaced forward of the embedding"
    tables = [getattr(all_modules, f"_global{kind}") for kind in _HOOKS]
    tables += [
        table for module in modules if module is not model for kind in _HOOKS if (table := vars(module)[kind])
    ]
    for hook in (getattr(hook, "func", hook) for table in tables for hook in table.values()):
        home = str(getattr(hook, "__module__", ""))
        # This one runs a layer again in backward, where a model's own layers would have no stream.
        again = home == "torch.distributed._composable.checkpoint_activation" and not family_of(model)
        if again or not home.startswith(_HARMLESS):
            return f"the module hook {getattr(hook, '__name__', type(hook).__name__)}"
    return None


def containers(model: Any, family: Family) -> list[nn.Module]:
    """The modules whose code the fast step replaces: the base model, its layers, their attention and MLP."""
    inner = list(map(_unwrapped, getattr(model.base_model, family.stack)))
    parts = [part for layer in inner for part in layer.children() if any(part.children())]
    return [model.base_model, *inner, *parts]


def _unwrapped(layer: nn.Module) -> nn.Module:
    """torch's checkpoint wrapper hands its arguments on to the layer inside."""
    return getattr(layer, "_checkpoint_wrapped_module", layer)


def _is_stock(module: nn.Module) -> bool:
    return inspect.unwrap(type(module).forward).__module__.startswith("transformers.models.")
