"""`deca-ds export` and `deca-ds eval` on the files of a sharded run."""

import json

import pytest

from tests.training.runs import distance, summary, train, typed, write_topics


@pytest.fixture(scope="module")
def run(inputs, tmp_path_factory):
    """Under `paper`, clients differ in every block until the final average."""
    output = tmp_path_factory.mktemp("run")
    settings = {
        "preset": "paper",
        "inner_steps": 3,
        "lr": 0.01,
        "max_steps": 8,
        "save_every": 4,
        "shards": [2, 1],
    }
    train(3, inputs | settings | {"weighting": "examples", "dirichlet": 0.5, "output": output})
    return output


def test_the_last_checkpoint_exports_as_the_runs_model(run, tmp_path):
    newest, older, taken, absent = typed(
        ["export", run, "--output", tmp_path / "newest" / "model"],
        ["export", run, "--output", tmp_path / "older" / "model", "--step", 4],
        ["export", run, "--output", run / "model"],
        ["export", run, "--output", tmp_path / "none", "--step", 5],
    )
    assert (newest.code, older.code) == (0, 0), newest.text
    assert distance(tmp_path / "newest", run) < 1e-6 < 1e-3 < distance(tmp_path / "older", run)
    assert taken.code == 1 and "already exists" in taken.text
    assert absent.code == 1 and "Steps saved: 4, 8" in absent.text


def test_eval_repeats_the_summary_and_chooses_among_the_trained_labels(inputs, run, tmp_path):
    labels = ["food", "sea life", "sea travel"]
    singles = [write_topics(tmp_path / f"{label}.csv", 6, seed=0, labels=[label]) for label in labels]
    outcomes = typed(
        *(["eval", "--model", run / "model", "--data", file] for file in [inputs["eval_data"], *singles])
    )
    whole, *parts = (json.loads(outcome.text.splitlines()[-1]) for outcome in outcomes)
    assert whole == pytest.approx(summary(run)["eval"], rel=1e-5)
    # With only its own label to choose from, each file would score 1.
    assert min(part["accuracy"] for part in parts) < 1
