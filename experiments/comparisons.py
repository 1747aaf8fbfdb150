"""The tables of the study, most important first. Each row varies one thing of its table's trial."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product, starmap
from typing import Any, NamedTuple

from deca_ds.config import DecaConfig
from deca_ds.privacy.terms import Terms
from experiments.methods import METHODS, MOMENTUM, VISIT
from experiments.study import NotRun, Scores, Study, best
from experiments.tasks import TASKS
from experiments.trial import Trial

#: Those to train on.
AG_NEWS_ROWS = 5600


@dataclass(frozen=True)
class Row:
    title: str
    trial: Trial
    #: The trial whose search gives the learning rate. None keeps the rate that `trial` has.
    searched: Trial | None
    #: Also score each client's own model.
    clients: bool = False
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


def tables(base: Trial) -> dict[str, list[Row]]:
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
        methods = ("default", "exact", "tracking", "paper", "central-block", "lora", "central-adamw")
        return [Row("DECA default, no search", table, None), *map(of(table), methods)]

    def with_clients(rows: list[Row]) -> list[Row]:
        return [replace(row, clients=row.trial.method == "tracking") for row in rows]

    def wan(task: str, method: str, label: str = "", **changes: Any) -> Row:
        """Federated LoRA's rate is searched, and DECA has its defaults."""
        flags = {"batch_size": 4 if TASKS[task].test else 2} | changes.pop("flags", {})
        trial = replace(
            base, **{"task": task, "method": method, "clients": 4, "dirichlet": 0.1, "flags": flags} | changes
        )
        title = f"{TASKS[task].title}, {METHODS[method].title}{label}"
        return Row(title, trial, trial if method == "fed-lora" else None)

    def private(method: str, epsilon: float | None = None) -> Row:
        """As many examples as `steps` private batches have. Without privacy, they come in batches of the usual size."""
        rate = Terms.fit(DecaConfig(), AG_NEWS_ROWS).rate
        flags = {"epsilon": epsilon, "batch_size": 16} if epsilon else {"batch_size": 8}
        steps = base.steps if epsilon else round(base.steps * rate * AG_NEWS_ROWS / 32)
        trial = replace(base, method=method, clients=4, dirichlet=0.1, steps=steps, flags=flags)
        return Row(
            f"{METHODS[method].title}, " + (f"epsilon {epsilon}" if epsilon else "no privacy"), trial, None
        )

    row, tfns, alpaca = of(base), replace(base, task="tfns"), replace(base, task="alpaca")
    skewed = of(replace(base, dirichlet=0.05))
    signals = ("no-bma", "published", "unit-norm", "local", "gradient-units", "diffusion")
    graphs = ("erdos-renyi", "bipartite", "one-peer-exponential")
    return {
        "ag_news": with_clients(main_methods(base)),
        "skew": [
            *with_clients([*map(skewed, ("default", "exact", "tracking", "paper", "no-bma", "lora"))]),
            skewed("tracking", "tracking, `--weighting equal`", flags={"weighting": "equal"}),
        ],
        "tfns": main_methods(tfns),
        "federated_lora": [Row("DECA default, no search", tfns, None), of(tfns)("lora")],
        "alpaca": main_methods(alpaca),
        "signals": [
            *(row(method, rate_of="no-bma") for method in signals),
            row("paper-no-bma", None, "paper"),
        ],
        "baselines": [
            *map(row, ("lora-0.9", "adapters", "decaf", "adamw", "fedavg", "alone", "lora-tracking"))
        ],
        "small_gradients": [row(method, small_gradients=True) for method in ("tracking", "paper")],
        "variations": [
            row("tracking", "even split", dirichlet=None),
            *(row("tracking", f"the graph {graph}", flags={"topology": graph}) for graph in graphs),
            *(row("tracking", f"R = {r}", flags={"inner_steps": r}) for r in (VISIT // 4, VISIT // 2)),
            *(row("tracking", f"layers a block: {n}", flags={"layers_per_block": n}) for n in (1, 3)),
            row("tracking", "`betas` (0.9, 0.999)", flags=MOMENTUM),
            row("tracking", "clipping at 1", flags={"max_grad_norm": 1.0}),
            row("tracking", "`--weighting equal`", flags={"weighting": "equal"}),
            row("tracking", "int4 gossip", flags={"compression": "int4"}),
        ],
        "wan": [*starmap(wan, product(TASKS, ("default", "wan")))],
        "bytes": [wan("ag_news", method) for method in ("default", "wan", "fed-lora", "thrifty", "paper")],
        "wan_8": [wan("ag_news", method, ", 8 clients", clients=8) for method in ("default", "wan")],
        "privacy": [
            private("default"),
            *(private("default", epsilon) for epsilon in (8, 3, 1)),
            private("own-data"),
        ],
        "private_wan": [private("wan", 8)],
    }
