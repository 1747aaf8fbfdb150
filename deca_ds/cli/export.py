"""`deca-ds export`: a checkpoint as a folder that plain transformers loads."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from deca_ds.training.checkpoint_export import export_checkpoint


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="RUN", help="The output folder of `deca-ds train`.")
    parser.add_argument(
        "--output", type=Path, required=True, metavar="DIR", help="A folder that does not exist yet."
    )
    parser.add_argument("--step", type=int, metavar="N", help="The checkpoint's step. Default: the newest.")
    parser.add_argument(
        "--model", metavar="NAME_OR_DIR", help="The model that the run began with, if it has moved."
    )


def run(args: Namespace) -> None:
    step = export_checkpoint(args.folder, args.output, args.step, args.model)
    print(f"Saved the clients' average at step {step} to {args.output}")
