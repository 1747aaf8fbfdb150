"""Peak memory of a 1.5B-parameter model (Qwen2-1.5B's shapes, random weights) under ZeRO-3.

    export MALLOC_MMAP_THRESHOLD_=16777216 THP_MEM_ALLOC_ENABLE=1
    deepspeed --num_gpus 2 --master_addr 127.0.0.1 benchmarks/large_model.py

One client of all the launcher's ranks takes two steps on each of the first blocks. On a CPU the threshold keeps
gathered layers out of glibc's heap, where each would leave a hole of its size; huge pages speed that up.
"""

import resource

import deepspeed
import torch
from transformers import Qwen2Config, Qwen2ForCausalLM

import deca_ds

SHAPES = Qwen2Config(
    hidden_size=1536,
    intermediate_size=8960,
    num_hidden_layers=28,
    num_attention_heads=12,
    num_key_value_heads=2,
    vocab_size=151936,
    tie_word_embeddings=True,
)
CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "bf16": {"enabled": True},
    # Without the limits, DeepSpeed prefetches and keeps up to a billion gathered elements.
    "zero_optimization": {"stage": 3, "stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0},
    "optimizer": {"type": "DECA", "params": {"inner_steps": 2, "adapter_rank": 0}},
}
BLOCKS, TOKENS = 4, 64
#: bf16 weights and gradients, fp32 master weights and two moments.
ADAMW_BYTES = 16


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    world = deca_ds.init_distributed(clients=1)
    idle = peak_bytes(world.device)
    with deepspeed.zero.Init(config_dict_or_path=CONFIG):
        model = Qwen2ForCausalLM(SHAPES)
    deca_ds.fast_step(model, cache_bytes=0)
    engine = deepspeed.initialize(model=model, config=CONFIG)[0]
    deca, tokens = engine.optimizer.deca, torch.randint(SHAPES.vocab_size, (1, TOKENS), device=world.device)
    rows = ["| block | elements | loss | peak of the worst rank so far, GB |", "|---|---|---|---|"]
    for block in deca.blocks[:BLOCKS]:
        for _ in range(2):
            loss = engine(input_ids=tokens, labels=tokens).loss
            engine.backward(loss)
            engine.step()
        peak = max(world.gather(peak_bytes(world.device)).values())
        rows.append(f"| {block.name} | {block.size:,} | {loss.item():.3f} | {peak / 1e9:.2f} |")
    size = sum(block.size for block in deca.blocks)
    if world.is_leader:
        print("\n".join(rows))
        print(f"\n{size:,} parameters, {world.shards} ranks. Libraries take {idle / 1e9:.2f} GB of the peak.")
        print(
            f"ZeRO-3 AdamW needs {ADAMW_BYTES * size / world.shards / 1e9:.1f} GB a rank before activations."
        )


if __name__ == "__main__":
    main()
