"""`deca-ds serve`: offer a finished model to the other sites."""

__lazy_modules__ = ["deca_ds.training.model_sharing"]

import math
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from deca_ds.errors import ConfigError
from deca_ds.sites.job import KEY, parse_job, read_job, read_site
from deca_ds.training.model_sharing import serve_model
from deca_ds.training.run_folder import RunFolder
from deca_ds.training.stored_settings import read_settings


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, metavar="DIR", help="A finished run, or a model that a run saved."
    )
    parser.add_argument("--site", type=Path, metavar="FILE", help="This party's site file. Unset: the run's.")
    parser.add_argument(
        "--config", type=Path, metavar="JOB", help="The job whose sites may fetch. Unset: the run's."
    )
    parser.add_argument(
        "--minutes", type=float, default=math.inf, help="Until it ends. Unset: until it is stopped."
    )


def run(args: Namespace) -> None:
    home = RunFolder(args.folder)
    stored = read_settings(home.settings) if home.wrote(home.settings) else {}
    if not (file := args.site or stored.get("site")):
        raise ConfigError(f"{args.folder} is no run of a site; give --site")
    job = parse_job(stored[KEY], home.settings) if stored.get(KEY) else None
    site = read_site(Path(file), read_job(args.config) if args.config else job)
    end = time.monotonic() + 60 * args.minutes
    serve_model(home.model if stored else args.folder, site, lambda: time.monotonic() > end)
