"""What a run may do to its output folder, and what it must leave alone."""

import json
import math
import os
import re
import shutil
import signal
import sys
import tarfile
import tempfile
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from deca_ds.errors import DivergedError
from deca_ds.training.divergence import Divergence
from tests.manual import ROOT
from tests.ranks import run_ranks
from tests.training.runs import (
    attempt,
    command,
    contents,
    distance,
    flags,
    metrics,
    summary,
    train,
    typed,
    write_model,
    write_topics,
)

NEW = {"seed": 1, "max_steps": 7, "save_every": 3}


@pytest.fixture(scope="module")
def originals(inputs, tmp_path_factory):
    """An earlier run, and what the run that overwrites it gives in a folder of its own."""
    folder = tmp_path_factory.mktemp("originals")
    run = inputs | {"transport": "local", "max_steps": 4, "save_every": 2, "layers_per_block": 1}
    train(1, run | {"output": folder / "old"}, run | NEW | {"output": folder / "new"})
    return run, folder / "old", folder / "new"


@pytest.fixture
def old(originals, tmp_path):
    """The settings of a finished run, with a copy of its folder."""
    return originals[0] | {"output": shutil.copytree(originals[1], tmp_path / "out")}


def assert_replaced(folder, new):
    assert distance(folder, new) == 0
    assert [row["loss"] for row in metrics(folder)] == [row["loss"] for row in metrics(new)]
    assert summary(folder)["steps"] == json.loads((folder / "run_config.json").read_text())["max_steps"] == 7
    assert sorted(
        int(path.parent.name.split("-")[1]) for path in folder.glob("checkpoints/*/*/rank-0.json")
    ) == [3, 3, 6, 6]
    assert not [
        name for name in [*contents(folder), *os.listdir(folder)] if "overwriting" in name or "draft" in name
    ]


def test_an_input_among_the_results_is_refused_and_nothing_changes(old, tmp_path):
    out = old["output"]
    (tmp_path / "link").symlink_to(out / "model")
    shutil.copytree(out / "model", tmp_path / "farm", copy_function=os.symlink)
    (tmp_path / "data.jsonl").symlink_to(out / "metrics.jsonl")
    draft = write_model(out / "model" / ".deca-ds-draft")
    own = tmp_path / "own"
    own.mkdir()
    (own / "run_config.json").write_text('{"seed": 3}')
    (own / "summary.json").write_text("{}")
    before = contents(tmp_path)
    cases = [
        *({"model": model} for model in (out / "model", tmp_path / "link", tmp_path / "farm", draft)),
        {"data": out / "model" / "README.md"},
        {"eval_data": tmp_path / "data.jsonl"},
        {"config": own / "run_config.json", "output": own},
        {"deepspeed_config": own / "summary.json", "output": own, "transport": "torch", "clients": 1},
    ]
    runs = [old | case | {how: True} for case in cases for how in ("overwrite", "resume")]
    for run, outcome in zip(runs, attempt(1, *runs), strict=True):
        assert outcome.code == 1 and "is among the files that a run" in outcome.text, (run, outcome.text)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("recorded", [True, False], ids=["today", "format 1"])
def test_the_users_files_and_inputs_survive_resuming_and_overwriting(old, originals, recorded):
    out = old["output"]
    if not recorded:
        (out / "model/fine_tuning.json").unlink()
    (newest,) = out.glob("checkpoints/client-1/step-00000004-*")
    names = ["model/notes.txt", "model/onnx/config.json", "model/README.md", "checkpoints/best.txt"]
    names += [
        "checkpoints/client-0/notes.txt",
        newest.relative_to(out) / "notes.txt",
        ".model.partial/notes.txt",
    ]
    for name in names:
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text("mine")
    base = shutil.copytree(old["model"], out / ".model.former")
    run = old | {"model": base, "data": shutil.copy(old["data"], out / "model")}
    train(1, run | {"max_steps": 8, "resume": True})
    assert summary(out)["steps"] == 8 and distance(out, originals[1]) > 0
    train(1, run | NEW | {"overwrite": True})
    assert_replaced(out, originals[2])
    assert [(out / name).read_text() for name in names] == ["mine"] * len(names)
    assert contents(base) == contents(old["model"]) and Path(run["data"]).is_file()
    assert "7 steps" in (out / "model/README.deca-ds.md").read_text() and not list(out.rglob("*.kept-*"))


def test_a_folder_of_the_released_version_is_overwritten_and_loses_nothing_else(originals, tmp_path):
    with tarfile.open(ROOT / "tests/formats/format-1.tar.xz") as archive:
        archive.extractall(tmp_path)
    out = tmp_path / "train-default"
    (out / "model/notes.txt").write_text("mine")
    train(1, originals[0] | NEW | {"output": out, "overwrite": True})
    assert_replaced(out, originals[2])
    assert {*contents(out / "model")} == {*contents(originals[2] / "model"), "notes.txt"}


