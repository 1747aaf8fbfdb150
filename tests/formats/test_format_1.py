"""What the released version stored resumes to the result that it reached itself, exports, and reports."""

import json
import os
import re
import shutil
import tarfile
from pathlib import Path
from typing import NamedTuple

import pytest
from safetensors.torch import load_file

from tests.formats import programs
from tests.formats.write import write_with_release
from tests.ranks import free_port, run_ranks
from tests.reference import distance
from tests.training.runs import command, metrics

every_preset = pytest.mark.parametrize("preset", programs.PRESETS)


class Release(NamedTuple):
    folder: Path
    #: Another processor, or another torch, rounds differently. Any changed default costs over 1e-4.
    tolerance: float


@pytest.fixture(scope="module", params=["stored", pytest.param("written here", marks=pytest.mark.slow)])
def release(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("format-1")
    if request.param == "written here":
        write_with_release(folder)
        return Release(folder, 0)
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(folder)
    return Release(folder, 2e-5)


@pytest.fixture
def copy(release, tmp_path):
    return shutil.copytree(release.folder, tmp_path / "copy")


def assert_same_model(release, copy, path):
    then, now = (load_file(folder / path / "model.safetensors") for folder in (release.folder, copy))
    assert distance(then, now) <= release.tolerance


def interrupt(run):
    shutil.rmtree(run / "model")
    (run / "summary.json").unlink()
    for last in run.glob(f"checkpoints/*/step-{programs.STEPS:08d}-*"):
        shutil.rmtree(last)


def _in_folder(folder, *commands):
    os.chdir(folder)
    outcomes = [command(words.split()) for words in commands]
    assert [outcome.code for outcome in outcomes] == [0] * len(commands), outcomes
    return [outcome.text for outcome in outcomes]


@every_preset
def test_a_run_resumes_with_its_original_command(release, copy, preset):
    run = f"train-{preset}"
    interrupt(copy / run)
    assert f"Resuming from step {programs.SAVED_AT}" in programs.train(copy, preset, resume=True)
    assert_same_model(release, copy, f"{run}/model")
    for key in ("lr", "sent_bytes"):
        then, now = ([row[key] for row in metrics(folder / run)] for folder in (release.folder, copy))
        assert then[-1] == now[-1]


@every_preset
def test_a_run_is_repeated_from_its_settings_file(release, copy, preset):
    shutil.move(copy / f"train-{preset}", copy / "first")
    run_ranks(programs.CLIENTS, _in_folder, copy, "train --config first/run_config.json")
    assert_same_model(release, copy, f"train-{preset}/model")


@every_preset
def test_a_run_exports_scores_and_reports(release, copy, preset):
    run = f"train-{preset}"
    ((_, exported, finished, _),) = run_ranks(
        1,
        _in_folder,
        copy,
        f"export {run} --output exported",
        "eval --model exported --data train.csv",
        f"eval --model {run}/model --data train.csv",
        f"report {run}",
    )
    summary = json.loads((copy / run / "summary.json").read_text())
    base, middle = (load_file(copy / name / "model.safetensors") for name in ("base", "exported"))
    assert distance(base, middle) > 0
    assert json.loads(finished.splitlines()[-1])["loss"] < json.loads(exported.splitlines()[-1])["loss"]
    assert f"{summary['eval']['loss']:.3f}" in (copy / run / "report.html").read_text()


def test_sites_resume_with_their_keys_and_files(release, copy):
    ports = {}
    for site in range(programs.SITES):
        interrupt(copy / f"sites-{site}")
        file = copy / f"site-{site}" / "site.json"
        moved = re.sub(
            r"(?<=\.1:)\d+", lambda old: ports.setdefault(old[0], str(free_port())), file.read_text()
        )
        file.write_text(moved)
    for site, text in enumerate(programs.sites(copy, resume=True)):
        assert f"Resuming from step {programs.SAVED_AT}" in text
        assert_same_model(release, copy, f"sites-{site}/model")


@every_preset
@pytest.mark.parametrize(
    ("program", "name"),
    [(programs.state_dict, "state"), (programs.deepspeed, "deepspeed"), (programs.trainer, "trainer")],
    ids=["state_dict", "deepspeed", "trainer"],
)
def test_a_script_resumes_from_its_checkpoint(release, copy, program, name, preset):
    (copy / f"{name}-{preset}" / "model.safetensors").unlink()
    program(copy, preset, resume=True)
    assert_same_model(release, copy, f"{name}-{preset}")


@pytest.mark.parametrize("kind", programs.SCHEDULERS)
def test_a_scheduler_goes_on_from_the_rate_that_its_run_began_with(release, copy, kind):
    (copy / f"scheduled-{kind}" / "model.safetensors").unlink()
    programs.scheduled(copy, kind, resume=True)
    assert_same_model(release, copy, f"scheduled-{kind}")
