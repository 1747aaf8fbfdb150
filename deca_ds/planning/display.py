"""A plan as text for people, and as JSON."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from rich.filesize import decimal

from deca_ds.planning.advice import Change, Remedy
from deca_ds.planning.moments import CACHE, RUNTIME
from deca_ds.planning.plan import Group, Plan
from deca_ds.planning.workload import RealData

_MOST_CLIENTS, _MOST_LABELS, _MOST_BLOCK_LINES = 8, 5, 12
_NOTABLE = 10**6


def as_json(plan: Plan, remedies: Sequence[Remedy]) -> dict[str, Any]:
    """Where summary.json has a key too, it means the same."""
    data = plan.data if isinstance(plan.data, RealData) else None
    return {
        "fits": plan.fits,
        "steps": plan.steps,
        # On a GPU, a run counts only what torch allocates.
        "peak_memory_bytes": plan.peak - plan.machine.runtime * (plan.machine.kind == "cuda"),
        "needed_bytes": plan.needed,
        "available_bytes": plan.machine.memory(),
        "memory": [
            {"clients": clients, "when": footprint.peak.when, "parts": footprint.peak.parts}
            for clients, footprint in plan.groups
        ],
        "sent_bytes": plan.sent_bytes,
        "blocks": [block.name for block in plan.blocks],
        "block_sizes": [block.size for block in plan.blocks],
        "spectral_gap": plan.topology.spectral_gap,
        "examples": data and [len(part) for part in data.training],
        "label_counts": data and [part.label_counts for part in data.training],
        "skew": data and data.skew,
        "remedies": [{"settings": change, "needed_bytes": other.needed} for change, other in remedies],
    }


def as_text(plan: Plan, remedies: Sequence[Remedy], pace: Mapping[str, str]) -> str:
    sections = [
        ("Model", _model(plan)),
        ("Blocks", _blocks(plan)),
        ("Length", _length(plan)),
        ("Data", _data(plan)),
        ("Privacy", _privacy(plan)),
        ("Graph", _graph(plan)),
        ("Traffic", _traffic(plan)),
        *((subject.title(), iter([text])) for subject, text in pace.items()),
        *(("Memory", _memory(plan, group)) for group in plan.groups),
        ("Fits", _verdict(plan, remedies)),
    ]
    return "\n".join(
        f"{'' if index else title:9}{line}" for title, lines in sections for index, line in enumerate(lines)
    )


def _model(plan: Plan) -> Iterator[str]:
    yield f"{plan.run.model}: {sum(block.size for block in plan.blocks):,} parameters to train, {plan.run.dtype}"


def _blocks(plan: Plan) -> Iterator[str]:
    yield f"{len(plan.blocks)}, of these sizes:"
    runs = [list(run) for _, run in groupby(plan.blocks, lambda block: float(f"{block.size:.2g}"))]
    for run in runs[:_MOST_BLOCK_LINES]:
        names = run[0].name + f" ... {run[-1].name}" * (len(run) > 1)
        yield f"{len(run):3} x {max(block.size for block in run):>13,}  {names}"
    if rest := [block.size for run in runs[_MOST_BLOCK_LINES:] for block in run]:
        yield f"{len(rest):3} more, of at most {max(rest):,}"


def _length(plan: Plan) -> Iterator[str]:
    last, reached = plan.schedule.at(plan.steps - 1), plan.schedule.reached(plan.steps)
    yield f"{'up to ' * plan.run.may_stop}{plan.steps:,} steps, {last.length} to a block, in {last.round + 1} round(s)"
    if reached < len(plan.blocks):
        yield f"Too short: only {reached} of {len(plan.blocks)} blocks are trained. Add steps, or lower --inner-steps."


def _data(plan: Plan) -> Iterator[str]:
    data = plan.data
    if not isinstance(data, RealData):
        yield f"none given: every example is taken to have {data.length:,} tokens (--max-length), all supervised"
        return
    sizes = [len(part) for part in data.training]
    longest = max(part.lengths.max() for part in data.training)
    skew = "" if data.skew is None else f"; label skew {data.skew:.2f} (0 is even)"
    yield f"{sum(sizes):,} examples of at most {longest:,} tokens{skew}"
    for client, part in enumerate(data.training[:_MOST_CLIENTS]):
        drawn = plan.steps * plan.batch(client)
        commonest = sorted((part.label_counts or {}).items(), key=lambda item: -item[1])[:_MOST_LABELS]
        # Quoted, so that control characters in a label do not act on the terminal.
        labels = ", ".join(f"{label!r} {count / len(part):.0%}" for label, count in commonest if count)
        yield f"client {client}: {len(part):>7,} examples, {drawn / len(part):5.1f} passes  {labels}".rstrip()
    if len(sizes) > _MOST_CLIENTS:
        rest = sizes[_MOST_CLIENTS:]
        yield f"{len(rest)} more, with {min(rest):,} to {max(rest):,} examples"


def _privacy(plan: Plan) -> Iterator[str]:
    if terms := plan.terms:
        yield (
            f"epsilon {plan.optimizer.epsilon:g} and delta {terms.delta:g} for each {terms.unit}; a step draws "
            f"{terms.batch:,.0f} of {terms.units:,} in the mean"
        )


def _graph(plan: Plan) -> Iterator[str]:
    topology = plan.topology
    name: str = plan.run.topology if isinstance(plan.run.topology, str) else "your own"
    if plan.sites:
        near = ", ".join(plan.sites[other] for other in topology.neighbours(plan.own))
        yield f"{plan.sites[plan.own]} is linked to {near}. The other sites are taken to be like this one"
        name = "of the sites"
    yield (
        f"{name}: {topology.clients} client(s) with at most {topology.max_degree} neighbour(s), "
        f"spectral gap {topology.spectral_gap:.3g}"
    )


def _traffic(plan: Plan) -> Iterator[str]:
    traffic = plan.traffic
    yield f"{decimal(traffic.total)} in all: " + ", ".join(
        f"{decimal(size)} of {kind}" for kind, size in traffic.kinds.items() if size
    )
    yield (
        f"{decimal(traffic.total // plan.steps)} in a mean step, "
        f"{decimal(traffic.busiest_client // plan.steps)} of it from the busiest client"
    )
    if plan.sites:
        yield f"This site sends {decimal(plan.sent_bytes)}, or {decimal(plan.sent_bytes // plan.steps)} in a mean step"


def _memory(plan: Plan, group: Group) -> Iterator[str]:
    footprint = group.footprint
    when, parts = footprint.peak
    whose = f"client(s) {', '.join(map(str, group.clients))}" if len(plan.groups) > 1 else "each client"
    who = "the one process" if plan.run.transport == "local" else f"a rank of {whose} ({footprint.ranks})"
    yield f"of {who}, with {footprint.load.heaviest['input_ids'].numel():,} tokens in the heaviest micro-batch"
    yield f"The peak comes {when}:"
    notes = {CACHE: "  (apart: it only saves time, and stays within its budget)", RUNTIME: "  (no tensors)"}
    for name, size in (*parts.items(), ("total", parts.total())):
        if size >= _NOTABLE:
            yield f"  {name:17}{_gigabytes(size):>11}{notes.get(name, '')}"
    if footprint.margin >= _NOTABLE:
        yield f"A checkpoint that happens to be written just then adds up to {_gigabytes(footprint.margin)}."
    if plan.machine.kind == "cuda":
        yield f"Its host also needs {_gigabytes(footprint.host)} for a client's first rank, which saves the model."


def memory_verdict(plan: Plan) -> str:
    device = "a GPU" if plan.machine.kind == "cuda" else "this host"
    shared = f", which {plan.sharers} ranks share" * (plan.sharers > 1)
    return f"{_gigabytes(plan.needed)} of the {_gigabytes(plan.machine.memory())} of {device}{shared}"


def _verdict(plan: Plan, remedies: Sequence[Remedy]) -> Iterator[str]:
    yield f"{'yes' if plan.fits else 'NO'}: {memory_verdict(plan)}"
    if remedies:
        yield f"To fit, add {'one of these lines' if len(remedies) > 1 else 'this'}:"
        for change, other in remedies:
            yield f"  {_flags(change)}  ({_gigabytes(other.needed)})"
    elif not plan.fits:
        yield "No setting tried is enough. Take a smaller model, a lower --max-length, or more or larger devices."


def _flags(change: Change) -> str:
    words = (
        f"--{name.replace('_', '-')}{f' {value}' * (value is not True)}" for name, value in change.items()
    )
    return " ".join(words)


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:,.3f} GB"
