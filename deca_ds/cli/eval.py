"""`deca-ds eval`: the scores that `train` reports, for any model and file, as one line of JSON."""

__lazy_modules__ = ["deca_ds.training.output", "deca_ds.training.scoring"]

from argparse import ArgumentParser, Namespace

from deca_ds.cli.flags import add_settings, given
from deca_ds.data.config import DataConfig
from deca_ds.training.output import to_json
from deca_ds.training.scoring import score


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="NAME_OR_DIR", help="It must fit one device.")
    parser.add_argument("--data", required=True, metavar="FILE", help="The examples to score.")
    parser.add_argument(
        "--reference",
        metavar="NAME_OR_DIR",
        help="For preferences. Unset: the run's base model, if it is on the Hub.",
    )
    add_settings(
        parser, DataConfig, "data (for a model that a run saved, that run's settings are the defaults)"
    )


def run(args: Namespace) -> None:

    print(to_json(score(args.model, args.data, given(args, DataConfig), args.reference)))
