"""What launch/site starts."""

import json
import re
import shlex
import shutil
import subprocess

import pytest

from deca_ds.cli import main
from tests.consortium.parties import make_job, part
from tests.manual import ROOT
from tests.sites.test_processes import _until, start
from tests.training.runs import distance, summary

FOLDER = ROOT / "launch/site"
UNIT, RECIPE, SCRIPT = FOLDER / "deca-ds-site.service", FOLDER / "Containerfile", FOLDER / "run.sh"


def arguments():
    return shlex.split(re.search(r"^ExecStart=\S+/run.sh (.*)", UNIT.read_text(), re.MULTILINE)[1])


def test_the_unit_and_the_image_give_the_script_the_same_known_flags():
    recipe = RECIPE.read_text()
    assert json.loads(re.search(r"^CMD (.*)", recipe, re.MULTILINE)[1]) == arguments()
    assert main._parse(["train", *arguments()]).compare_alone
    assert all(
        (ROOT / name).exists()
        for line in re.findall(r"^COPY (.*)", recipe, re.MULTILINE)
        for name in line.split()[:-1]
    )


@pytest.mark.slow
@pytest.mark.parametrize("linter", ["shellcheck", "hadolint", "systemd-analyze"])
def test_lint(linter, tmp_path):
    if not shutil.which(linter):
        pytest.skip(f"needs {linter}")
    (unit := tmp_path / UNIT.name).write_text(UNIT.read_text().replace("/opt/deca-ds/run.sh", str(SCRIPT)))
    words = {"shellcheck": [SCRIPT], "hadolint": [RECIPE], "systemd-analyze": ["verify", unit]}[linter]
    done = subprocess.run([linter, *words], capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


@pytest.mark.slow
def test_the_script_saves_when_stopped_goes_on_when_started_again_and_then_serves(tmp_path):
    make_job(tmp_path, ("bank", "site"), "--max-steps", 150, "--lr", 0.01)
    (tmp_path / "data.jsonl").write_text(
        2 * '{"text": "soup", "label": "food"}\n{"text": "reef", "label": "sea life"}\n'
    )
    bank, log = part(tmp_path, "bank"), tmp_path / "log"
    other = start(bank)

    def run_until(words):
        with log.open("w") as file:
            service = subprocess.Popen(
                [SCRIPT, *arguments()], cwd=tmp_path, stdout=file, stderr=subprocess.STDOUT
            )
        try:
            _until(lambda: words in log.read_text() or service.poll() is not None, 200)
        finally:
            service.terminate()
            service.wait(90)
        assert words in log.read_text(), log.read_text()
        return log.read_text()

    assert "interrupted, and saved" in run_until("step 45/150")
    assert "Resuming from step" in run_until("Serving")
    assert other.result(60)[0].code == 0 and distance(tmp_path / "run", bank["output"]) == 0
    assert "comparison" in summary(tmp_path / "run") and "already holds" in run_until("Serving")
