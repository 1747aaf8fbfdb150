"""`deca-ds train`: fine-tune a model on several clients."""

__lazy_modules__ = ["deca_ds.training.checks", "deca_ds.training.start", "deca_ds.world.devices"]

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from deca_ds import launcher
from deca_ds.cli.flags import add_settings, given
from deca_ds.cli.main import main
from deca_ds.errors import ConfigError
from deca_ds.layout import divide
from deca_ds.training.checks import check_inputs
from deca_ds.training.config import GROUPS, RunConfig
from deca_ds.training.launch import launch
from deca_ds.training.preload import DEEPSPEED, TRAINER, preload
from deca_ds.training.resolve import resolve
from deca_ds.training.start import run_rank, run_threads
from deca_ds.world.devices import count_gpus, skip_gpu_search


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s --model NAME_OR_DIR --data FILE [FILE ...] --clients N --output DIR [settings]"
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="JSON file of these settings. A flag overrides its value."
    )
    for title, (settings, hidden) in GROUPS.items():
        add_settings(parser, settings, title, hidden)


def typed_settings(args: Namespace) -> dict[str, Any]:
    return {name: value for settings, _ in GROUPS.values() for name, value in given(args, settings).items()}


def run(args: Namespace) -> int | None:
    config, place = resolve(typed_settings(args), args.config), launcher.discover()
    threads = config.run.transport == "local"
    if threads and place.size > 1:
        raise ConfigError(
            "transport 'local' runs all clients in one process; type `deca-ds train`, with no launcher"
        )
    # A step of one task, such as `srun --pty bash`, is an allocation in which to start the ranks.
    launched = place.launcher is not None and (place.launcher, place.size) != ("slurm", 1)
    if launched and not threads:
        if "torch" not in sys.modules:  # `join` checks this too, but only after seconds of imports
            divide(place.size, config.run.clients, config.run.sizes)
        preload(*TRAINER)
        run_rank(config)
        return None
    check_inputs(config, range(config.run.clients))
    if not threads:
        return _start_ranks(config.run, args.argv)
    preload(*TRAINER)
    run_threads(config)
    return None


def _start_ranks(run: RunConfig, argv: list[str]) -> int:
    preload("torch")
    skip_gpu_search()
    ranks = sum(run.sizes or [max(1, count_gpus() // run.clients)] * run.clients)
    # On a GPU host the libraries may start CUDA as they load, and CUDA does not survive a fork.
    if count_gpus() or run.transport == "mpi":
        return launch(argv, ranks, mpi=run.transport == "mpi")
    preload(*TRAINER, DEEPSPEED)
    return launch(argv, ranks, main=main)
