"""`deca-ds fetch`: get a job's model from a site that serves it."""

__lazy_modules__ = ["deca_ds.training.model_sharing"]

from argparse import ArgumentParser, Namespace
from pathlib import Path

from deca_ds.checkpoint import disk
from deca_ds.errors import ConfigError
from deca_ds.sites.job import read_job, read_site
from deca_ds.training.model_sharing import fetch_model


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--site", type=Path, required=True, metavar="FILE", help="This party's site file.")
    parser.add_argument(
        "--config",
        type=Path,
        metavar="JOB",
        help="The job whose result or base model is wanted. Unset: any model.",
    )
    parser.add_argument(
        "--output", type=Path, required=True, metavar="DIR", help="A new folder for the model."
    )
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="For a site to answer.")
    parser.epilog = "Another site must run `deca-ds serve`."


def run(args: Namespace) -> None:
    disk.require_writable(args.output)
    if any(path != disk.draft_of(args.output) for path in args.output.glob("*")):
        raise ConfigError(f"{args.output} is not empty; choose another --output")
    job = read_job(args.config) if args.config else None
    sender, card = fetch_model(args.output, read_site(args.site, job), job, args.timeout, base=True)
    print(f"Saved    {args.output}, from {sender}\nWeights  {card.weights}")
