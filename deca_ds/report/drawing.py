"""Turns a function that draws on axes into inline SVG, in which all text is just text."""

import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from deca_ds.report.runs import Series

#: A longer curve shows means of neighbouring steps, so that the page's size does not grow with the run's length.
MOST_POINTS = 200
_LONGEST_LABEL = 30
_STYLE: dict[str, Any] = {
    "text.parse_math": False,  # or a pair of dollar signs in a name would start a formula
    "svg.fonttype": "none",
    "svg.hashsalt": "deca-ds",
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "0.6",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.92",
    "lines.linewidth": 1.2,
    "legend.frameon": False,
    "legend.fontsize": 8,
}


class Chart(NamedTuple):
    title: str
    note: str
    svg: Markup


def chart(title: str, note: str, draw: Callable[[Axes], None]) -> Chart:
    # The user's matplotlibrc could turn TeX on. And the browser has the glyphs that matplotlib's font lacks.
    with matplotlib.style.context(_STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure, text = Figure((5.2, 3.2), layout="constrained"), io.StringIO()
        draw(figure.subplots())
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    # matplotlib escapes every label. What precedes the root element is for files only.
    return Chart(title, note, Markup("".join(text.getvalue().partition("<svg")[1:])))


def short(label: str) -> str:
    """Names differ at their ends."""
    label = "".join(character if character.isprintable() else " " for character in label)
    return label if len(label) <= _LONGEST_LABEL else "…" + label[1 - _LONGEST_LABEL :]


def thinned(x: Series, y: Series) -> tuple[Series, Series]:
    """At most `MOST_POINTS` points. `y` has one curve, or one in each column; NaN stays a gap."""
    starts = np.unique(np.linspace(0, len(x), MOST_POINTS, endpoint=False).astype(int))

    def means(values: Series) -> Series:
        known = np.isfinite(values)
        counts = np.add.reduceat(known, starts, dtype=float)
        return np.add.reduceat(np.where(known, values, 0), starts) / np.where(counts, counts, np.nan)

    return means(x), means(y)


def legend(axes: Axes, lines: Sequence[Any], labels: Sequence[str]) -> None:
    columns = max(1, min(5, 50 // max(map(len, labels))))
    axes.figure.legend(lines, labels, loc="outside upper center", ncols=columns, columnspacing=1.2)
