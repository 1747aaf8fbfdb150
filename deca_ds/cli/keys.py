"""`deca-ds keys`: a new site's key and file."""

__lazy_modules__ = ["deca_ds.sites.config"]

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from deca_ds.sites.config import PUBLIC_FILE, SECRET_FILE, SITE_FILE, create_site, read_site_file


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="Where to write the key and the site file.")
    parser.add_argument("--name", required=True, help="What the other sites will call this one.")
    parser.add_argument(
        "--address", metavar="HOST:PORT", help="Where neighbours reach this site. Unset: it only dials out."
    )
    parser.add_argument(
        "--listen",
        metavar="IP:PORT",
        help="What this host opens for them. Unset: the address if it is an IP address of this host, else all of them.",
    )


def run(args: Namespace) -> None:
    folder, entry = args.folder, create_site(args.folder, args.name, args.address, args.listen)
    listen = read_site_file(folder / SITE_FILE).listen
    print(f"Wrote {folder / SECRET_FILE}, which must stay with you, and {folder / SITE_FILE}.")
    print(f"This site will listen on {listen}." if listen else "This site will only dial out.")
    print(f"Send {folder / PUBLIC_FILE} to whoever makes the job. It holds this line:\n")
    print(json.dumps(entry.model_dump(exclude_none=True), ensure_ascii=False))
