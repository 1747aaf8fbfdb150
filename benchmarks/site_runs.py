"""Runs between sites on one machine, each site a `deca-ds train` of its own.

    python -m benchmarks.site_runs faults DATA OUT    # accuracy when one of four sites fails for a while
    python -m benchmarks.site_runs costs DATA OUT     # step time beside gloo, and the checkpoints' share

DATA holds ag_news_train.csv, ag_news_test.csv and tfns_train.csv. Finished runs in OUT are not repeated.
"""

import argparse
import csv
import json
import os
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import networkx as nx
import psutil

from benchmarks.loopback_sites import Wires, write_sites

DEADLINE, STEPS = 10, 288
#: The site fails at the first of these steps, and returns when the others have reached the second.
AWAY = (60, 110)
VICTIMS = {"undisturbed": None, "killed": 0, "stopped": 1, "cut off": 2}


def train(output: Path, *flags: Any) -> psutil.Popen:
    output.parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "deca_ds", "train", "--output", output, "--epsilon", "off", *flags]
    with output.with_suffix(".log").open("a") as log:
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        return psutil.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment)


def finish(commands: list[psutil.Popen], outputs: list[Path]) -> None:
    if any(command.wait() for command in commands):
        raise SystemExit(f"a run failed; see the logs in {outputs[0].parent}")


def deal(source: Path, folder: Path, sites: int, site_of: Callable[[int, str], int]) -> list[Path]:
    with source.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{source.stem}-{site}.csv" for site in range(sites)]
    for site, path in enumerate(paths):
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(row for index, row in enumerate(rows) if site_of(index, row["label"]) == site)
    return paths


def summary(output: Path) -> dict[str, Any]:
    return json.loads((output / "summary.json").read_text())


def rows(output: Path) -> list[dict[str, Any]]:
    path = output / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def await_step(output: Path, step: int, command: psutil.Popen) -> None:
    while not any(row["step"] >= step for row in rows(output)):
        if command.poll() is not None:
            raise SystemExit(f"a run failed; see the logs in {output.parent}")
        time.sleep(0.2)


def disturb(mishap: str, files: list[Path], test: Path, outputs: list[Path]) -> None:
    wires, victim = Wires(), VICTIMS[mishap]
    common = f"--model EleutherAI/pythia-14m --batch-size 16 --max-steps {STEPS} --signal tracking --lr 2.2e-4".split()
    if victim is None:  # threads give the same model as undisturbed sites, at less cost
        finish(
            [train(outputs[0], *common, "--transport=local", "--eval-data", test, "--data", *files)], outputs
        )
        return
    sites = write_sites(outputs[0].parent, nx.cycle_graph(4), dial_only=[3], deadline=DEADLINE, wires=wires)
    tests = [
        test,
        *deal(test, outputs[0].parent, 3, lambda index, label: index % 100),
    ]  # only the first counts
    flags = [
        [*common, "--site", site, "--data", file, "--eval-data", own]
        for site, file, own in zip(sites, files, tests, strict=True)
    ]
    commands = [train(output, *own) for output, own in zip(outputs, flags, strict=True)]
    await_step(outputs[victim], AWAY[0], commands[victim])
    processes = [commands[victim], *commands[victim].children(recursive=True)]
    for process in processes if mishap != "cut off" else ():
        process.kill() if mishap == "killed" else process.suspend()
    wires.cut = {victim} if mishap == "cut off" else set()
    await_step(outputs[victim - 1], AWAY[1], commands[victim - 1])
    wires.cut = set()
    if mishap == "killed":
        commands[victim] = train(outputs[victim], *flags[victim], "--resume")
    for process in processes if mishap == "stopped" else ():
        process.resume()
    finish(commands, outputs)


def faults(data: Path, out: Path, only: list[str]) -> None:
    # Half of a topic's rows go to one site, and the rest to all: 5/8 of a site's rows are of one topic.
    topics: dict[str, int] = {}
    files = deal(
        data / "ag_news_train.csv",
        out,
        4,
        lambda index, label: topics.setdefault(label, len(topics)) if index % 2 else index // 2 % 4,
    )
    print("| one site is | steps that it missed | longest wait of a neighbour, s | one model | accuracy |")
    print("|---|---|---|---|---|")
    for mishap in only or VICTIMS:
        outputs = [out / mishap.replace(" ", "-") / f"out-{site}" for site in range(4)]
        if not (outputs[0] / "summary.json").exists():
            disturb(mishap, files, data / "ag_news_test.csv", outputs)
        models = {path.read_bytes() for path in outputs[0].parent.glob("out-*/model/model.safetensors")}
        missed, scores = STEPS - len(rows(outputs[VICTIMS[mishap] or 0])), summary(outputs[0])["eval"]
        neighbour = outputs[0 if VICTIMS[mishap] is None else VICTIMS[mishap] - 1]
        waits = [row["wait_seconds"][0] for row in rows(neighbour) if "wait_seconds" in row]
        longest, same = max(after - before for before, after in pairwise(waits)), len(models) == 1
        print(
            f"| {mishap} | {missed} | {longest:.1f} | {'yes' if same else 'NO'} | {scores['accuracy']:.3f} |"
        )


def costs(data: Path, out: Path, only: list[str]) -> None:
    files = deal(data / "tfns_train.csv", out, 2, lambda index, label: index % 2)
    (held_out,) = deal(data / "tfns_test.csv", out, 1, lambda index, label: index % 200)
    common = ["--model", "HuggingFaceTB/SmolLM2-135M", "--eval-data", held_out, "--preset", "wan"]
    common += ["--batch-size", 16, "--freeze-embeddings", "--inner-steps", 48, "--max-steps", 48]
    common += ["--layers-per-block", 2, "--dtype", "bfloat16"]
    print("| run | step, ms | of it waiting for gossip | checkpoints' share |\n|---|---|---|---|")
    for name in only or ["gloo-1", "sites-1", "sites-2", "gloo-2"]:
        outputs = [out / name / f"out-{site}" for site in range(2)]
        if (outputs[0] / "summary.json").exists():
            pass
        elif name.startswith("gloo"):
            finish([train(outputs[0], *common, "--data", *files)], outputs)
        else:
            sites = zip(outputs, write_sites(out / name, nx.path_graph(2)), files, strict=True)
            finish(
                [train(own, *common, "--site", site, "--data", file) for own, site, file in sites], outputs
            )
        result, waited = summary(outputs[0]), rows(outputs[0])[-1]["wait_seconds"][0]
        seconds, saving = result["seconds"], result["checkpoint_seconds"]
        print(
            f"| {name} | {1000 * seconds / result['steps']:.0f} | {waited / seconds:.1%} | {saving / seconds:.1%} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["faults", "costs"])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("only", nargs="*", help="Rows to run. Unset: all.")
    args = parser.parse_args()
    {"faults": faults, "costs": costs}[args.what](args.data.resolve(), args.out.resolve(), args.only)
