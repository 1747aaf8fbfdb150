"""Accuracy of 8 clients with skewed labels, through `deca-ds train` and through `Trainer`, beside block Adam at one
client that has all the data and batches 8 times as large. Only the run's length and the split are set.

    python -m benchmarks.skew DATA OUT

DATA holds ag_news_train.csv and ag_news_test.csv. Finished runs in OUT are not repeated.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from experiments.report import spread

MODEL, CLIENTS, BATCH = "EleutherAI/pythia-14m", 8, 8


def trainer(args: argparse.Namespace) -> None:
    """One rank of a script that leaves all of `TrainingArguments` that bears on learning at its default."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

    import deca_ds
    from deca_ds.data import DataConfig, Source, collate, split

    world, tokenizer = deca_ds.init_distributed(CLIENTS), AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    if args.freeze_embeddings:
        model.get_input_embeddings().requires_grad_(False)
        model.get_output_embeddings().requires_grad_(False)
    deca_ds.fast_step(model)
    examples = Source.open(args.data / "ag_news_train.csv", DataConfig()).encode(tokenizer)
    own = split(examples, CLIENTS, args.dirichlet, args.seeds[0])[world.client]
    config = {
        "optimizer": {"type": "DECA"},
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_clipping": "auto",
        "zero_optimization": {"stage": 2},
    }
    quiet = {"save_strategy": "no", "disable_tqdm": True, "remove_unused_columns": False}
    options = TrainingArguments(
        str(args.out), max_steps=args.steps, seed=args.seeds[0], deepspeed=config, **quiet
    )
    rows = [own[index] for index in range(len(own))]
    script = Trainer(model, options, collate, rows, processing_class=tokenizer)
    script.train()
    script.save_model(str(args.out / "model"))


def accuracy(way: str, seed: int, args: argparse.Namespace) -> float:
    out, test = args.out / f"{way.replace(' ', '-')}-{seed}", args.data / "ag_news_test.csv"
    common = ["--freeze-embeddings"] * args.freeze_embeddings
    skew = ["--dirichlet", args.dirichlet]
    if (out / "summary.json").exists():
        pass
    elif way == "Trainer":
        launcher = [
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={CLIENTS}",
        ]
        run(
            *launcher,
            "-m",
            __spec__.name,
            args.data,
            out,
            "--steps",
            args.steps,
            "--seeds",
            seed,
            *skew,
            *common,
        )
        scores = run("deca_ds", "eval", "--model", out / "model", "--data", test).splitlines()[-1]
        (out / "summary.json").write_text(json.dumps({"eval": json.loads(scores)}))
    else:
        common += [
            "--model",
            MODEL,
            "--data",
            args.data / "ag_news_train.csv",
            "--eval-data",
            test,
            "--seed",
            seed,
        ]
        common += [] if "own length" in way else ["--max-steps", args.steps]
        common += ["--save-every", 0, "--output", out, "--overwrite"]
        clients = {
            "one client": ["--clients", 1, "--batch-size", CLIENTS * BATCH, "--adapter-rank", 0],
            "train": ["--clients", CLIENTS, *skew],
            "no adapters": ["--clients", CLIENTS, *skew, "--adapter-rank", 0],
            "own length": ["--clients", CLIENTS, *skew],
            "tracking": ["--clients", CLIENTS, *skew, "--signal", "tracking"],
        }
        run("deca_ds", "train", *common, *clients[way])
    return 100 * json.loads((out / "summary.json").read_text())["eval"]["accuracy"]


def run(*words: Any) -> str:
    done = subprocess.run([sys.executable, "-m", *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--dirichlet", type=float, default=0.05)
    parser.add_argument("--steps", type=int, default=207, help="Default: two passes of the one client.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--freeze-embeddings", action="store_true")
    ways = ["one client", "train", "Trainer", "own length", "no adapters", "tracking"]
    parser.add_argument("--ways", nargs="+", choices=ways, default=ways[:4])
    args = parser.parse_args()
    if "RANK" in os.environ:
        return trainer(args)
    print("| way | accuracy, % | by seed |\n|---|---|---|")
    for way in args.ways:
        found = [accuracy(way, seed, args) for seed in args.seeds]
        print(f"| {way} | {spread(found)} | {', '.join(f'{value:.1f}' for value in found)} |", flush=True)
    return None


if __name__ == "__main__":
    main()
