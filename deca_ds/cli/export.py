"""`deca-ds export`: a checkpoint as a folder that plain transformers loads."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="RUN", help="The output folder of `deca-ds train`.")
    parser.add_argument(
        "--output", type=Path, required=True, metavar="DIR", help="A folder that does not exist yet."
    )
    parser.add_argument("--step", type=int, metavar="N", help="The checkpoint's step. Default: the newest.")


def run(args: Namespace) -> None:
    from deca_ds.training.checkpoint_export import export_checkpoint

    step = export_checkpoint(args.folder, args.output, args.step)
    print(f"Saved the clients' average at step {step} to {args.output}")
