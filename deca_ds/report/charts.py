"""What the page plots."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, NullFormatter

from deca_ds.algorithm.topology import Topology
from deca_ds.report.drawing import MOST_POINTS, Chart, chart, legend, short, thinned
from deca_ds.report.runs import Run, Series

#: With more clients than colours, a band from the lowest to the highest replaces their curves.
MOST_CURVES = 10
_MOST_NUMBERED, _MOST_EDGES, _MOST_VISITS, _MOST_TICKS = 32, 2000, 2000, 18


def across_runs(runs: Sequence[Run]) -> Iterator[Chart]:
    def draw(label: str, x: Callable[[Run], Series], axes: Axes) -> None:
        lines = [_curve(axes, x(run), run.columns["loss"])[0] for run in runs]
        legend(axes, lines, [short(run.name) for run in runs])
        axes.set(xlabel=label, ylabel="loss")
        axes.xaxis.set_major_formatter(EngFormatter(unit="B" if "sent" in label else ""))

    axes_x: dict[str, Callable[[Run], Series]] = {
        "step": lambda run: run.columns["step"],
        "seconds of training": lambda run: run.clock,
        "bytes sent": lambda run: run.columns["sent_bytes"],
    }
    for label, x in axes_x.items():
        yield chart(f"Training loss by {label}", "The mean over each run's clients.", partial(draw, label, x))


def of_run(run: Run) -> Iterator[Chart]:
    if np.isfinite(run.columns["held_out_loss"]).any():
        note = "Of the agreed model, on training rows that no client trains on."
        yield chart("Held-out loss", note, partial(_held_out, run))
    yield chart(
        "Training loss", "Of each client, on its own batches.", partial(_by_client, run, "client_loss", False)
    )
    if (run.columns["pull_norm"] > 0).any():
        yield chart(
            "Distance between clients",
            "How far one gossip moves a client's active block towards its neighbours' (Euclidean norm).",
            partial(_by_client, run, "pull_norm", True),
        )
    if (run.columns["grad_norm"] > 0).any():
        yield chart(
            "Gradient norm",
            "Of the active block, before clipping.",
            partial(_by_client, run, "grad_norm", True),
        )
    yield chart(
        "Block timeline", "The active block at each step; colours are rounds.", partial(_timeline, run)
    )
    topology = run.topology
    if topology.clients > 1 and topology.clients * topology.max_degree <= 2 * _MOST_EDGES:
        note = f"Spectral gap {topology.spectral_gap:.3g}. Averages go along the dark edges."
        note += f" From 0, the sites are {', '.join(run.sites)}." * bool(run.sites)
        yield chart("Graph", note, partial(_graph, topology))
    yield chart("Time by phase", "Waiting is the mean client's.", partial(_phases, run))
    yield chart(
        "Time by block",
        "Summed over its visits.",
        partial(_by_block, run, run.clock, "s"),
    )
    if run.columns["sent_bytes"][-1]:
        yield chart(
            "Bytes by block",
            "Sent by all clients: sums, gossip and closing averages, but not an average after the last step.",
            partial(_by_block, run, run.columns["sent_bytes"], "B"),
        )


def _curve(axes: Axes, x: Series, y: Series) -> list[object]:
    return list(axes.plot(*thinned(x, y), marker="." if len(x) < MOST_POINTS // 4 else None, markersize=4))


def _held_out(run: Run, axes: Axes) -> None:
    points = np.column_stack([run.columns["step"], run.columns["held_out_loss"]])
    if run.summary and run.summary.held_out:
        points = np.array(run.summary.held_out, float)  # with the base model's
    steps, losses = points[np.isfinite(points[:, 1])].T
    lines = [*_curve(axes, steps, losses), *axes.plot(steps[losses.argmin()], losses.min(), "o")]
    legend(axes, lines, ["held-out loss", "saved" if run.summary else "best so far"])
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))


def _by_client(run: Run, column: str, logarithmic: bool, axes: Axes) -> None:
    values = run.columns[column]
    if logarithmic:
        values = np.where(values > 0, values, np.nan)
        axes.set_yscale("log")
        # The stock formatter writes formulas, which are off.
        plain = FuncFormatter(lambda value, _: f"{value:g}")
        axes.yaxis.set_major_formatter(plain)
        axes.yaxis.set_minor_formatter(
            plain if np.nanmax(values) < 10 * np.nanmin(values) else NullFormatter()
        )
    known = np.isfinite(values).any(1) if logarithmic else slice(None)
    steps, values = run.columns["step"][known], values[known]
    if values.shape[1] <= MOST_CURVES:
        legend(axes, _curve(axes, steps, values), [f"client {index}" for index in range(values.shape[1])])
    else:
        x, y = thinned(steps, values)
        band = axes.fill_between(x, np.fmin.reduce(y, 1), np.fmax.reduce(y, 1), alpha=0.25, linewidth=0)
        (middle,) = axes.plot(x, np.ma.median(np.ma.masked_invalid(y), 1))
        legend(axes, [middle, band], ["median client", "lowest to highest"])
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))


def _timeline(run: Run, axes: Axes) -> None:
    steps, blocks, rounds = (run.columns[name] for name in ("step", "block", "round"))
    starts = np.flatnonzero((np.diff(blocks, prepend=-1) != 0) | (np.diff(rounds, prepend=-1) != 0))
    ends = np.append(starts[1:], len(steps)) - 1
    # More visits than that would share pixels.
    starts, ends = (
        at[np.linspace(0, len(at) - 1, min(len(at), _MOST_VISITS)).astype(int)] for at in (starts, ends)
    )
    rows = np.searchsorted(list(run.blocks), blocks[starts])
    colours = [f"C{int(number) % 2}" for number in rounds[starts]]
    width = min(14, 140 / len(run.blocks))
    axes.hlines(rows, steps[starts] - 1, steps[ends], colours, linewidth=width, capstyle="butt")
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    _name_rows(axes, list(run.blocks.values()))


def _by_block(run: Run, running_total: Series, unit: str, axes: Axes) -> None:
    _bars(axes, list(run.blocks.values()), run.by_block(running_total), unit)


def _phases(run: Run, axes: Axes) -> None:
    training, waits = run.clock[-1], run.total("wait_seconds")
    phases = {"training": training}
    if np.isfinite(waits).all():
        phases = {"waiting for gossip": waits.mean(), "other training": max(0, training - waits.mean())}
    phases |= run.summary.phase_seconds if run.summary else {}
    _bars(axes, list(phases), np.array(list(phases.values())), "s")


def _bars(axes: Axes, names: list[str], values: Series, unit: str) -> None:
    axes.barh(range(len(names)), values, height=min(0.7, 0.12 * len(names)))
    axes.xaxis.set_major_formatter(EngFormatter(unit=unit))
    axes.xaxis.set_major_locator(MaxNLocator(4))
    _name_rows(axes, names)


def _name_rows(axes: Axes, names: list[str]) -> None:
    every = -(-len(names) // _MOST_TICKS)
    axes.set_yticks(range(0, len(names), every), [short(name) for name in names[::every]], fontsize=8)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(False, axis="y")


def _graph(topology: Topology, axes: Axes) -> None:
    clients = range(topology.clients)
    graph = nx.Graph({client: topology.neighbours(client) for client in clients})
    tree = [(client, child) for client in clients for child in topology.children(client)]
    places, numbered = nx.circular_layout(graph), topology.clients <= _MOST_NUMBERED
    colours = [f"C{client if topology.clients <= MOST_CURVES else 0}" for client in clients]
    nx.draw_networkx_edges(graph, places, ax=axes, edge_color="0.8")
    nx.draw_networkx_edges(graph, places, tree, ax=axes, edge_color="0.25", width=1.6)
    nx.draw_networkx_nodes(graph, places, ax=axes, node_size=260 if numbered else 10, node_color=colours)
    if numbered:
        nx.draw_networkx_labels(graph, places, ax=axes, font_size=8, font_color="white")
    axes.set(xlim=(-1.2, 1.2), ylim=(-1.2, 1.2), aspect="equal")
    axes.set_axis_off()
