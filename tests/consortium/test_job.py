"""Making, reading and keeping to a job file."""

import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from deca_ds.checkpoint.base_model import weights_hash
from deca_ds.errors import ConfigError
from deca_ds.sites import attendance
from deca_ds.sites.config import create_site, read_site_file
from deca_ds.sites.job import read_job, read_site
from deca_ds.training.resolve import resolve
from tests.consortium.parties import NAMES, edit, in_background, keys, make_job, part
from tests.manual import ROOT
from tests.training.runs import TOPICS, flags, typed


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    return folder, make_job(folder, NAMES, "--max-steps", 20, "--lr", 0.01, dials_out=["lab"])


def settings(folder, **changes):
    own = part(folder, "bank", **changes)
    return resolve({name: str(value) for name, value in own.items() if name != "config"}, own["config"])


def test_a_job_names_its_terms_and_no_path_or_example(made):
    folder, text = made
    job, content = read_job(folder / "job.json"), (folder / "job.json").read_text()
    assert (
        job.settings == {"model": "base", "max_steps": 20, "lr": 0.01, "epsilon": "off"} and job.deadline == 3
    )
    assert job.meaning["data"]["labels"] == sorted(TOPICS) and len(job.links) == 3
    assert all(word in text for word in (job.hash, job.weights, "'{text}\\nLabel:'", "sea life", "dials out"))
    assert str(folder) not in content and "whale" not in content


def test_the_hash_follows_the_content_and_not_the_layout(made, tmp_path):
    file = shutil.copy(made[0] / "job.json", tmp_path / "job.json")
    before = read_job(file).hash
    file.write_text(json.dumps(json.loads(file.read_text()), sort_keys=True), encoding="utf-8-sig")
    assert read_job(file).hash == before
    edit(file, lambda content: content["job"]["settings"].update(lr=0.02))
    assert read_job(file).hash != before


def test_the_hash_of_weights_follows_every_bit_and_not_the_files(made, tmp_path):
    base = made[0] / "base"
    AutoModelForCausalLM.from_pretrained(base).save_pretrained(tmp_path / "cut", max_shard_size="20KB")
    assert len(list((tmp_path / "cut").glob("*.safetensors"))) > 1
    assert weights_hash(tmp_path / "cut") == weights_hash(base)
    other = shutil.copytree(base, tmp_path / "other")
    tensors = load_file(base / "model.safetensors")
    tensors["model.norm.weight"].view(torch.int32)[3] ^= 1
    save_file(tensors, other / "model.safetensors")
    assert weights_hash(other) != weights_hash(base)


@pytest.mark.parametrize(
    "change", [{"lr": 0.02}, {"passes": 1}, {"template": "{text}:"}, {"seed": 1}, {"dtype": "bfloat16"}]
)
def test_a_site_cannot_change_what_the_job_fixes(made, change):
    with pytest.raises(ConfigError, match=f"the job fixes '{next(iter(change))}'"):
        settings(made[0], **change)


def test_a_site_chooses_its_batch_and_sharding(made):
    config = settings(made[0], batch_size=2, lr=0.01, deepspeed_config=ROOT / "ds_configs/zero3.json")
    assert (config.run.batch_size, config.run.max_steps, config.notices) == (2, 20, ())


def test_a_job_cannot_choose_a_site_s_files(made, tmp_path):
    file = shutil.copy(made[0] / "job.json", tmp_path / "job.json")
    edit(file, lambda content: content["job"]["settings"].update(eval_data="secrets.csv"))
    with pytest.raises(ConfigError, match="cannot set 'eval_data'"):
        settings(made[0], config=file)


