"""Compares what `deca-ds plan` predicts with what `deca-ds train` then measures.

python benchmarks/plan_accuracy.py [CASE ...]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

DEMO = Path(__file__).parents[1] / "examples" / "demo"
COMMON = ["--data", str(DEMO / "train.csv"), "--eval-data", str(DEMO / "test.csv")]
COMMON += ["--rounds", "1", "--inner-steps", "3"]
PYTHIA, SMOL = "--model EleutherAI/pythia-14m", "--model HuggingFaceTB/SmolLM2-135M"
# Checkpoints go by steps or are off, since by default they go by the clock.
CASES = {
    "pythia": f"{PYTHIA} --clients 2 --batch-size 64 --save-every 2",
    "pythia-zero3": f"{PYTHIA} --clients 2 --shards 2 --batch-size 16 --save-every 0 --compression int8",
    "smollm2": f"{SMOL} --clients 2 --batch-size 16 --save-every 0",
    "smollm2-zero3": f"{SMOL} --clients 1 --shards 2 --batch-size 4 --save-every 0",
}


def deca_ds(*words: str) -> str:
    command = [sys.executable, "-m", "deca_ds", *words]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def main(names: list[str]) -> None:
    if unknown := set(names) - set(CASES):
        sys.exit(f"unknown case {unknown.pop()}; known: {', '.join(CASES)}")
    print("| case | peak memory, planned | measured | error | bytes sent, planned | measured |")
    print("|---|---|---|---|---|---|")
    for name in names or CASES:
        flags = [*CASES[name].split(), *COMMON]
        planned = json.loads(deca_ds("plan", *flags, "--json"))
        with tempfile.TemporaryDirectory() as output:
            deca_ds("train", *flags, "--output", output)
            measured = json.loads(Path(output, "summary.json").read_text())
        ours, real = (figures["peak_memory_bytes"] / 1e6 for figures in (planned, measured))
        print(
            f"| {name} | {ours:,.0f} MB | {real:,.0f} MB | {ours / real - 1:+.1%} "
            f"| {planned['sent_bytes']:,} | {measured['sent_bytes']:,} |",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
