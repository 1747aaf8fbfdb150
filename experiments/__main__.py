"""Compare DECA with its baselines, and write tables and plots. Repeat the command to continue it.

python -m experiments DATA_FOLDER runs/study

DATA_FOLDER holds {ag_news,tfns}_{train,test}.csv and alpaca.json.
"""

import argparse
import logging
import math
from collections.abc import Sequence
from pathlib import Path

import torch

from deca_ds.errors import DecaError
from experiments import report
from experiments.comparisons import Row, measure, tables
from experiments.study import NotRun, Study
from experiments.trial import Trial


def run_table(study: Study, name: str, rows: Sequence[Row], seeds: int) -> str:
    results, missing = [], []
    for row in rows:
        try:
            results.append(measure(study, row, seeds))
        except NotRun:
            missing.append(row)
    text = f"## {name}\n\n{report.table(results, missing)}"
    if results:
        (report.plot_bytes if name == "bytes" else report.plot)(results, study.folder / f"{name}.svg")
        text += f"\n![{name}]({name}.svg)\n"
    return text


def main(arguments: Sequence[str] | None = None) -> None:
    names = list(tables(Trial()))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument(
        "--tables", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names)
    )
    parser.add_argument("--model", default=Trial.model)
    parser.add_argument("--clients", type=int, default=Trial.clients)
    parser.add_argument("--steps", type=int, default=Trial.steps)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--minutes", type=float, default=math.inf, help="of CPU time; 0 only writes the tables"
    )
    args = parser.parse_args(arguments)
    if min(args.seeds, args.clients, args.steps) < 1:
        parser.error("--seeds, --clients and --steps must be at least 1")

    torch.set_num_threads(1)  # the clients are threads already
    args.output.mkdir(parents=True, exist_ok=True)
    study = Study(args.data, args.output, 60 * args.minutes)
    chosen = tables(Trial(model=args.model, clients=args.clients, steps=args.steps))
    try:
        text = "\n".join(run_table(study, name, chosen[name], args.seeds) for name in args.tables)
    except DecaError as error:
        parser.exit(1, f"{error}\n")
    (args.output / "tables.md").write_text(text)
    print(text)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    main()