def test_a_file_that_the_user_has_edited_is_set_aside(old):
    edited = old["output"] / "model/generation_config.json"
    edited.write_text('{"top_k": 5}')
    (text,) = train(1, old | {"overwrite": True})
    assert edited.with_suffix(".json.kept-1").read_text() == '{"top_k": 5}' and "kept-1" in text
    assert "temperature" in edited.read_text()


def test_someone_elses_files_are_refused_and_even_overwrite_keeps_them(originals, tmp_path):
    theirs = {
        "metrics.jsonl": '{"step": 1, "loss": 2}\n',
        "run_config.json": '{"lr": 1}',
        "summary.json": "{}",
    }
    for name, text in theirs.items():
        run = originals[0] | {"output": tmp_path / name}
        run["output"].mkdir()
        (run["output"] / name).write_text(text)
        for outcome in attempt(1, run, run | {"resume": True}):
            assert outcome.code == 1 and f"{name} is in the way" in outcome.text
        assert contents(run["output"]) == {name: text.encode()}
        train(1, run | {"overwrite": True})
        assert (run["output"] / f"{name}.kept-1").read_text() == text and len(metrics(run["output"])) == 4

    copied, model, folder = (tmp_path / name for name in ("copied", "model", "folder"))
    copied.mkdir()
    shutil.copy(originals[1] / "run_config.json", copied)
    write_model(model / "model")
    shutil.copytree(originals[1], folder / "overwriting")
    before = contents(tmp_path)
    runs = [{"output": copied}, *({"output": path, "overwrite": True} for path in (model, folder))]
    assert [outcome.code for outcome in attempt(1, *(originals[0] | run for run in runs))] == [1, 1, 1]
    assert contents(tmp_path) == before


def test_overwriting_removes_the_runs_monitor_files_and_no_others(inputs, tmp_path):
    out, zero = tmp_path / "out", tmp_path / "zero.json"
    zero.write_text(json.dumps({name: {"enabled": True} for name in ("tensorboard", "csv_monitor")}))
    mine = {
        "tensorboard/events.out.tfevents.1.mine": b"mine",
        "csv_monitor/accuracy.csv": b"step,accuracy\r\n",
    }
    for name, content in mine.items():
        (out / name).parent.mkdir(parents=True)
        (out / name).write_bytes(content)
    run = inputs | {"clients": 1, "deepspeed_config": zero, "output": out, "overwrite": True}
    train(1, run | {"max_steps": 5}, run | {"max_steps": 2})
    assert mine.items() <= contents(out).items() and not list(out.rglob("*.kept-*"))
    assert len(list(out.glob("tensorboard/*"))) == 2
    assert len((out / "csv_monitor/client_loss_client-0.csv").read_text().splitlines()) == 3


def assert_diverged(outcome):
    assert outcome.code == 1 and re.search("has diverged|no longer finite", outcome.text), outcome.text


def assert_untouched(folder, before):
    assert (
        before.items() <= contents(folder).items() and not (folder / "overwriting/run_config.json").exists()
    )


@pytest.mark.parametrize("preset", ["default", "paper", "wan"])
def test_a_diverged_run_is_an_error_and_saves_no_model(old, tmp_path, preset):
    before, run = contents(old["output"]), old | {"preset": preset, "lr_schedule": "constant"}
    # Weights that overflow; weights that make the loss overflow; a finite loss far worse than guessing; a long run.
    cases = [
        {"lr": 1e38, "max_steps": 6},
        {"lr": 1e30, "max_steps": 1},
        {"lr": 100, "max_steps": 12, "inner_steps": 3},
    ]
    cases += [{"lr": 1e38, "max_steps": 200, "inner_steps": 50, "weight_decay": 1}]
    runs = [
        run | case | where
        for case in cases
        for where in ({"overwrite": True}, {"output": tmp_path / str(case)})
    ]
    for outcome in attempt(1, *runs):
        assert_diverged(outcome)
    assert_untouched(old["output"], before)
    assert [*tmp_path.glob("*/model"), *tmp_path.glob("*/summary.json")] == [
        old["output"] / name for name in ("model", "summary.json")
    ]
    assert len(metrics(runs[-1]["output"])) < 50


def test_divergence_stops_every_rank_and_cannot_be_exported(old, tmp_path):
    before, run = contents(old["output"]), old | {"transport": "torch", "shards": [2, 1], "lr": 1e38}
    run |= {"max_steps": 8, "preset": "paper"}
    broken = shutil.copytree(old["model"], tmp_path / "broken")
    tensors = load_file(broken / "model.safetensors")
    save_file(
        {name: torch.full_like(tensor, torch.nan) for name, tensor in tensors.items()},
        broken / "model.safetensors",
    )
    first, second, third = attempt(
        3,
        run | {"overwrite": True},
        run | {"output": tmp_path / "new"},
        run | {"model": broken, "overwrite": True},
    )
    assert (
        "has diverged" in first.text and "has diverged" in second.text and "before any training" in third.text
    )
    assert_untouched(old["output"], before)
    (exported,) = typed(["export", tmp_path / "new", "--output", tmp_path / "exported"])
    assert exported.code == 1 and "had diverged" in exported.text and not (tmp_path / "exported").exists()


