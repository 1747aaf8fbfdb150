"""The tables of the study, most important first. Each row varies one thing of its table's trial."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product, starmap
from statistics import median
from typing import Any, NamedTuple

from deca_ds.algorithm.schedule import INNER_STEPS
from experiments.methods import METHODS, MOMENTUM, VISIT
from experiments.study import NotRun, Scores, Study, best
from experiments.tasks import TASKS
from experiments.trial import Trial


@dataclass(frozen=True)
class Row:
    title: str
    trial: Trial
    #: The trial whose search gives the learning rate. None keeps the rate that `trial` has.
    searched: Trial | None
    #: Also score each client's own model.
    clients: bool = False
    #: Train for this share of the CPU time that decentralized LoRA takes.
    lora_time: float | None = None
    most_seeds: int | None = None


class Result(NamedTuple):
    """Each list has an entry for each seed."""

    row: Row
    steps: int
    costs: list[dict[str, float]]
    tests: list[Scores]
    clients: list[list[Scores]]


def measure(study: Study, row: Row, seeds: int) -> Result:
    """Only here is the test file scored: after the search, and once for each model.

    A study that may do no more work gives the seeds that it has.
    """
    trial = _tuned(study, row.trial, row.searched)
    if row.lora_time:

        def seconds(one: Trial) -> float:
            return median(study.cost(replace(one, seed=seed))["cpu_seconds"] for seed in range(seeds))

        lora = replace(row.trial, method="lora")
        share = row.lora_time * seconds(_tuned(study, lora, lora)) / seconds(trial)
        trial = replace(trial, steps=max(1, int(share * trial.steps)))
    result = Result(row, trial.steps, [], [], [])
    with suppress(NotRun):
        for seed in range(min(seeds, row.most_seeds or seeds)):
            seeded = replace(trial, seed=seed)
            result.tests.append(study.scores(seeded, "test"))
            result.costs.append(study.cost(seeded))
    with suppress(NotRun):
        for seed in range(len(result.tests) if row.clients else 0):
            result.clients.append(study.client_scores(replace(trial, seed=seed)))
    if not result.tests:
        raise NotRun
    return result


def _tuned(study: Study, trial: Trial, searched: Trial | None) -> Trial:
    return replace(trial, doublings=best(study.search(searched))) if searched else trial


def tables(base: Trial, larger: Trial) -> dict[str, list[Row]]:
    def of(table: Trial) -> Callable[..., Row]:
        def row(method: str, title: str | None = None, rate_of: str | None = None, **changes: Any) -> Row:
            """A row with `changes` takes the rate found without them."""
            trial, searched = (
                replace(table, method=method, **changes),
                replace(table, method=rate_of or method),
            )
            return Row(title or METHODS[method].title, trial, searched)

        return row

    def main_methods(table: Trial) -> list[Row]:
        default, *others = map(of(table), ("default", "paper", "central-block", "lora", "central-adamw"))
        return [default, Row("DECA default, no search", table, None), *others]

    def against_lora(table: Trial) -> list[Row]:
        return [
            replace(of(table)("default", f"DECA default, {name}"), lora_time=share)
            for name, share in (("in LoRA's time", 1.0), ("in half of LoRA's time", 0.5))
        ]

    def with_clients(rows: list[Row]) -> list[Row]:
        return [replace(row, clients=row.trial.method == "tracking") for row in rows]

    def wan(task: str, method: str) -> Row:
        """With the package's own R and batch size, on which the bytes and the drift depend."""
        flags = {"inner_steps": INNER_STEPS, "batch_size": 8}
        trial = replace(base, task=task, method=method, clients=4, steps=2 * base.steps, flags=flags)
        title = f"{TASKS[task].title}, {METHODS[method].title}"
        return Row(title, trial, None, most_seeds=1 if method == "paper" else None)

    row, tfns, alpaca = of(base), replace(base, task="tfns"), replace(base, task="alpaca")
    skewed = of(replace(base, dirichlet=0.05))
    signals = ("no-bma", "published", "unit-norm", "local", "gradient-units", "diffusion")
    graphs = ("erdos-renyi", "bipartite", "one-peer-exponential")
    return {
        "ag_news": [*main_methods(base), *with_clients([row("tracking")])],
        "skew": [
            *with_clients([*map(skewed, ("default", "tracking", "paper", "no-bma", "lora"))]),
            skewed("default", "DECA, `--weighting equal`", flags={"weighting": "equal"}),
        ],
        "tfns": main_methods(tfns),
        "alpaca": [
            *main_methods(alpaca),
            of(alpaca)("default", "DECA, `betas` (0.9, 0.999)", flags=MOMENTUM),
        ],
        "time": against_lora(base),
        "signals": [
            *(row(method, rate_of="no-bma") for method in signals),
            row("paper-no-bma", None, "paper"),
        ],
        "baselines": [
            *map(row, ("lora-0.9", "adapters", "decaf", "adamw", "fedavg", "alone", "lora-tracking"))
        ],
        "small_gradients": [row(method, small_gradients=True) for method in ("default", "paper")],
        "variations": [
            row("default", "even split", dirichlet=None),
            *(
                row("tracking", f"tracking on the graph {graph}", flags={"topology": graph})
                for graph in graphs
            ),
            *(row("default", f"R = {r}", flags={"inner_steps": r}) for r in (VISIT // 4, VISIT // 2)),
            *(row("default", f"layers a block: {n}", flags={"layers_per_block": n}) for n in (1, 3)),
            row("default", "`betas` (0.9, 0.999)", flags=MOMENTUM),
            row("default", "clipping at 1", flags={"max_grad_norm": 1.0}),
            row("default", "`--weighting equal`", flags={"weighting": "equal"}),
            row("tracking", "tracking with int4 gossip", flags={"compression": "int4"}),
        ],
        "larger_model": [
            Row(METHODS[method].title, replace(larger, method=method), replace(base, method=method))
            for method in ("default", "central-block", "lora")
        ],
        "wan": [*starmap(wan, product(("ag_news", "tfns"), ("default", "wan"))), wan("tfns", "paper")],
    }
