"""`deca-ds job`: make the file that all sites of a run agree on, or read one."""

__lazy_modules__ = ["deca_ds.training.job_terms"]

import json
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from deca_ds.checkpoint import disk
from deca_ds.cli.flags import add_settings
from deca_ds.cli.train import typed_settings
from deca_ds.config import EPSILON, read_json
from deca_ds.errors import ConfigError
from deca_ds.sites.config import Neighbour
from deca_ds.sites.job import KEY, Job, read_job, read_site
from deca_ds.training.config import GROUPS, PASSES, ROW, SITE_SETTINGS
from deca_ds.training.job_terms import make_job
from deca_ds.training.resolve import resolve

_OF_A_LAUNCH = {"clients", "transport", "dirichlet", "eval_every", "client_weight"}


def add_arguments(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    make = actions.add_parser("make", help="Write a job file.", allow_abbrev=False)
    make.add_argument("file", type=Path, help="The job file to write.")
    make.add_argument(
        "--sites", type=Path, nargs="+", default=[], metavar="FILE", help="Each party's public.json."
    )
    make.add_argument(
        "--from", dest="earlier", type=Path, metavar="FILE", help="A job whose sites and settings stay."
    )
    make.add_argument(
        "--without", nargs="+", default=[], metavar="NAME", help="Sites of that job that do not."
    )
    make.add_argument(
        "--deadline", type=float, metavar="SECONDS", help="After which a silent site is dropped. Default: 60."
    )
    make.epilog = "Of --data, the job keeps the names of the columns and labels."
    for title, (settings, hidden) in GROUPS.items():
        add_settings(make, settings, title, {*hidden, *_OF_A_LAUNCH, *SITE_SETTINGS} - {"data", "model"})
    check = actions.add_parser("check", help="Show what a job file says, and its hash.", allow_abbrev=False)
    check.add_argument("file", type=Path)
    check.add_argument(
        "--site", type=Path, metavar="FILE", help="Also check that the job has this site's key."
    )


def run(args: Namespace) -> None:
    job = _make(args) if args.action == "make" else read_job(args.file)
    resolve({"site": "unused", "data": "unused", "output": "unused"}, args.file)
    if site := getattr(args, "site", None):
        read_site(site, job)
    print(describe(job))


def _make(args: Namespace) -> Job:
    if os.path.lexists(args.file):
        raise ConfigError(f"{args.file} exists, and others may have agreed to it; choose another name")
    earlier = read_job(args.earlier) if args.earlier else None
    sites = [site for site in (earlier.sites if earlier else ()) if site.name not in args.without]
    if unknown := set(args.without) - {site.name for site in (earlier.sites if earlier else ())}:
        raise ConfigError(f"--without names {unknown.pop()}, which is no site of a job given with --from")
    for file in args.sites:
        try:
            sites.append(Neighbour.parse(read_json(file)))
        except ConfigError as error:
            raise ConfigError(f"{file} is not a public.json of `deca-ds keys`: {error}") from None
    if len(sites) < 2:
        raise ConfigError("a job needs two sites or more; give each one's public.json with --sites")
    typed, lengths = typed_settings(args), {"passes", "rounds", "max_steps"}
    kept = earlier.settings if earlier else {}
    kept = {name: value for name, value in kept.items() if not (name in lengths and lengths & typed.keys())}
    if earlier and "model" not in typed and not earlier.revision:
        raise ConfigError("the earlier job began from a folder; give the new one's --model")
    config = resolve(kept | typed | {"site": "unused", "output": "unused"})
    job = make_job(config, sites, args.deadline or (earlier.deadline if earlier else 60))
    disk.write_text(args.file, json.dumps({KEY: job.model_dump(mode="json")}, indent=2) + "\n")
    return job


def describe(job: Job) -> str:
    """Another party wrote the file, so its text is quoted: no control character may act on the terminal."""
    settings, data = dict(job.settings), job.meaning["data"]
    epsilon, unit = settings.pop("epsilon", EPSILON), settings.pop("privacy_unit", ROW)
    length = {name: settings.pop(name) for name in ("passes", "rounds", "max_steps") if name in settings}
    lines = [
        ("Job", job.hash),
        ("Model", repr(settings.pop("model")) + f" at the revision {job.revision!r}" * bool(job.revision)),
        ("Weights", job.weights),
        ("Data", f"{data['shape']!r}, from the columns {[*filter(None, data['columns'])]}"),
        ("Prompt", data["template"] and repr(data["template"])),
        ("Labels", data["labels"] and repr(data["labels"])),
        ("Length", json.dumps(length) if length else f"{PASSES:g} passes over all sites' examples"),
        ("Privacy", "none" if epsilon == "off" else f"epsilon {epsilon!r} for each {unit!r}"),
        ("Public", "; ".join(job.public)),
        ("Settings", json.dumps(settings) if settings else "the defaults"),
        *(("Site", f"{site.name}, {site.address or 'dials out'}, {site.public_key}") for site in job.sites),
        ("Links", ", ".join(map(" - ".join, job.links))),
        ("Deadline", f"{job.deadline:g} s"),
    ]
    return "\n".join(f"{title:9}{text}" for title, text in lines if text)
