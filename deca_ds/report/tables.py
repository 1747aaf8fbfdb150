"""What the page lists. Cells are plain text, which the template escapes."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from rich.filesize import decimal

from deca_ds.report.runs import Comparison, Figure, Figures, Run, Summary
from deca_ds.sites.attendance import as_text
from deca_ds.training.comparison import verdict

_SCORES = {
    "loss": "evaluation loss",
    "accuracy": "accuracy",
    "macro_f1": "macro-F1",
    "preference_accuracy": "preference accuracy",
    "margin": "margin",
}
_MOST_LABELS = 20
_NONE = "\N{EN DASH}"


class Cell(NamedTuple):
    text: str
    #: From 0 to 1.
    shade: float = 0.0


class Table(NamedTuple):
    title: str
    note: str
    header: list[str]
    rows: list[list[Cell]]


def results(runs: Sequence[Run]) -> Table:
    def finished(cell: Callable[[Summary], str]) -> list[str]:
        return [cell(run.summary) if run.summary else _NONE for run in runs]

    def change(score: str) -> list[str]:
        return finished(
            lambda s: (
                f"{_number(s.eval_before.get(score))} → {_number(s.eval[score])}"
                if score in s.eval
                else _NONE
            )
        )

    sent = [(run.summary and run.summary.sent_bytes) or int(run.columns["sent_bytes"][-1]) for run in runs]
    columns = {
        "run": [run.name for run in runs],
        "steps": [
            f"{run.summary.steps:,}" if run.summary else f"{run.columns['step'][-1]:,.0f} so far"
            for run in runs
        ],
        "saved step": finished(lambda s: _NONE if s.saved_step in (None, s.steps) else f"{s.saved_step:,}"),
        **{title: change(score) for score, title in _SCORES.items()},
        "epsilon": finished(lambda s: str(s.privacy.get("epsilon")) if s.privacy else _NONE),
        "training time": [f"{run.clock[-1]:,.1f} s" for run in runs],
        "tokens/s": finished(lambda summary: _number(summary.tokens_per_second, "{:,.0f}")),
        "peak memory": finished(lambda s: decimal(s.peak_memory_bytes) if s.peak_memory_bytes else _NONE),
        "sent": [decimal(size) for size in sent],
    }
    return _table("Results", "Scores are the agreed model's, before and after training.", columns)


def differences(runs: Sequence[Run]) -> Table:
    settings = [run.settings.model_dump(mode="json") for run in runs]
    names = dict.fromkeys(name for own in settings for name in own if name != "output")
    texts = {name: [_setting(own.get(name)) for own in settings] for name in names}
    columns = {name: values for name, values in texts.items() if len(set(values)) > 1}
    return _table(
        "Settings that differ", "" if columns else "None do.", {"run": [r.name for r in runs]} | columns
    )


def settings(run: Run) -> dict[str, str]:
    values = run.settings.model_dump(mode="json")
    return {name: _setting(value) for name, value in values.items() if value is not None}


def of_clients(run: Run) -> Iterator[Table]:
    summary, losses = run.summary, run.columns["client_loss"]
    clients = [str(client) for client in range(run.settings.clients)]
    columns = {"site": [summary.site]} if summary and summary.site else {"client": clients}
    if summary:
        columns["examples"] = [f"{count:,}" for count in summary.examples]
        columns["passes"] = [f"{passes:.1f}" for passes in summary.passes] or [_NONE]
    columns["training loss"] = list(map(_number, losses[-max(1, len(losses) // 10) :].mean(0)))
    note = "The training loss is the mean over the last tenth of the steps."
    if summary and summary.eval_clients:
        columns |= {
            title: [_number(own.get(key)) for own in summary.eval_clients] for key, title in _SCORES.items()
        }
        note += " Scores are the agreed model's on each client's own evaluation examples."
    columns["waited"] = [_number(seconds, "{:,.1f} s") for seconds in run.total("wait_seconds")]
    columns["steps left out"] = [_number(count, "{:,.0f}") for count in run.total("skipped")]
    yield _table("This site" if run.settings.site else "Clients", note, columns)
    if summary and summary.attendance:
        stays = {
            "site": list(summary.attendance),
            "took part in the steps": [*map(as_text, summary.attendance.values())],
        }
        yield _table("Sites", "A site counts until the step at which the others found it gone.", stays)
    if summary and summary.label_counts:
        yield _label_skew(summary.label_counts)


def of_comparison(comparison: Comparison) -> Iterator[Table]:
    def cells(rows: list[Figures]) -> dict[str, list[str]]:
        return {
            model: ["{} ({} to {})".format(*map(_number, row[model])) for row in rows] for model in rows[0]
        }

    note = (
        f"On {comparison.examples:,} held-out examples of this site, with 95% intervals from resampling them."
    )
    names = {"score": [_SCORES[name] for name in comparison.scores]}
    yield _table(verdict(comparison.model_dump()), note, names | cells(list(comparison.scores.values())))
    if classes := comparison.classes:
        names = {
            "label": [row.label for row in classes],
            "examples": [f"{row.examples:,}" for row in classes],
        }
        note = "The share of each label's examples that got it. An interval of few examples is too narrow."
        yield _table("By label", note, names | cells([row.recall for row in classes]))


def _label_skew(counts: list[dict[str, int]]) -> Table:
    overall = sum(map(Counter, counts), Counter[str]())
    labels = [label for label, _ in overall.most_common(_MOST_LABELS)]
    rows = []
    for client, own in (*enumerate(counts), ("all", overall)):
        total = max(1, sum(own.values()))
        shares = [own.get(label, 0) / total for label in labels]
        rows.append([Cell(str(client)), *(Cell(f"{share:.0%}", share) for share in shares)])
    left_out = f" Only the {_MOST_LABELS} commonest of {len(overall)} are shown." * (
        len(overall) > _MOST_LABELS
    )
    return Table(
        "Label skew", f"Each label's share of a client's examples.{left_out}", ["client", *labels], rows
    )


def _table(title: str, note: str, columns: dict[str, list[str]]) -> Table:
    filled = {name: cells for name, cells in columns.items() if set(cells) != {_NONE}}
    rows = [list(map(Cell, row)) for row in zip(*filled.values(), strict=False)]
    return Table(title, note, list(filled), rows)


def _number(value: Figure, style: str = "{:.3f}") -> str:
    return _NONE if value is None or math.isnan(value) else style.format(value)


def _setting(value: Any) -> str:
    if isinstance(value, list) and not any(isinstance(item, list) for item in value):
        return " ".join(map(_setting, value))
    return value if isinstance(value, str) else "unset" if value is None else json.dumps(value)