def test_a_loss_that_is_not_finite_or_far_worse_than_guessing_is_divergence_but_overfitting_is_not():
    def check(training, evaluation):
        divergence = Divergence(vocabulary=1000)
        divergence.note_losses([training, math.nan])
        divergence.check_end(sound_weights=True, before=3.0, after=evaluation)

    check(0.01, 20.0)
    for losses in [(0.01, math.nan), (0.01, math.inf), (20.0, 20.0), (0.01, 500.0)]:
        with pytest.raises(DivergedError):
            check(*losses)


def _interrupted(run, at):
    from deca_ds.training.journal import Journal

    def record(self, step, *rest, real=Journal.record):
        if step == at:
            os.kill(os.getpid(), signal.SIGTERM)
        real(self, step, *rest)

    Journal.record = record
    return command(flags(**run))


@pytest.mark.parametrize("by_file", [False, True])
def test_an_interrupted_overwrite_leaves_the_earlier_run_whole_and_resumes(old, originals, tmp_path, by_file):
    out, before = old["output"], contents(old["output"])
    outcome, _ = run_ranks(2, _interrupted, old | NEW | {"overwrite": True, "transport": "torch"}, 3)
    assert outcome.code == 1 and "--resume" in outcome.text
    assert before.items() <= contents(out).items()
    outcomes = typed(
        ["export", out, "--output", tmp_path / "exported/model"],
        ["report", out, "--output", tmp_path / "old.html"],
        ["report", out / "overwriting", "--output", tmp_path / "new.html"],
        flags(**old | NEW),
    )
    assert [outcome.code for outcome in outcomes] == [0, 0, 0, 1], outcomes
    assert "Using the earlier run" in outcomes[0].text and distance(tmp_path / "exported", out) < 1e-6
    assert (
        "so far" in (tmp_path / "new.html").read_text()
        and "so far" not in (tmp_path / "old.html").read_text()
    )
    again = {"config": out / "run_config.json", "transport": "local"} if by_file else old | NEW
    (text,) = train(1, again | {"resume": True})
    assert "Resuming from step 3" in text
    assert_replaced(out, originals[2])


def _kill_at_each_change(old, folder):
    """Copies the output before each change that the replacement makes: what a kill at that moment leaves."""
    from deca_ds.training.overwriting import Overwriting

    def copy_at_each_change(self, real=Overwriting.complete):
        numbers, inside = count(), []

        def watch(event, args):
            if event in ("os.remove", "os.rename", "os.rmdir") and not inside:
                inside.append(True)
                shutil.copytree(old["output"], folder / str(next(numbers)), symlinks=True)
                inside.clear()

        sys.addaudithook(watch)
        real(self)

    Overwriting.complete = copy_at_each_change
    assert command(flags(**old | NEW | {"overwrite": True})).code == 0


def test_a_kill_at_any_moment_of_the_replacement_mixes_nothing_and_resumes(old, originals, tmp_path):
    (old["output"] / "model/notes.txt").write_text("mine")
    run_ranks(1, _kill_at_each_change, old, tmp_path / "killed")
    folders = sorted((tmp_path / "killed").iterdir(), key=lambda path: int(path.name))
    assert len(folders) > 30
    for folder in folders:
        steps = {len(metrics(folder))} if (folder / "metrics.jsonl").exists() else set()
        if (folder / "summary.json").exists():
            steps.add(summary(folder)["steps"])
        if (folder / "model/config.json").exists():
            steps.add(json.loads((folder / "model/fine_tuning.json").read_text())["steps"])
            assert distance(folder, originals[1 if 4 in steps else 2]) == 0
        assert len(steps) <= 1, folder
    train(1, *(old | NEW | {"output": folder, "resume": True} for folder in folders))
    for folder in folders:
        assert distance(folder, originals[2]) == 0 and len(metrics(folder)) == summary(folder)["steps"] == 7
        assert (folder / "model/notes.txt").exists() and not list(folder.rglob("*.kept-*"))
        assert len(list(folder.glob("checkpoints/*/*/rank-0.json"))) == 4


@pytest.fixture
def other_disk(tmp_path):
    """Shared memory is another file system, where there is any."""
    with tempfile.TemporaryDirectory(
        dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else tmp_path
    ) as folder:
        yield Path(folder)


