"""`deca-ds plan`: what a run will need, and whether it fits, without loading weights."""

__lazy_modules__ = [
    "deca_ds.planning.advice",
    "deca_ds.planning.display",
    "deca_ds.planning.pace",
    "deca_ds.sites.probe",
    "deca_ds.planning.plan",
]

import json
import math
from argparse import ArgumentParser, Namespace
from functools import partial
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from deca_ds.cli import train
from deca_ds.config import read_json
from deca_ds.errors import ConfigError
from deca_ds.planning.advice import find_remedies
from deca_ds.planning.display import as_json, as_text
from deca_ds.planning.pace import describe, operations_a_second
from deca_ds.planning.plan import Plan, Planner
from deca_ds.sites.probe import Speed
from deca_ds.training.resolve import resolve

DOES_NOT_FIT = 2
_LEAST_MEMORY = 10**8


def add_hardware(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--gpu-memory",
        metavar="SIZE",
        help="Plan for one GPU of this size for each rank, such as 24GB or 80GiB. Unset: this machine's devices.",
    )
    parser.add_argument(
        "--tflops",
        type=positive,
        metavar="X",
        help="What a rank computes in a step's mean second. Unset: measured here, or 150 beside --gpu-memory.",
    )


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def add_arguments(parser: ArgumentParser) -> None:
    add_hardware(parser)
    parser.add_argument(
        "--link",
        type=positive,
        nargs=2,
        metavar=("MBIT/S", "MS"),
        help="The slowest link's rate and round trip, as `doctor --site` measures them. Adds the time and the preset.",
    )
    parser.add_argument("--json", action="store_true", help="Print JSON in place of text.")
    train.add_arguments(parser)
    parser.usage = (
        "%(prog)s --model NAME_OR_DIR --clients N [--data FILE ...] [--gpu-memory SIZE] [settings of train]"
    )
    parser.epilog = (
        f"Without --data, every example has --max-length tokens. Exit code {DOES_NOT_FIT}: no fit."
    )


def run(args: Namespace) -> int:
    memory = gpu_memory(args)
    flags = train.typed_settings(args)
    stated = {
        name for name, value in ((read_json(args.config) if args.config else {}) | flags).items() if value
    }
    # Placeholders for what only training needs. Neither is opened.
    flags |= dict.fromkeys({"output", "data"} - stated, "unused")
    config = resolve(flags, args.config)
    if "data" not in stated and not (config.run.has_length or config.job):
        flags["rounds"] = 1
        config = resolve(flags, args.config)

    planner = Planner(config, memory, with_data="data" in stated)

    def replan(change: dict[str, Any]) -> Plan:
        return planner.plan(resolve(flags | change, args.config))

    plan = planner.plan(config)
    remedies = [] if plan.fits else find_remedies(plan, replan)
    link, pace = args.link and Speed(args.link[1] / 1e3, args.link[0] * 1e6 / 8), {}
    if link or args.tflops:
        pace = dict(
            describe(plan, operations_a_second(plan, args.tflops), link, partial(planner.under, config))
        )
    print(
        json.dumps(as_json(plan, remedies) | pace, indent=2) if args.json else as_text(plan, remedies, pace)
    )
    return 0 if plan.fits else DOES_NOT_FIT


def gpu_memory(args: Namespace) -> int | None:
    if (text := args.gpu_memory) is None:
        return None
    try:
        size = TypeAdapter(ByteSize).validate_python(text)
    except (ValidationError, OverflowError):
        size = ByteSize(0)
    if size < _LEAST_MEMORY:
        raise ConfigError(
            f"--gpu-memory takes a GPU's size with its unit, such as 24GB or 80GiB, not {text!r}"
        )
    return int(size)
