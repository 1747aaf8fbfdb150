"""`deca-ds report`: one self-contained HTML page about one or several runs."""

__lazy_modules__ = ["deca_ds.report.page"]

from argparse import ArgumentParser, Namespace
from pathlib import Path

from deca_ds.report.page import write_report


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "runs", type=Path, nargs="+", metavar="DIR", help="Output folders of `deca-ds train`."
    )
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="Default: report.html in the run's folder, or here if there are several runs.",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="Replace a file that is not a report of these same runs."
    )


def run(args: Namespace) -> None:
    path = args.output or (args.runs[0] if len(args.runs) == 1 else Path()) / "report.html"
    write_report(args.runs, path, args.overwrite)
    print(path)
