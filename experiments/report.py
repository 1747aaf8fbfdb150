"""Results as Markdown tables and SVG plots."""

from collections.abc import Sequence
from pathlib import Path
from statistics import mean, median, stdev

from matplotlib.axes import Axes

from deca_ds.report.drawing import chart
from experiments.comparisons import Result, Row
from experiments.methods import METHODS
from experiments.tasks import TASKS


def spread(values: Sequence[float], digits: int = 1) -> str:
    """The mean, and the standard deviation over seeds."""
    return f"{mean(values):.{digits}f}" + (f" ± {stdev(values):.{digits}f}" if len(values) > 1 else "")


def table(results: Sequence[Result], missing: Sequence[Row]) -> str:
    rows = list(map(_cells, results))
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, ["---"] * len(names), *([row.get(name, "") for name in names] for row in rows)]
    text = "".join(f"| {' | '.join(line)} |\n" for line in lines) if rows else ""
    return text + (f"\nNot run: {'; '.join(row.title for row in missing)}.\n" if missing else "")


def plot(results: Sequence[Result], path: Path) -> None:
    """A dot for each seed, and a bar at their mean."""
    metric = max(
        TASKS[result.row.trial.task].metric for result in results
    )  # the loss, unless all have an accuracy

    def draw(axes: Axes) -> None:
        for place, result in enumerate(results):
            values = [test[metric] for test in result.tests]
            axes.plot(values, [place] * len(values), "o", color="C0", alpha=0.5)
            axes.plot(mean(values), place, "k|", markersize=14)
        axes.set_yticks(range(len(results)), [result.row.title.replace("`", "") for result in results])
        axes.set(xlabel=f"test {metric}", ylim=(len(results) - 0.5, -0.5))

    path.write_text(chart(path.stem, "", draw).svg)


def plot_bytes(results: Sequence[Result], path: Path) -> None:
    """The mean score of each method against what it sends."""
    metric = TASKS[results[0].row.trial.task].metric

    def draw(axes: Axes) -> None:
        for result in results:
            values, sent = [test[metric] for test in result.tests], result.costs[0]["sent_bytes"] / 1e6
            axes.plot([sent] * len(values), values, "o", color="C0", alpha=0.3)
            axes.plot(sent, mean(values), "k_", markersize=14)
            name = METHODS[result.row.trial.method].title.replace("`", "")
            axes.annotate(name, (sent, mean(values)), (9, 0), textcoords="offset points", va="center")
        axes.set(xscale="log", xlabel="MB sent by all clients", ylabel=f"test {metric}")
        axes.margins(x=0.25)

    path.write_text(chart(path.stem, "", draw).svg)


def _cells(result: Result) -> dict[str, str]:
    cells = {"method": result.row.title, "lr": f"{result.costs[0]['lr']:.1e}", "steps": str(result.steps)}
    cells["seeds"] = str(len(result.tests))
    for name, title in (("accuracy", "accuracy, %"), ("macro_f1", "macro-F1, %")):
        if name in result.tests[0]:
            cells[title] = spread([100 * test[name] for test in result.tests])
    cells["loss"] = spread([test["loss"] for test in result.tests], 3)
    cells["CPU s"] = f"{median(cost['cpu_seconds'] for cost in result.costs):.0f}"
    cells["MB sent"] = f"{median(cost['sent_bytes'] for cost in result.costs) / 1e6:,.1f}"
    if result.clients:
        worst = [100 * min(client["accuracy"] for client in clients) for clients in result.clients]
        cells["worst client, %"] = spread(worst)
    return cells
