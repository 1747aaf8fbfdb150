"""DPO's pairs a second and peak memory, beside TRL's DPOTrainer with LoRA, on one core each.

python -m benchmarks.preferences DATA

DATA holds alpaca.json and ag_news_train.csv. The rejected answer is that of another row.
Times include the reference's scores.
"""

import argparse
import csv
import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import trl
from transformers import AutoTokenizer

import deca_ds
from benchmarks.speed import meters
from benchmarks.speed.models import PRETRAINED
from deca_ds.data import Batches, DataConfig, Source
from deca_ds.fast.allocator import keep_freed_memory
from deca_ds.training.preferences import objective_for
from deca_ds.training.pretrained import load_weights

BATCH, MOST_WORDS = 4, 50
type Pairs = list[dict[str, str]]


def workloads(folder: Path, count: int) -> dict[str, Pairs]:
    def paired(rows: list[tuple[str, str]]) -> Pairs:
        cut = [[" ".join(text.split()[:MOST_WORDS]) for text in row] for row in rows[: count + 1]]
        return [
            {"prompt": f"{p}\nAnswer:", "chosen": f" {a}", "rejected": f" {cut[i + 1][1]}"}
            for i, (p, a) in enumerate(cut[:-1])
        ]

    alpaca = json.loads((folder / "alpaca.json").read_bytes())
    with (folder / "ag_news_train.csv").open(encoding="utf-8") as file:
        news = [(row["description"], row["title"]) for row in csv.DictReader(file)]
    return {
        "instruction, then answer": paired(
            [(f"{row['instruction']} {row['input']}", row["output"]) for row in alpaca]
        ),
        "article, then title": paired(news),
    }


def ours(
    model: Any, tokenizer: Any, pairs: Pairs, folder: Path, parts: int = 1, **settings: Any
) -> Callable[[], None]:
    (folder / "pairs.json").write_text(json.dumps(pairs))
    batches = Batches(
        Source.open(folder / "pairs.json", DataConfig()).encode(tokenizer), BATCH // parts, accumulation=parts
    )
    deca_ds.fast_step(model)
    # A new block at every step, from the embeddings on: the most memory and switching that a run can have.
    optimizer, steps = deca_ds.DECA(model, inner_steps=1, **settings), len(pairs) // BATCH
    objective = objective_for(batches.examples, 0.1, optimizer.world)

    def train() -> None:
        objective.prepare(model, batches, 0, steps)
        for number in range(steps):
            for loss in objective.losses(model, objective.batch(batches, number)):
                loss.backward()
                optimizer.accumulate()
            optimizer.step(accumulated=True)

    return train


def theirs(model: Any, tokenizer: Any, pairs: Pairs, folder: Path, **options: Any) -> Callable[[], None]:
    tokenizer.pad_token = tokenizer.eos_token
    model.set_attn_implementation("eager")  # the faster one on a CPU at these lengths
    options |= {"gradient_checkpointing": False, "bf16": False, "use_cpu": True, "optim": "adamw_torch_fused"}
    config = trl.DPOConfig(str(folder), num_train_epochs=1, save_strategy="no", disable_tqdm=True, **options)
    lora = peft.LoraConfig(r=16, target_modules="all-linear")
    rows = datasets.Dataset.from_list(pairs)
    return trl.DPOTrainer(
        model, args=config, train_dataset=rows, processing_class=tokenizer, peft_config=lora
    ).train


CONTENDERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "DECA, batches of 4": (ours, {}),
    "DECA, 4 batches of 1": (ours, {"parts": BATCH}),
    "DECA without adapters": (ours, {"adapter_rank": 0}),
    "TRL, batches of 4": (theirs, {"per_device_train_batch_size": BATCH}),
    # Less padding and memory, for smaller products.
    "TRL, 4 batches of 1": (theirs, {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH}),
}


def measure(name: str, model_name: str, pairs: Pairs) -> tuple[float, int]:
    torch.set_num_threads(1)
    keep_freed_memory()
    (set_up, options), model = CONTENDERS[name], load_weights(model_name, "float32").train()
    with tempfile.TemporaryDirectory() as folder:
        train = set_up(model, AutoTokenizer.from_pretrained(model_name), pairs, Path(folder), **options)
        began = time.process_time()
        train()
        return len(pairs) / (time.process_time() - began), meters.peak_bytes(model.device)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=PRETRAINED)
    parser.add_argument("--pairs", type=int, default=24)
    args = parser.parse_args()
    print("| pairs | contender | pairs a second | peak MiB |\n|---|---|---|---|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for title, pairs in workloads(args.data, args.pairs).items():
            for name in CONTENDERS:
                speed, peak = pool.submit(measure, name, args.model, pairs).result()
                print(f"| {title} | {name} | {speed:.2f} | {peak / 2**20:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
