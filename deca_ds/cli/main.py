"""The `deca-ds` command.

Each command is one module of this package, listed in `COMMANDS`, with two functions:

    def add_arguments(parser: ArgumentParser) -> None
    def run(args: Namespace) -> int | None     # the exit code

Beside its own arguments a command finds `args.local_rank` (the launcher's, or None) and `args.argv`.
Only the chosen command is imported. It lists torch and the like in `__lazy_modules__`, so that `--help` is quick.
"""

import atexit
import logging
import os
import sys
import time
import traceback
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from difflib import get_close_matches
from importlib import import_module
from typing import NoReturn

from deca_ds import launcher
from deca_ds.errors import ConfigError, DecaError

COMMANDS = {
    "train": "Fine-tune a model on several clients.",
    "plan": "Show what a run will need and whether it fits, without loading weights.",
    "preview": "Show examples exactly as they are trained.",
    "eval": "Score a model on a data file.",
    "export": "Turn a run's checkpoint into a model folder.",
    "run": "Run your own training script with DECA, unedited.",
    "report": "Write an HTML page about one or several runs.",
    "keys": "Make the key and the file of a site, for a run between organisations.",
    "job": "Make or read the file that all sites of a run agree on.",
    "rehearse": "Check a site's part in a job and estimate its time, without training.",
    "serve": "Offer a finished model to the other sites.",
    "fetch": "Get a model from a site that serves it.",
    "doctor": "Check the packages, devices, MPI and launchers of this machine.",
    "selftest": "Check the devices and the links between clients.",
}
_GRACE_SECONDS = 5


def main(argv: Sequence[str] | None = None) -> int:
    launcher.supervise()
    _log_to_stderr()
    place, code = launcher.Placement(), 1
    try:
        place = launcher.discover()
        args = _parse(list(sys.argv[1:] if argv is None else argv))
        if argv is None and args.command == "train":
            atexit.register(lambda: _skip_teardown(code))  # before the libraries' handlers, so it runs last
        code = import_module(f"deca_ds.cli.{args.command}").run(args) or 0
    except DecaError as error:
        # Most errors strike every rank, and a launcher ends the others once a host's first rank has exited.
        # So the others wait, and only an error of their own survives to be printed. A slow exit outlasts the wait.
        time.sleep(_GRACE_SECONDS if place.local_rank else 0)
        if not (place.local_rank and error.shared):
            print(f"deca-ds: error: {error}", file=sys.stderr, flush=True)
    except KeyboardInterrupt:
        code = 130
    except SystemExit as request:  # from --help, a forked rank, or a user's script
        code = int(bool(request.code))
        raise
    except Exception:
        traceback.print_exc()
    finally:
        if code:
            launcher.report_failure()
    return code


def _skip_teardown(code: int) -> None:
    """Freeing the libraries' objects one by one takes seconds. MPI alone must finalize after that."""
    if "mpi4py.MPI" not in sys.modules:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message} (see `{self.prog} --help`)")


def _parse(argv: list[str]) -> Namespace:
    parser = _Parser(prog="deca-ds", description="Serverless full-parameter fine-tuning.", allow_abbrev=False)
    parser.add_argument("--local_rank", type=int, metavar="N", help="Added by the deepspeed launcher.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    parsers = {
        command: commands.add_parser(command, help=summary, description=summary, allow_abbrev=False)
        for command, summary in COMMANDS.items()
    }
    if name := next((word for word in argv if word in COMMANDS), None):
        import_module(f"deca_ds.cli.{name}").add_arguments(parsers[name])
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        raise ConfigError(_describe_unknown(unknown[0], parsers[args.command]))
    args.argv = argv
    return args


def _describe_unknown(word: str, parser: ArgumentParser) -> str:
    flag = word.partition("=")[0]
    close = get_close_matches(flag, list(parser._option_string_actions), n=1)
    hint = f"did you mean '{close[0]}'?" if close else f"see `{parser.prog} --help`"
    return f"unknown argument '{flag}' ({hint})"


def _log_to_stderr() -> None:
    logger = logging.getLogger("deca_ds")
    if not logger.handlers:
        logger.addHandler(_CurrentStderr())
        logger.setLevel(logging.INFO)


class _CurrentStderr(logging.Handler):
    """Looks `sys.stderr` up each time, since a progress bar replaces it in order to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        sys.stderr.write(f"{prefix}{self.format(record)}\n")
        sys.stderr.flush()
