"""A run of no chosen length watches held-out rows, keeps its best model, and stops when it no longer improves."""

import csv
import random

import pytest
from safetensors.torch import load_file

from deca_ds.training.validation import PATIENCE, has_stalled
from tests.training import runs
from tests.training.runs import FILLERS, TOPICS, attempt, distance, metrics, summary, train, typed, weights

ADAPTERS = {"adapter_rank": 2, "lr": 0.02, "adapter_lr": 0.02}


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    """Once it has learnt the form of an answer, a model can only memorise these labels."""
    path, chance = tmp_path_factory.mktemp("noise") / "noise.csv", random.Random(0)
    words = [*FILLERS, *(word for topic in TOPICS.values() for word in topic)]
    with path.open("w", newline="") as file:
        rows = ([" ".join(chance.choices(words, k=6)), chance.choice(list(TOPICS))] for _ in range(120))
        csv.writer(file).writerows([["text", "label"], *rows])
    return path


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(1, {"transport": "local"}), (4, {"shards": 2, "sharding": ["zero", "fsdp2"]})],
    ids=["threads", "sharded"],
)
def test_a_run_that_overfits_stops_and_saves_its_best_step(inputs, noise, tmp_path, ranks, layout):
    settings = inputs | ADAPTERS | layout | {"data": noise, "eval_data": None, "eval_every": 3}
    settings |= {"output": tmp_path / "run"}
    text, again = train(ranks, settings, settings | {"resume": True})
    result = summary(tmp_path / "run")
    best, lowest = min(result["held_out"], key=lambda entry: entry[1])
    assert 0 < result["saved_step"] == best == result["steps"] - 3 * PATIENCE
    assert result["steps"] < result["planned_steps"] and "stopped early" in text and "finished" in again
    # Without --eval-data, the model is scored on the same rows.
    assert result["eval"]["loss"] == pytest.approx(lowest, abs=1e-5)
    assert result["held_out"][-1][1] > lowest + 1e-3
    logged = [
        [row["step"], row["held_out_loss"]] for row in metrics(tmp_path / "run") if "held_out_loss" in row
    ]
    assert logged == result["held_out"][1:]

    export = ["export", tmp_path / "run", "--step", best, "--output", tmp_path / "best/model"]
    assert [
        code for code, _ in typed(export, ["report", tmp_path / "run", "--output", tmp_path / "page.html"])
    ] == [0, 0]
    assert distance(tmp_path / "run", tmp_path / "best") == 0
    page, samples = (tmp_path / "page.html").read_text(), result["samples"]
    assert "Held-out loss" in page and len(samples) == 3
    assert all(sample["after"] != sample["before"] and sample["prompt"] in page for sample in samples)


def test_the_choice_owes_nothing_to_the_evaluation_data(inputs, noise, tmp_path):
    train(2, inputs | {"output": tmp_path / "a"}, inputs | {"output": tmp_path / "b", "eval_data": noise})
    first, second = summary(tmp_path / "a"), summary(tmp_path / "b")
    assert first["held_out"] == second["held_out"] and len(first["held_out"]) > PATIENCE
    assert distance(tmp_path / "a", tmp_path / "b") == 0 and first["eval"] != second["eval"]
    assert sum(first["examples"]) == 96 - 5


def test_a_length_that_is_set_is_run_in_full(inputs, noise, tmp_path):
    settings = inputs | ADAPTERS | {"data": noise, "max_steps": 90, "save_every": 0}
    train(
        2, settings | {"output": tmp_path / "last"}, settings | {"output": tmp_path / "best", "eval_every": 3}
    )
    last, best = summary(tmp_path / "last"), summary(tmp_path / "best")
    assert (last["steps"], last["saved_step"], last["held_out"], sum(last["examples"])) == (90, 90, [], 120)
    assert best["saved_step"] < best["steps"] == 90
    assert any(has_stalled(best["held_out"][:count], 0) for count in range(1, len(best["held_out"])))
    assert not list((tmp_path / "best").glob("checkpoints/*/*"))


def test_if_nothing_beats_the_base_model_the_run_says_so_and_saves_that(inputs, tmp_path):
    train(2, inputs | ADAPTERS | {"output": tmp_path / "good", "max_steps": 60})
    again = inputs | {"model": tmp_path / "good/model", "output": tmp_path / "run", "adapter_rank": 2}
    (text,) = train(2, again | {"lr": 0.5, "adapter_lr": 0.5, "lr_schedule": "constant"})
    assert "No step did better than the base model" in text and summary(tmp_path / "run")["saved_step"] == 0
    base = load_file(tmp_path / "good/model/model.safetensors")
    assert all(weight.equal(base[name]) for name, weight in weights(tmp_path / "run").items())


def test_a_resume_still_has_the_best_step_to_go_back_to(inputs, noise, tmp_path):
    settings = (
        inputs | ADAPTERS | {"data": noise, "eval_every": 3, "save_every": 2, "output": tmp_path / "run"}
    )
    train(2, settings)
    expected, wanted = summary(tmp_path / "run"), runs.contents(tmp_path / "run/model")["model.safetensors"]
    (tmp_path / "run/summary.json").unlink()
    for home in tmp_path.glob("run/checkpoints/client-*"):
        *_, newest = saved = sorted(home.iterdir())
        assert len(saved) == 3
        (newest / "rank-0.json").unlink()
    (text,) = train(2, settings | {"resume": True, "eval_every": None})
    assert "Resuming from step" in text and summary(tmp_path / "run")["held_out"] == expected["held_out"]
    assert runs.contents(tmp_path / "run/model")["model.safetensors"] == wanted


def test_private_files_give_no_sample_answers(inputs, noise, tmp_path):
    train(2, inputs | {"data": [inputs["data"], noise], "output": tmp_path})
    assert summary(tmp_path)["held_out"] and summary(tmp_path)["samples"] == []


def test_a_site_is_refused_an_evaluation_that_it_could_miss(inputs, tmp_path):
    (outcome,) = attempt(
        1, inputs | {"clients": None, "site": tmp_path / "site.json", "eval_every": 5, "output": tmp_path}
    )
    assert outcome.code and "drop 'eval_every'" in outcome.text


def test_a_level_loss_stops_no_run_within_its_first_pass():
    history = [(0, 9.0), (10, 1.0), *((step, 1.1) for step in range(20, 70, 10))]
    assert has_stalled(history, first_pass=5) and not has_stalled(history, first_pass=35)
