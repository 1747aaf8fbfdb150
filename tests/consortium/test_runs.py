"""A job from its start to a model at every site, whoever is away."""

import json
import os
import signal
import time

import pytest

from deca_ds.checkpoint.base_model import weights_hash
from deca_ds.sites.job import read_job
from tests.consortium.parties import NAMES, in_background, keys, make_job, part
from tests.planning.plans import plan
from tests.sites.test_processes import _until, start
from tests.training.runs import contents, distance, metrics, summary, typed

HELD, STEPS = 11, 36
SETTINGS = ("--max-steps", STEPS, "--lr", 0.01, "--inner-steps", 5, "--layers-per-block", 1)


def kill_when_held(run, site):
    mark = run["output"] / f"at-{HELD}"
    _until(lambda: mark.exists() and mark.read_text())
    os.kill(int(mark.read_text()), signal.SIGKILL)
    site.exception(60)


def succeeded(site):
    outcome = site.result(150)[0]
    assert outcome.code == 0, outcome.text
    return outcome.text


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    """The lab, which has two ranks and only dials out, is killed and misses the end."""
    folder = tmp_path_factory.mktemp("ended")
    make_job(folder, NAMES, *SETTINGS, dials_out=["lab"])
    common = {"compare_alone": True, "save_every": 4, "eval_data": folder / "all.csv"}
    runs = {name: part(folder, name, **common) for name in NAMES}
    *others, lab = (start(run, [HELD] * (name == "lab"), 1 + (name == "lab")) for name, run in runs.items())
    kill_when_held(runs["lab"], lab)
    texts = list(map(succeeded, others))
    lab = start(runs["lab"] | {"resume": True}, ranks=2)
    time.sleep(1)  # it may be waiting before anybody serves
    server = in_background("serve", runs["bank"]["output"], "--minutes", 0.15)
    texts.append(succeeded(lab))
    assert server.result(60).code == 0
    return folder, runs, dict(zip(NAMES, texts, strict=True))


def test_all_have_the_same_model_and_record(ended):
    folder, runs, texts = ended
    record = {"bank": [[1, STEPS]], "clinic": [[1, STEPS]], "lab": [[1, HELD + 1]]}
    for run in runs.values():
        own, model = summary(run["output"]), run["output"] / "model"
        assert distance(run["output"], runs["bank"]["output"]) == 0
        assert (own["attendance"], own["job"]) == (record, read_job(folder / "job.json").hash)
        assert own["weights"] == weights_hash(model) and own["eval"]["loss"] < own["eval_before"]["loss"] / 2
        card = (model / "README.md").read_text()
        assert all(
            text in card for text in (own["weights"], own["job"], f'"steps of lab": "1 to {HELD + 1}"')
        )
    assert "lab missed the end" in texts["bank"] and "left  present: bank, clinic\n" in texts["bank"]
    assert summary(runs["lab"]["output"])["fetched_from"] == "bank"


def test_no_scores_travel_with_the_model(ended):
    cards = {
        name: json.loads((run["output"] / "model/fine_tuning.json").read_text())
        for name, run in ended[1].items()
    }
    assert cards["bank"]["scores"] and not cards["lab"]["scores"]


def test_each_compares_with_a_run_of_its_own(ended):
    for run in ended[1].values():
        own, alone = summary(run["output"]), summary(run["output"] / "alone")
        scores = own["comparison"]["scores"]
        assert alone["steps"] == STEPS and alone["examples"] == own["examples"]
        for model, expected in (
            ("base", own["eval_before"]),
            ("alone", alone["eval"]),
            ("together", own["eval"]),
        ):
            assert {name: each[model][0] for name, each in scores.items()} == pytest.approx(
                {name: expected[name] for name in scores}, abs=1e-5
            )
        # Alone, it has never seen one of the three labels.
        assert min(row["recall"]["alone"][0] for row in own["comparison"]["classes"]) == 0
        assert scores["loss"]["together - alone"][2] < 0


def test_the_report_speaks_of_sites(ended):
    for name in ("bank", "lab"):
        output = ended[1][name]["output"]
        assert typed(["report", output])[0].code == 0
        page = (output / "report.html").read_text()
        shown = (
            "3 sites bank, clinic, lab",
            f"1 to {HELD + 1}",
            "Joining helped",
            "By label",
            "side by side",
        )
        assert all(text in page for text in (*shown, summary(output)["weights"])) and "1 client" not in page


def test_a_finished_site_that_starts_again_needs_nobody_and_changes_nothing(ended):
    run = ended[1]["clinic"]
    before = contents(run["output"])
    assert "already holds this run" in succeeded(start(run | {"resume": True, "timeout": 5}))
    assert "already holds this run" in succeeded(
        start({"config": run["output"] / "run_config.json", "resume": True, "output": run["output"]})
    )
    assert contents(run["output"]) == before


def test_a_new_party_goes_on_from_the_finished_model(ended):
    folder, runs, _ = ended
    model, job = runs["clinic"]["output"] / "model", folder / "next.json"
    (model / "notes.txt").write_text("private")
    make = ["job", "make", job, "--from", folder / "job.json", "--sites", folder / "school/public.json"]
    make += ["--without", "bank", "lab", "--model", model, "--data", folder / "all.csv", "--max-steps", 5]
    assert [outcome.code for outcome in typed(keys(folder, "school", dials_out=True), make)] == [0, 0]
    server = in_background("serve", model.parent, "--config", job, "--minutes", 0.1)
    (fetched,) = typed(
        ["fetch", "--config", job, "--site", folder / "school/site.json", "--output", folder / "start"]
    )
    (model / "notes.txt").unlink()
    assert fetched.code == server.result(60).code == 0, fetched.text
    assert contents(folder / "start").keys() == contents(model).keys()
    later = [
        part(folder, name, config=job, model=own, data=folder / "all.csv", output=folder / f"next-{name}")
        for name, own in (("clinic", model), ("school", folder / "start"))
    ]
    for site in [start(run) for run in later]:
        succeeded(site)
    assert distance(*(run["output"] for run in later)) == 0 < distance(later[0]["output"], model.parent)
    assert summary(later[1]["output"])["eval_before"]["accuracy"] == summary(model.parent)["eval"]["accuracy"]


def test_of_two_sites_neither_trains_while_the_other_starts_again(tmp_path):
    make_job(tmp_path, ("bank", "lab"), *SETTINGS)
    bank, lab = (part(tmp_path, name, save_every=0) for name in ("bank", "lab"))
    staying, leaving = start(bank), start(lab, [HELD])
    kill_when_held(lab, leaving)
    time.sleep(7)
    texts = succeeded(start(lab | {"resume": True})), succeeded(staying)
    assert distance(bank["output"], lab["output"]) == 0 and "Waiting for lab." in texts[1]
    # One more sum may be abandoned as it returns.
    steps = [row["step"] for row in metrics(lab["output"])]
    assert steps[0] in (HELD + 2, HELD + 3) and steps == list(range(steps[0], STEPS + 1))
    assert summary(bank["output"])["attendance"] == {"bank": [[1, STEPS]], "lab": [[1, STEPS]]}


def test_the_plan_gives_the_bytes_of_masked_sums(tmp_path):
    make_job(tmp_path, NAMES, *SETTINGS, "--max-steps", 12)
    runs = [part(tmp_path, name) for name in NAMES]
    planned = [plan(**run)["sent_bytes"] for run in runs]
    for site in [start(run) for run in runs]:
        succeeded(site)
    assert [summary(run["output"])["sent_bytes"] for run in runs] == planned
