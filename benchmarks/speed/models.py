"""The benchmark's models, and the blocks that DECA and BAdam train in them."""

from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.initialization import no_init_weights

PRETRAINED = "HuggingFaceTB/SmolLM2-135M"
_FIELDS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
)
SHAPES = {
    "tiny": ("llama", 4, 64, 128, 4, 2, 49152, True),
    "smollm2-135m": ("llama", 30, 576, 1536, 9, 3, 49152, True),
    "qwen2-1.5b": ("qwen2", 28, 1536, 8960, 12, 2, 151936, True),
    "llama-3.1-8b": ("llama", 32, 4096, 14336, 32, 8, 128256, False),
    "gemma3-270m": ("gemma3_text", 18, 640, 2048, 4, 1, 262144, True),
    "phi3-135m": ("phi3", 30, 576, 1536, 9, 3, 49152, True),
    "qwen3-moe-240m": ("qwen3_moe", 18, 576, 1536, 9, 3, 49152, True),
}
#: The last two have SmolLM2's width, and as much work for a token in each layer.
_FURTHER = {"qwen3_moe": {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 384}}
LAYERS_PER_BLOCK = 2


class Block(NamedTuple):
    modules: list[str]
    #: Layers below the block, and layers in it.
    depth: int
    layers: int
    #: Whether the output head's weight is in it.
    head: bool = False


def config_of(name: str) -> Any:
    kind, *values = SHAPES[name]
    return AutoConfig.for_model(kind, **dict(zip(_FIELDS, values, strict=True)), **_FURTHER.get(kind, {}))


def build(name: str, pretrained: bool, dtype: torch.dtype, device: torch.device, attention: str) -> Any:
    if pretrained and name == "smollm2-135m":
        model = AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=dtype, attn_implementation=attention)
        return model.to(device).train()
    with no_init_weights(), device:
        model = AutoModelForCausalLM.from_config(config_of(name), dtype=dtype, attn_implementation=attention)
    model.tie_weights()
    # One random pattern, repeated: drawing billions of values would take longer than the trial.
    pattern = (0.02 * torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))).to(device, dtype)
    for label, parameter in model.named_parameters():
        for part in parameter.detach().view(-1).split(len(pattern)):
            part.copy_(pattern[: len(part)] + ("norm" in label))
    return model.train()


def layer_blocks(layers: int) -> list[Block]:
    return [_block_at(depth) for depth in range(0, layers, LAYERS_PER_BLOCK)]


def _block_at(depth: int) -> Block:
    return Block([f"model.layers.{depth + at}" for at in range(LAYERS_PER_BLOCK)], depth, LAYERS_PER_BLOCK)


def blocks_of(name: str, count: int) -> list[Block]:
    """`count` blocks of layers at evenly spaced depths; for 0, blocks that cover every parameter."""
    config = config_of(name)
    layers, tied = config.num_hidden_layers, config.tie_word_embeddings
    depths = range(0, layers, LAYERS_PER_BLOCK)
    if count:
        spacing = layers / min(count, len(depths))
        depths = [round((at + 0.5) * spacing - LAYERS_PER_BLOCK / 2) for at in range(min(count, len(depths)))]
    blocks = list(map(_block_at, depths))
    if count:
        return blocks
    blocks[-1].modules.append("model.norm")
    head = [] if tied else [Block(["lm_head"], layers, 0, head=True)]
    return [Block(["model.embed_tokens"], 0, 0, head=tied), *blocks, *head]
