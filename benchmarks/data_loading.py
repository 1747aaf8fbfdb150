"""Time and memory of the data path on generated labelled text.

python benchmarks/data_loading.py [--rows 100000 1000000] [--model NAME_OR_DIR]
"""

import argparse
import csv
import multiprocessing
import random
import tempfile
import time
from itertools import pairwise
from multiprocessing.synchronize import Event
from pathlib import Path

import psutil

DEMO = Path(__file__).parents[1] / "examples/demo/train.csv"
STEPS = 1000


def generate(path: Path, rows: int) -> None:
    with DEMO.open(encoding="utf-8") as file:
        texts, labels = zip(*list(csv.reader(file))[1:], strict=True)
    draw = random.Random(0)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        writer.writerows(
            (f"{row}: {' '.join(draw.choices(texts, k=3))}", draw.choice(labels)) for row in range(rows)
        )


def rank(path: Path, model: str, name: str, finished: Event, leave: Event) -> None:
    from transformers import AutoTokenizer

    from deca_ds.data import Batches, DataConfig, Source, hold_out, split

    def private() -> int:
        # Pages of mapped files are shared by the ranks, and the kernel may drop them at any time.
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    tokenizer = AutoTokenizer.from_pretrained(model)
    before, times = private(), [time.process_time()]
    source = Source.open(path, DataConfig())
    times.append(time.process_time())
    examples = source.encode(tokenizer)
    times.append(time.process_time())
    batches = Batches(split(hold_out(examples, 0)[0], 4, 0.25, 0)[0], 16)
    batches.at(0)
    times.append(time.process_time())
    for step in range(STEPS):
        batches.at(step)
    batch_ms = (time.process_time() - times[-1]) * 1000 / STEPS
    seconds = " | ".join(f"{end - start:.1f}" for start, end in pairwise(times))
    size, grown = path.stat().st_size / 2**20, (private() - before) / 2**20
    print(f"| {len(source):,} | {size:.0f} | {name} | {seconds} | {batch_ms:.2f} | {grown:.0f} |", flush=True)
    finished.set()
    leave.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    args = parser.parse_args()
    print(
        "| rows | file, MiB | rank | read, CPU s | tokenize, CPU s | split, CPU s | batch of 16, ms | private MiB |"
    )
    print("|---" * 8 + "|", flush=True)
    spawn = multiprocessing.get_context("spawn")
    for rows in args.rows:
        with tempfile.TemporaryDirectory() as folder:
            path, leave, ranks = Path(folder, "data.csv"), spawn.Event(), []
            generate(path, rows)
            for name in ("first", "others"):
                finished = spawn.Event()
                ranks.append(spawn.Process(target=rank, args=(path, args.model, name, finished, leave)))
                ranks[-1].start()
                while ranks[-1].is_alive() and not finished.wait(1):
                    pass
            leave.set()
            for process in ranks:
                process.join()
            if any(process.exitcode for process in ranks):
                raise SystemExit("a rank failed")


if __name__ == "__main__":
    main()
