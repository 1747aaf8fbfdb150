"""Markdown tables from the rows of a results file."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import geometric_mean, median
from typing import Any

from benchmarks.speed.contenders import ENTRIES, OURS, PEERS

Row = dict[str, Any]
#: The rounds of each contender on one model, dtype and workload.
Case = dict[str, list[Row]]


def tables(rows: Iterable[Row], clock: str) -> str:
    """`clock` names the field that time is read from."""
    cases: dict[tuple[str, str, str], Case] = defaultdict(dict)
    failures = []
    for row in rows:
        key = (row["model"], row["dtype"], row["workload"])
        if "failure" in row:
            failures.append(f"- {row['contender']} on {', '.join(key)} failed: {row['failure']}")
            continue
        row = row | {"speed": row["tokens"] / row[clock], "thrift": row["tokens"] / row["operations"]}
        cases[key].setdefault(row["contender"], []).append(row)
    parts = []
    for model, dtype in dict.fromkeys(key[:2] for key in cases):
        chosen = {key[2]: case for key, case in cases.items() if key[:2] == (model, dtype)}
        parts += [f"### {model}, {dtype}", _figures(chosen), _gains(chosen)]
    return "\n\n".join(filter(None, [*parts, "\n".join(failures)]))


def _middle(rounds: list[Row], field: str) -> float | None:
    values = [row[field] for row in rounds if field in row]
    return median(values) if values else None


def _figures(cases: dict[str, Case]) -> str:
    lines = []
    for workload, case in cases.items():
        for name in filter(case.__contains__, ENTRIES):
            rounds = case[name]
            speeds = [row["speed"] for row in rounds]
            spread = f" ({min(speeds):,.0f} to {max(speeds):,.0f})" if len(speeds) > 1 else ""
            share, state = _middle(rounds, "update_share"), _middle(rounds, "state_per_parameter")
            sizes = (_middle(rounds, field) for field in ("pass_bytes", "peak_bytes", "cache_bytes"))
            lines.append(
                [
                    workload,
                    name,
                    f"{median(speeds):,.0f}{spread}",
                    f"{median(speeds) / _middle(rounds, 'thrift') / 1e9:,.0f}",
                    f"{share:.1%}" if share else "",
                    f"{state:.1f}" if state else "",
                    *(f"{size / 2**20:,.0f}" if size else "" for size in sizes),
                    " + ".join(
                        f"{min(row[x] for row in rounds):.1f}" for x in ("set_up_seconds", "warm_up_seconds")
                    ),
                ]
            )
    heads = ("tokens/s (range)", "GFLOP/s", "update and gossip", "state, B/parameter", "pass MiB", "peak MiB")
    return _table(("workload", "contender", *heads, "cache MiB", "set-up + first step, s"), lines)


def _gains(cases: dict[str, Case]) -> str:
    peers = [peer for peer in PEERS if any(peer in case for case in cases.values())]
    data = dict(zip(OURS, ("never repeats", "repeats"), strict=True))
    groups = {
        f"{name}, {data[ours]}": [(name, ours)] for name in cases for ours in OURS if ours in cases[name]
    }
    rows = [row for group in groups.values() for row in group]
    if len(cases) > 1:
        groups |= {f"**mean, {data[ours]}**": [row for row in rows if row[1] == ours] for ours in OURS}
        groups["**mean**"] = rows
    groups |= {
        f"{name}, never repeats, `frozen_int8`": [(name, "deca-int8")]
        for name in cases
        if "deca-int8" in cases[name]
    }

    def gain(group: list[tuple[str, str]], peer: str) -> str:
        if not all(peer in cases[name] for name, _ in group):
            return ""
        measured, counted = (
            geometric_mean(
                _middle(cases[name][ours], x) / _middle(cases[name][peer], x) for name, ours in group
            )
            for x in ("speed", "thrift")
        )
        return f"{measured:.2f}x ({counted:.2f}x)"

    lines = [[label, *(gain(group, peer) for peer in peers)] for label, group in groups.items() if group]
    return _table(("DECA's gain (by operation count)", *peers), lines) if peers and lines else ""


def _table(heads: Sequence[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in (heads, ["---"] * len(heads), *lines))
