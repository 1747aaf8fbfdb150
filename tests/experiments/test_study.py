"""The learning study runs every method fairly, and never does the same work twice."""

import json
from dataclasses import replace

import pytest
import torch

from experiments import study as studies
from experiments.__main__ import main
from experiments.adapters import refactor
from experiments.methods import METHODS
from experiments.study import Study, best
from experiments.trial import Trial
from tests.training.runs import write_model, write_topics


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    write_topics(folder / "ag_news_train.csv", 96, seed=0)
    write_topics(folder / "ag_news_test.csv", 24, seed=1)
    write_model(folder / "model")
    return folder


def small(data, **changes):
    return replace(Trial(model=str(data / "model"), clients=4, steps=26, doublings=3), **changes)


QUICK = ("diffusion", "decaf", "fedavg", "central-adamw")


@pytest.mark.parametrize(
    "method", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in METHODS]
)
def test_every_method_learns_from_the_same_number_of_examples(data, tmp_path, method):
    study, trial = Study(data, tmp_path), small(data, method=method, dirichlet=None)
    untrained = study.scores(replace(trial, steps=1, doublings=-30), "validation")
    assert study.scores(trial, "validation")["loss"] < untrained["loss"] - 0.01
    # An example has about 9 tokens.
    assert 8 < study.cost(trial)["tokens"] / (26 * 4 * 4) < 11


def test_a_search_ends_with_its_best_rate_inside_and_never_scores_the_test_file(data, tmp_path):
    merits = Study(data, tmp_path).search(small(data, method="central-block"))
    assert min(merits) < best(merits) < max(merits)
    assert not list(tmp_path.rglob("test.json"))


def test_the_command_resumes_and_says_what_it_has_not_run(data, tmp_path, monkeypatch):
    command = [data, tmp_path, "--model", data / "model", "--clients", 2, "--steps", 4, "--seeds", 2]
    main([*map(str, command), "--tables", "skew"])
    first = (tmp_path / "tables.md").read_text()
    assert "worst client" in first and "±" in first and "<svg" in (tmp_path / "skew.svg").read_text()
    last = json.loads(next(tmp_path.glob("trials/*default*/metrics.jsonl")).read_text().splitlines()[-1])
    assert all(len(last[name]) == 2 for name in ("client_loss", "grad_norm", "update_norm", "pull_norm"))

    monkeypatch.setattr(studies, "train", None)
    main([*map(str, command), "--tables", "skew", "baselines", "--minutes", "0"])
    again = (tmp_path / "tables.md").read_text()
    assert again.startswith(first) and "decentralized adapters" in again.partition("Not run: ")[2]


def test_decaf_keeps_the_best_low_rank_part_of_the_mixed_products():
    torch.manual_seed(0)
    downs, ups, shares = torch.randn(3, 2, 9), torch.randn(3, 7, 2), torch.tensor([0.5, 0.3, 0.2])
    u, values, vt = torch.linalg.svd((shares[:, None, None] * ups @ downs).sum(0))
    down, up = refactor(downs, ups, shares)
    torch.testing.assert_close(up @ down, u[:, :2] * values[:2] @ vt[:2])


@pytest.mark.slow
def test_every_row_of_the_other_tables_runs(data, tmp_path):
    rows = [
        {"instruction": "the old crab", "input": "", "output": "some salt " * (1 + i % 3)} for i in range(40)
    ]
    (data / "alpaca.json").write_text(json.dumps(rows))
    command = [data, tmp_path, "--model", data / "model", "--clients", 2, "--steps", 3, "--seeds", 1]
    main([*map(str, command), "--tables", "alpaca", "small_gradients", "variations"])
    text = (tmp_path / "tables.md").read_text()
    assert text.count(".svg") == 3 and "Not run" not in text and "nan" not in text