def test_the_output_its_model_and_its_checkpoints_may_be_links_to_another_disk(
    originals, tmp_path, other_disk
):
    (tmp_path / "real").mkdir()
    out = tmp_path / "out"
    out.symlink_to(tmp_path / "real")
    for name in ("model", "checkpoints"):
        (other_disk / name).mkdir()
        (out / name).symlink_to(other_disk / name)
    run = originals[0] | {"output": out}
    train(1, run)
    assert distance(other_disk, originals[1]) == 0
    train(1, run | {"max_steps": 6, "resume": True})
    run_ranks(2, _interrupted, run | NEW | {"overwrite": True, "transport": "torch"}, 3)
    assert not list((tmp_path / "real").rglob("*.safetensors")), "large files belong on the other disk"
    train(1, run | NEW | {"resume": True})
    assert_replaced(out, originals[2])
    assert (out / "model").is_symlink() and (out / "checkpoints").is_symlink()


def _on_a_small_disk(run):
    shutil.disk_usage = lambda path, real=shutil.disk_usage: real(path)._replace(free=1000)
    return command(flags(**run))


def test_a_place_that_cannot_take_the_results_is_refused_before_the_first_step(originals, tmp_path):
    runs = [originals[0] | {"output": tmp_path / name} for name in ("model", "checkpoints", "file", "small")]
    for run in runs[:2]:
        run["output"].mkdir()
        (run["output"] / run["output"].name).symlink_to(tmp_path / "unmounted")
    (tmp_path / "file").mkdir()
    (tmp_path / "file/model").write_text("mine")
    outcomes = [
        *attempt(1, *(run | {"overwrite": True} for run in runs[:3])),
        *run_ranks(1, _on_a_small_disk, runs[3]),
    ]
    for cause, outcome in zip(
        ["unmounted", "unmounted", "not a folder", "1,000 free"], outcomes, strict=True
    ):
        assert outcome.code == 1 and cause in outcome.text, outcome.text
    assert not list(tmp_path.glob("*/metrics.jsonl"))


@pytest.fixture
def project(inputs, tmp_path):
    """A run that was given only relative paths."""
    home = tmp_path / "project"
    write_model(home / "base")
    write_topics(home / "train.csv", 96, seed=0)
    (home / "zero.json").write_text("{}")
    run = {
        "model": "base",
        "data": "train.csv",
        "clients": 1,
        "output": "runs/a",
        "max_steps": 4,
        "save_every": 2,
    }
    (outcome,) = typed(flags(**run, deepspeed_config="zero.json", layers_per_block=1), directory=home)
    assert outcome.code == 0, outcome.text
    return home


def _resume_and_export(run, elsewhere, steps, *extra):
    elsewhere.mkdir(exist_ok=True)
    resume = ["train", "--config", run / "run_config.json", "--resume", "--max-steps", steps, *extra]
    return typed(resume, ["export", run, "--output", f"step-{steps}/model", *extra[:2]], directory=elsewhere)


def _assert_goes_on(run, elsewhere, steps, *extra):
    outcomes = _resume_and_export(run, elsewhere, steps, *extra)
    assert [outcome.code for outcome in outcomes] == [0, 0], outcomes
    assert f"Resuming from step {steps - 2}" in outcomes[0].text and summary(run)["steps"] == steps
    assert distance(elsewhere / f"step-{steps}", run) < 1e-6


def test_stored_paths_work_from_anywhere_and_after_a_move(project, tmp_path):
    elsewhere = tmp_path / "elsewhere"
    _assert_goes_on(project / "runs/a", elsewhere, 6)
    _assert_goes_on(shutil.copytree(project / "runs/a", project / "copy"), elsewhere, 8)
    assert summary(project / "runs/a")["steps"] == 6
    _assert_goes_on(project.rename(tmp_path / "moved") / "copy", elsewhere, 10)


def test_the_relative_paths_of_format_1_open_or_the_message_gives_a_way_on(project, tmp_path):
    def as_format_1(run):
        stored = json.loads((run / "run_config.json").read_text())
        del stored["written_in"]
        stored |= {"model": "./base", "data": ["train.csv"], "deepspeed_config": None, "output": "runs/a"}
        (run / "run_config.json").write_text(json.dumps(stored))
        return run

    _assert_goes_on(as_format_1(project / "runs/a"), tmp_path / "elsewhere", 6)
    moved = as_format_1((project / "runs/a").rename(tmp_path / "elsewhere/moved"))
    _assert_goes_on(moved, project, 8)
    resumed, exported = _resume_and_export(as_format_1(moved), tmp_path / "elsewhere", 10)
    assert (
        (resumed.code, exported.code) == (1, 1)
        and "with --data" in resumed.text
        and "with --model" in exported.text
    )
    _assert_goes_on(
        moved, tmp_path / "elsewhere", 10, "--model", project / "base", "--data", project / "train.csv"
    )