def test_refusals(made, tmp_path):
    folder = made[0]
    card = {name: folder / name / "public.json" for name in NAMES}
    rest = ["--model", folder / "base", "--data", folder / "all.csv"]
    make = ["job", "make", tmp_path / "new.json", *rest, "--sites"]
    cases = {
        "exists": ["job", "make", folder / "job.json", *rest, "--sites", *card.values()],
        "two sites or more": [*make, card["bank"]],
        "two sites have the name bank": [*make, card["bank"], card["bank"]],
        "is not a public.json": [*make, card["bank"], folder / "lab/site.json"],
        "no link leads to": [*make, card["lab"], tmp_path / "inn/public.json"],
        "closing_average": [*make, *card.values(), "--preset", "paper"],
        "does not list this site, inn": [
            "job",
            "check",
            folder / "job.json",
            "--site",
            tmp_path / "inn/site.json",
        ],
        "is no job file": ["job", "check", card["bank"]],
        "add --site": flags(**part(folder, "bank", site=None)),
        "give your copy with --model": flags(**part(folder, "bank", model=None)),
    }
    _, *outcomes = typed(keys(tmp_path, "inn", dials_out=True), *cases.values())
    for expected, outcome in zip(cases, outcomes, strict=True):
        assert outcome.code == 1 and expected in outcome.text, (expected, outcome.text)
    assert not (tmp_path / "new.json").exists()


@pytest.mark.parametrize(
    ("address", "listen"),
    [
        ("127.0.0.1:7400", "127.0.0.1:7400"),
        ("localhost:7400", "127.0.0.1:7400"),
        ("[::1]:7400", "[::1]:7400"),
        ("192.0.2.7:7400", "0.0.0.0:7400"),
        ("clinic.example.org:7400", "0.0.0.0:7400"),
    ],
)
def test_a_site_listens_on_its_own_address_if_it_has_that(tmp_path, address, listen):
    create_site(tmp_path, "clinic", address)
    assert read_site_file(tmp_path / "site.json").listen == listen


def test_a_site_s_own_address_for_a_neighbour_stands(made, tmp_path):
    job, own = (
        read_job(made[0] / "job.json"),
        shutil.copytree(made[0] / "lab", tmp_path / "lab") / "site.json",
    )
    edit(own, lambda site: site.update(neighbours=[job.sites[0].model_dump() | {"address": "127.0.0.9:1"}]))
    assert [other.address for other in read_site(own, job).neighbours] == [
        "127.0.0.9:1",
        job.sites[1].address,
    ]


def test_a_rehearsal_checks_links_job_model_and_data(made, tmp_path):
    folder = made[0]
    other = shutil.copy(folder / "job.json", tmp_path / "job.json")
    edit(other, lambda content: content["job"]["settings"].update(lr=0.02))
    (tmp_path / "wrong.csv").write_text("text,label\nrice,Food\nsoup,meal\n")

    def rehearse(**changes):
        own = [part(folder, name, **changes.get(name, {})) for name in NAMES]
        return [each.result(100) for each in [in_background("rehearse", *flags(**one)[1:]) for one in own]]

    for outcome in rehearse():
        assert outcome.code == 0 and outcome.text.count("Mbit/s") == 2, outcome.text
        assert "for 20 steps" in outcome.text and "s on the links" in outcome.text
    bank, clinic, _ = rehearse(lab={"config": other}, bank={"data": tmp_path / "wrong.csv"})
    assert bank.code == clinic.code == 1
    assert "PROBLEM lab           it has another job" in clinic.text and "'Food', 'meal'" in bank.text


def test_a_site_s_plan_counts_its_neighbours(made):
    (outcome,) = typed(["plan", *flags(**part(made[0], "bank"))[1:]])
    assert "bank is linked to clinic, lab" in outcome.text and "3 client(s) with at most 2" in outcome.text


@given(st.lists(st.tuples(st.integers(-3, 6), st.sets(st.sampled_from("abc"))), min_size=1, max_size=12))
def test_the_record_has_each_step_s_members_also_when_a_run_goes_back(views):
    marks, present, members = {}, [], set()
    for advance, following in views:
        present = present[: max(0, len(present) + advance)] if advance < 0 else present + [members] * advance
        marks, members = attendance.noted(marks, following, len(present)), following
    found = attendance.spans(marks, len(present))
    for name in "abc":
        steps = [step for first, last in found.get(name, ()) for step in range(first, last + 1)]
        assert steps == [step for step, there in enumerate(present, 1) if name in there]
