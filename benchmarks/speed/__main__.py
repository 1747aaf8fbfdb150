"""Runs the contenders in turn, several rounds over, and prints Markdown tables."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.speed import models, report, trial, workloads
from benchmarks.speed.contenders import ENTRIES, OURS, PEERS
from deca_ds.errors import DecaError


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse() -> argparse.Namespace:
    gpus = torch.cuda.device_count()
    native = gpus or torch.cpu._is_avx512_bf16_supported()
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add(
        "--data",
        type=Path,
        help="folder with the workloads' files; unset: random tokens and weights, no network",
    )
    add(
        "--models",
        nargs="+",
        choices=models.SHAPES,
        default=["qwen2-1.5b", "llama-3.1-8b"] if gpus else ["smollm2-135m"],
    )
    add("--workloads", nargs="+", choices=workloads.WORKLOADS, default=list(workloads.WORKLOADS))
    add("--contenders", nargs="+", choices=ENTRIES, default=[*OURS, *PEERS])
    add("--dtype", choices=["bfloat16", "float32"], default="bfloat16" if native else "float32")
    add("--blocks", type=int, default=5, help="blocks to train, at evenly spaced depths; 0: every parameter")
    add("--inner-steps", type=positive, help="steps on each block; unset: 8 on a GPU, else 2 (1 on 'long')")
    add("--batch-size", type=positive, help="examples for each process; unset: 16, 4 and 1")
    add("--rounds", type=positive, default=2, help="how often each contender runs")
    add(
        "--processes",
        type=int,
        choices=[1, 2],
        default=1 if gpus == 1 else 2,
        help="clients, one device each",
    )
    add(
        "--results",
        type=Path,
        help="JSON Lines file that gains each row; rows in it already are not run again",
    )
    add(
        "--clock", choices=["seconds", "cpu_seconds"], default="seconds", help="CPU time suits a busy machine"
    )
    args = parser.parse_args()
    if args.blocks < 0:
        parser.error("--blocks must be 0 or more")
    return args


def trials(args: argparse.Namespace) -> Iterator[tuple[report.Row, trial.Trial, int]]:
    threads = max(1, len(os.sched_getaffinity(0)) // args.processes)
    examples = {name: workloads.load(name, args.data) for name in args.workloads}
    for number in range(args.rounds):
        for model in args.models:
            blocks = models.blocks_of(model, args.blocks)
            for name in args.workloads:
                steps = args.inner_steps or (8 if torch.cuda.is_available() else 1 if name == "long" else 2)
                size = args.batch_size or workloads.WORKLOADS[name].batch_size
                feeds = workloads.feeds(examples[name], size, steps, len(blocks), args.processes)
                sizes = [len(blocks), steps, size, args.processes, threads, bool(args.data)]
                case = {"model": model, "dtype": args.dtype, "workload": name, "sizes": sizes}
                settings = (model, bool(args.data), args.dtype, blocks, steps, feeds, threads, number == 0)
                # Backwards in every other round, so that drift in the machine's speed favours nobody.
                for contender in args.contenders[:: -1 if number % 2 else 1]:
                    yield case, trial.Trial(contender, *settings), number


def same_work(contender: str, workload: str) -> str:
    """On a CPU, full windows leave BAdam and ZeRO no stock option to gain from, so both ways are one trial."""
    twin = workload == "long" and contender.startswith(("badam", "zero")) and not torch.cuda.is_available()
    return contender[:-1] + "a" if twin else contender


def main() -> int:
    args = parse()
    rows: list[report.Row] = []
    if args.results and args.results.exists():
        rows = [row for row in map(json.loads, args.results.read_text().splitlines()) if "failure" not in row]
    cases = []
    for case, planned, number in trials(args):
        cases.append(case)
        name, workload = planned.contender, case["workload"]
        done = {row["contender"]: row for row in rows if (case | {"round": number}).items() <= row.items()}
        if name in done:
            continue
        twins = (
            row for other, row in done.items() if same_work(other, workload) == same_work(name, workload)
        )
        row = (next(twins, None) or trial.run(planned)) | case | {"contender": name, "round": number}
        rows.append(row)
        if args.results:
            args.results.parent.mkdir(parents=True, exist_ok=True)
            with args.results.open("a") as file:
                print(json.dumps(row), file=file)
        outcome = row.get("failure") or f"{row['tokens'] / row[args.clock]:,.0f} tokens/s"
        print(f"{case['model']} {workload} {name}: {outcome}", file=sys.stderr)
    rows = [row for row in rows if any(case.items() <= row.items() for case in cases)]
    print(report.tables(rows, args.clock))
    return int(any("failure" in row for row in rows))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except DecaError as error:
        sys.exit(str(error))
