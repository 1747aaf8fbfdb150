"""`deca-ds keys`: a new site's key and file."""

__lazy_modules__ = ["deca_ds.sites.config"]

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from deca_ds.sites.config import SECRET_FILE, SITE_FILE, create_site


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="Where to write the key and the site file.")
    parser.add_argument("--name", required=True, help="What the other sites will call this one.")
    parser.add_argument(
        "--address", metavar="HOST:PORT", help="Where neighbours reach this site. Unset: it only dials out."
    )


def run(args: Namespace) -> None:

    entry = create_site(args.folder, args.name, args.address)
    print(f"Wrote {args.folder / SECRET_FILE}, which must stay with you, and {args.folder / SITE_FILE}.")
    print('Give each neighbour this line, for the "neighbours" of its own file:\n')
    print(json.dumps(entry.model_dump(exclude_none=True), ensure_ascii=False))
