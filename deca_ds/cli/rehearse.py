"""`deca-ds rehearse`: check a site's part in a job, and estimate its time, without training."""

__lazy_modules__ = ["deca_ds.planning.rehearsal"]

from argparse import ArgumentParser, Namespace

from deca_ds.cli import train
from deca_ds.cli.doctor import show
from deca_ds.cli.plan import add_hardware, gpu_memory
from deca_ds.errors import ConfigError
from deca_ds.planning.rehearsal import rehearse
from deca_ds.training.resolve import resolve


def add_arguments(parser: ArgumentParser) -> None:
    add_hardware(parser)
    parser.add_argument(
        "--wait", type=float, default=60, metavar="SECONDS", help="For neighbours to rehearse or train too."
    )
    train.add_arguments(parser)
    parser.usage = "%(prog)s --config JOB --site FILE --data FILE [--gpu-memory SIZE] [settings of train]"
    parser.epilog = "Exits with 1 if the run cannot work."


def run(args: Namespace) -> int:
    config = resolve({"output": "unused"} | train.typed_settings(args), args.config)
    if not config.job:
        raise ConfigError(
            "a rehearsal needs a job file as --config. Without one, use `deca-ds plan` and `doctor --site`"
        )
    return show(rehearse(config, gpu_memory(args), args.tflops, args.wait), "Ready to train.")
