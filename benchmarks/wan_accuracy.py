"""Bytes and accuracy of the `wan` preset, beside the uncompressed default and the bytes of `paper`.

python benchmarks/wan_accuracy.py DATA_FOLDER runs/wan

DATA_FOLDER holds {ag_news,tfns}_{train,test}.csv. Finished runs are kept, so the command can be repeated.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import mean, stdev

TASKS = ("ag_news", "tfns")
SETUP = "--model EleutherAI/pythia-14m --clients 4 --dirichlet 0.25 --batch-size 16 --rounds 1"


def train(data: Path, output: Path, task: str, preset: str, seed: int) -> dict:
    folder = output / f"{task}-{preset}-{seed}"
    if not (folder / "summary.json").exists():
        command = [sys.executable, "-m", "deca_ds", "train", *SETUP.split(), "--transport", "local"]
        command += ["--data", data / f"{task}_train.csv", "--eval-data", data / f"{task}_test.csv"]
        command += ["--preset", preset, "--seed", str(seed), "--save-every", "0"]
        subprocess.run([*command, "--output", folder, "--overwrite"], check=True, stdout=sys.stderr)
    return json.loads((folder / "summary.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    runs = {(task, preset): [] for task in TASKS for preset in ("default", "wan")}
    for seed in range(args.seeds):
        for key, summaries in runs.items():
            summaries.append(train(args.data, args.output, *key, seed))
    # Traffic depends on the model and the steps, not on the data.
    paper = train(args.data, args.output, TASKS[-1], "paper", 0)["sent_bytes"]
    print(
        "| task | preset | accuracy, % | by seed | MB sent | fewer than `paper` |\n|---|---|---|---|---|---|"
    )
    for (task, preset), summaries in runs.items():
        scores = [100 * summary["eval"]["accuracy"] for summary in summaries]
        sent = summaries[0]["sent_bytes"]
        print(
            f"| {task} | {preset} | {mean(scores):.1f} ± {stdev(scores):.1f} | "
            f"{', '.join(f'{score:.1f}' for score in scores)} | {sent / 1e6:,.0f} | {paper / sent:.0f}x |"
        )


if __name__ == "__main__":
    main()
