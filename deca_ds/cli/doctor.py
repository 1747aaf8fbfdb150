"""`deca-ds doctor`: what is installed, and what this machine can run."""

__lazy_modules__ = ["deca_ds.planning.installation", "deca_ds.sites.job", "deca_ds.sites.probe"]

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from deca_ds.planning.installation import examine
from deca_ds.sites.job import read_site
from deca_ds.sites.probe import examine_links


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if training cannot work. `deca-ds selftest` checks the links between ranks."
    parser.add_argument(
        "--site", type=Path, metavar="FILE", help="Also try the links to this site's neighbours."
    )
    parser.add_argument(
        "--wait",
        type=float,
        default=20,
        metavar="SECONDS",
        help="For neighbours to start training, or this check.",
    )


def run(args: Namespace) -> int:
    findings: Iterable[tuple[str, str, str]] = examine()
    if args.site:  # these import torch, which may be what is broken
        findings = chain(findings, examine_links(read_site(args.site), args.wait))
    return show(findings, "Ready to train. `deca-ds selftest` checks the links.")


def show(findings: Iterable[tuple[str, str, str]], all_well: str) -> int:
    """Returns the exit code."""
    problems = 0
    for state, subject, text in findings:
        print(f"{state:8}{subject:13} {text}", flush=True)
        problems += state == "PROBLEM"
    print(f"\n{problems} problem(s) to solve." if problems else f"\n{all_well}")
    return int(problems > 0)
