"""Seconds from typing `deca-ds train` until it is ready for the first step, and the CPU seconds spent until then.

python benchmarks/startup.py --model EleutherAI/pythia-14m --data train.csv --eval-data test.csv --clients 2
"""

import argparse
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time

import psutil

#: The last line that a run prints before it evaluates and trains.
READY = "Length "


def measure(command: list[str]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        start, lines = time.monotonic(), []
        # With a TMPDIR of its own, a run cannot find the tokenized data that the last one left.
        words, env = [*command, "--output", f"{folder}/run"], os.environ | {"TMPDIR": folder}
        with psutil.Popen(words, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
            for line in run.stdout:
                if line.startswith(READY):
                    break
                lines.append(line)
            else:
                raise SystemExit("".join(lines))
            seconds, processes = time.monotonic() - start, [run, *run.children(recursive=True)]
            cpu = sum(sum(process.cpu_times()[:4]) for process in processes)
            for process in processes:
                process.kill()
    return seconds, cpu


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--start", default=f"{sys.executable} -m deca_ds", help="What comes before `train`.")
    args, flags = parser.parse_known_args()
    runs = [measure([*shlex.split(args.start), "train", *flags]) for _ in range(args.repeats)]
    for name, values in zip(("seconds", "CPU seconds"), zip(*runs, strict=True), strict=True):
        print(f"{name}: median {statistics.median(values):.1f}, from {min(values):.1f} to {max(values):.1f}")
