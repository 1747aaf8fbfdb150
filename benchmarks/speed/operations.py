"""Floating-point operations in the matrix products of a step: what bounds the gain at equal efficiency."""

from typing import Any

from benchmarks.speed.models import Block
from benchmarks.speed.workloads import Batch


def count(config: Any, method: str, batch: Batch, block: Block | None, cached: int = 0) -> float:
    """`cached` layers are skipped. Savings on shared prefixes and in the last layer are not counted."""
    width, layers = config.hidden_size, config.num_hidden_layers
    size = getattr(config, "head_dim", None) or width // config.num_attention_heads
    queries, keys = size * config.num_attention_heads, size * config.num_key_value_heads
    lengths = [len(example.ids) for example in batch]
    if method == "deca":
        predictions = sum(int(example.supervised.sum()) for example in batch)
    else:
        lengths = [max(lengths)] * len(lengths)
        predictions = sum(lengths)
    linear = 2 * sum(lengths) * width * (2 * queries + 2 * keys + 3 * config.intermediate_size)
    attention = 2 * queries * sum(length**2 for length in lengths)  # two products over the causal half
    head = 2 * predictions * width * config.vocab_size
    if block is None:
        block = Block([], 0, 0) if method == "lora" else Block([], 0, layers, head=True)
    forward = (layers - cached) * (linear + attention) + head
    backward = (layers - block.depth) * (linear + 2 * attention) + head
    return forward + backward + block.layers * linear + block.head * head
