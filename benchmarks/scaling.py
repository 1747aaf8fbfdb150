"""Time and memory of a step with ten times the examples, length or layers, beside the operations it needs.

python -m benchmarks.scaling
"""

import os
import time
from typing import NamedTuple

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import deca_ds
from benchmarks.speed import meters, operations
from benchmarks.speed.models import LAYERS_PER_BLOCK, Block
from deca_ds.data import Example, collate
from deca_ds.world import local_worlds

SHAPE = {"vocab_size": 8192, "hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4}
STEPS = 3


class Size(NamedTuple):
    examples: int = 1
    length: int = 512
    layers: int = 4


SIZES = {
    "base": Size(),
    "examples": Size(examples=10),
    "length": Size(length=5120),
    "layers": Size(layers=40),
}


def measure(size: Size) -> dict[str, float]:
    """On the lowest block, where backward is longest."""
    config = LlamaConfig(num_hidden_layers=size.layers, **SHAPE)
    model = LlamaForCausalLM(config)
    model.model.embed_tokens.requires_grad_(False)
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=(size.examples, size.length))
    batch = [Example(ids, np.arange(size.length) > 0) for ids in tokens]

    def backward() -> None:
        model(**collate(batch)).loss.backward()

    start = time.perf_counter()
    deca_ds.fast_step(model, cache_bytes=0)
    optimizer = deca_ds.DECA(
        model, world=local_worlds(1)[0], layers_per_block=LAYERS_PER_BLOCK, adapter_rank=0
    )
    optimizer.check_weights()
    set_up = time.perf_counter() - start
    added = meters.peak_during(backward, model.device)
    optimizer.step()
    start = time.perf_counter()
    for _ in range(STEPS):
        backward()
        optimizer.step()
    return {
        "GFLOP": operations.count(config, "deca", batch, Block([], 0, LAYERS_PER_BLOCK)) / 1e9,
        "step, ms": 1e3 * (time.perf_counter() - start) / STEPS,
        "pass MiB": added / 2**20,
        "set-up, ms": 1e3 * set_up,
    }


def main() -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler announces every start and stop
    torch.set_num_threads(1)
    measure(Size())  # libraries set themselves up at their first call
    rows = {name: measure(size) for name, size in SIZES.items()}
    base = rows.pop("base")
    print(f"| | {' | '.join(base)} |\n{'|---' * (1 + len(base))}|")
    print(f"| base | {' | '.join(f'{value:.0f}' for value in base.values())} |")
    for name, row in rows.items():
        print(f"| 10x {name} | {' | '.join(f'{row[key] / base[key]:.1f}x' for key in base)} |")


if __name__ == "__main__":
    main()
