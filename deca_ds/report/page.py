"""Puts the page together, and writes it."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from deca_ds.errors import ConfigError
from deca_ds.report import charts, tables
from deca_ds.report.runs import Run
from deca_ds.training.run_folder import RunFolder


def write_report(folders: Sequence[Path], path: Path, overwrite: bool) -> None:
    """Unasked, it replaces only an earlier report of the same runs."""
    wholes = list(dict.fromkeys(folder.resolve() for folder in folders))
    if len(wholes) > charts.MOST_CURVES:
        raise ConfigError(
            f"a report tells at most {charts.MOST_CURVES} runs apart; give fewer than {len(wholes)}"
        )
    mark = hashlib.sha256(b"\0".join(sorted(map(bytes, wholes)))).hexdigest()[:16]
    if os.path.lexists(path) and not overwrite and not _bears(path, mark):
        raise ConfigError(
            f"{path} exists and is no report of these runs; add --overwrite, or choose another --output"
        )
    common = os.path.commonpath([whole.parent for whole in wholes])
    runs = [Run.read(whole, bytes(whole.relative_to(common)).decode(errors="replace")) for whole in wholes]
    for folder in folders:
        RunFolder(folder).mention_successor()
    page = _render(runs, mark)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}; choose another --output") from None


def _render(runs: Sequence[Run], mark: str) -> str:
    environment = Environment(
        loader=PackageLoader("deca_ds", "report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template("page.html").render(runs=runs, mark=mark, charts=charts, tables=tables)


def _bears(path: Path, mark: str) -> bool:
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return mark.encode() in file.read(512)
