"""Private runs through `deca-ds train` and `Trainer`."""

import csv
import json
import random

import networkx as nx
import pytest
import torch
from transformers import AutoTokenizer, Trainer

import deca_ds
from benchmarks.loopback_sites import write_sites
from deca_ds.data import DataConfig, Source
from deca_ds.data.partition import hold_out_apart
from deca_ds.errors import CheckpointError, ConfigError, DataError
from tests.consortium.parties import NAMES, make_job, part
from tests.consortium.test_runs import succeeded
from tests.dropin import tiny
from tests.dropin.test_trainer import AUTO, make_trainer
from tests.planning.plans import plan
from tests.ranks import run_ranks
from tests.sites.test_processes import start
from tests.threads import in_threads
from tests.training.runs import (
    FILLERS,
    attempt,
    distance,
    metrics,
    summary,
    train,
    typed,
    write_model,
    write_topics,
)


def card(run):
    return json.loads((run / "model/fine_tuning.json").read_text())


def write_visits(path, patients=30):
    generator = random.Random(0)
    with path.open("w", newline="") as file:
        rows = [(f"P {at % patients}", " ".join(generator.choices(FILLERS, k=20))) for at in range(90)]
        csv.writer(file).writerows(
            [("Patient", "text"), *rows[:-1], (rows[-1][0].lower() + " ", rows[-1][1])]
        )
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)


def test_a_launch_learns_within_its_budget_and_never_repeats(tmp_path, model):
    run = {"model": model, "data": write_topics(tmp_path / "data.csv", 1500, 0), "clients": 2, "epsilon": 8}
    run |= {
        "shards": [2, 1],
        "sharding": ["zero", "fsdp2"],
        "max_steps": 16,
        "lr_scale": 16,
        "batch_size": 64,
    }
    first, second = tmp_path / "first", tmp_path / "second"
    text, _ = train(3, run | {"output": first}, run | {"output": second, "max_steps": 16})
    found = summary(first)
    assert found["eval"]["loss"] < 0.9 * found["eval_before"]["loss"] and distance(first, second) > 0
    privacy = found["privacy"]
    assert 6 < privacy["epsilon"] <= 8 and privacy["delta"] < 1 / 1500 and privacy["unit"] == "row"
    assert card(first)["privacy"] == privacy and not card(first)["scores"]
    assert "Privacy  epsilon 8 and delta 1e-05 for each row" in text
    assert str(privacy["epsilon"]) in (first / "model/README.md").read_text()
    assert [row["tokens"] for row in metrics(first)] != [row["tokens"] for row in metrics(second)]
    planned = plan(**run | {"output": first})
    assert planned["steps"] == 16


def test_rows_of_one_unit_count_once_and_share_no_window_with_another(tmp_path, model):
    data = write_visits(tmp_path / "visits.csv")
    source = Source.open(data, DataConfig(max_length=8, ignore=["patient"]))
    examples = source.encode(AutoTokenizer.from_pretrained(model), apart=True)
    assert len(examples) == 3 * 90 and not any(
        (examples[i].ids[:-1] == 0).any() for i in range(len(examples))
    )
    assert len(set(examples.lines)) == 90 and len(set(source.units("Patient", examples.lines))) == 30
    with pytest.raises(DataError, match="line 2: no value in 'ward'"):
        source.units("ward", examples.lines)

    run = {
        "model": model,
        "data": data,
        "eval_data": data,
        "clients": 2,
        "epsilon": 3,
        "max_steps": 2,
        "max_length": 8,
    }
    by_row, by_patient = train(
        2,
        run | {"output": tmp_path / "rows", "shape": "text", "text_columns": "text"},
        run | {"output": tmp_path / "out", "privacy_unit": "patient"},
    )
    assert (
        " of 90 in the mean" in by_row
        and "for each patient" in by_patient
        and " of 30 in the mean" in by_patient
    )


def test_no_row_decides_which_others_are_held_out(tmp_path, model):
    source = Source.open(write_topics(tmp_path / "data.csv", 400, 0), DataConfig())
    examples = source.encode(AutoTokenizer.from_pretrained(model))
    held = set(hold_out_apart(examples, 0, "inputs")[1].lines)
    assert 8 < len(held) < 40
    assert set(hold_out_apart(examples.select(slice(1, None)), 0, "inputs")[1].lines) == held - {
        examples.lines[0]
    }


def test_preferences_train_privately(tmp_path, model):
    pairs = [
        {"prompt": f"the {word} " * at, "chosen": "bread", "rejected": "crab"}
        for word in FILLERS
        for at in (1, 2, 3)
    ]
    rated = [
        {"prompt": row["prompt"], "completion": "soup", "label": at % 2 == 0} for at, row in enumerate(pairs)
    ]
    runs = []
    for name, rows in (("pairs", pairs), ("rated", rated)):
        (tmp_path / f"{name}.json").write_text(json.dumps(rows))
        runs.append(
            {"model": model, "data": tmp_path / f"{name}.json", "output": tmp_path / name, "max_steps": 3}
        )
    train(1, *(run | {"clients": 1, "epsilon": 8} for run in runs))
    for run in runs:
        assert summary(run["output"])["privacy"]["epsilon"] > 0 and all(
            row["grad_norm"][0] > 0 for row in metrics(run["output"])
        )


def test_settings_without_a_guarantee_are_refused(tmp_path, model):
    run = {
        "model": model,
        "data": write_topics(tmp_path / "data.csv", 40, 0),
        "clients": 1,
        "output": tmp_path / "out",
    }
    cases = {
        "gossip": {"epsilon": 8, "preset": "paper"},
        "held-out loss": {"epsilon": 8, "eval_every": 2},
        "float16": {"epsilon": 8, "dtype": "float16"},
        "'privacy_unit' is for a private run": {"privacy_unit": "patient"},
        "'clip_norm' is for a private run": {"clip_norm": 1},
        "setting 'epsilon": {"epsilon": "none"},
    }
    for cause, outcome in zip(cases, attempt(1, *(run | case for case in cases.values())), strict=True):
        assert outcome.code and cause in outcome.text, outcome.text
    run |= {"max_steps": 2, "save_every": 1, "resume": True}
    plain, turned = attempt(1, run, run | {"epsilon": 8, "max_steps": 4})
    assert not plain.code and "began without differential privacy" in turned.text


@pytest.mark.parametrize("further_jobs", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_job_is_private_by_default_and_its_budget_is_spent_once(tmp_path, further_jobs):
    described = make_job(tmp_path, NAMES, "--max-steps", 6, epsilon=None)
    assert "Privacy  epsilon 8.0 for each 'row'" in described and "Public   the names of" in described

    def together(**changes):
        runs = [part(tmp_path, name, save_every=3, **changes) for name in NAMES]
        return [
            start(run, ranks=1 + (further_jobs and name == "lab"))
            for name, run in zip(NAMES, runs, strict=True)
        ]

    text, *_ = map(succeeded, together(compare_alone=True))
    first = summary(tmp_path / "out-bank")["privacy"]
    assert "Privacy  epsilon 8 and delta" in text and first["epsilon"] == first["total_epsilon"] <= 8
    assert distance(tmp_path / "out-bank", tmp_path / "out-lab") == 0
    assert summary(tmp_path / "out-bank/alone")["privacy"] is None

    if not further_jobs:
        for site in together(overwrite=True):
            outcome = site.result(100)[0]
            assert outcome.code and "the privacy budget would be exceeded" in outcome.text, outcome.text
        return

    def new_job(name, *settings):
        words = [
            "--from",
            tmp_path / "job.json",
            "--model",
            tmp_path / "base",
            "--data",
            tmp_path / "all.csv",
        ]
        assert not typed(["job", "make", tmp_path / name, *words, *settings])[0].code
        return tmp_path / name

    list(
        map(
            succeeded,
            together(config=new_job("longer.json", "--max-steps", 14, "--epsilon", 12), resume=True),
        )
    )
    longer = summary(tmp_path / "out-bank")["privacy"]
    assert (
        8 < longer["epsilon"] == longer["total_epsilon"] <= 12
        and longer["noise_multiplier"] == first["noise_multiplier"]
    )

    list(map(succeeded, together(config=new_job("other.json", "--epsilon", 2), overwrite=True)))
    other = card(tmp_path / "out-bank")["privacy"]
    assert other["epsilon"] <= 2 and other["total_epsilon"] > longer["epsilon"]


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, **_):
        assert len(inputs["input_ids"]) == 1
        return model(**inputs).logits.square().mean()


class OwnStep(Trainer):
    def training_step(self, *args, **kwargs):
        return super().training_step(*args, **kwargs)


def private_trainer(folder, stage, kind):
    world = deca_ds.init_distributed(2, timeout=120)
    data = tiny.make_data([60, 20][world.client], world.client)

    def trainer(name, kind=kind, **params):
        model, params = tiny.make_model(), {"epsilon": 4, "sample_rate": 0.25, "adapter_rank": 2} | params
        options = {"deepspeed": tiny.config(stage, lr="auto", **params) | AUTO}
        if stage is None:
            options = {"deepspeed": None, "extras": {"optimizers": (deca_ds.DECA(model, **params), None)}}
        saving = {"save_strategy": "steps", "save_steps": 5, "gradient_accumulation_steps": 2}
        return make_trainer(
            folder / name, data, model=model, kind=kind, num_train_epochs=2, **options, **saving
        )

    whole = trainer("whole")
    batches = tiny.record_batches(whole.model)
    whole.train()
    whole.save_model()
    resumed = trainer("resumed")
    resumed.train(str(folder / "whole/checkpoint-5"))
    with pytest.raises(CheckpointError, match="began with differential privacy"):
        trainer("off", epsilon="off", sample_rate=None).train(str(folder / "whole/checkpoint-5"))
    with pytest.raises(ConfigError, match=r'OwnStep.*epsilon="off"'):
        trainer("refused", OwnStep).train()
    return whole.state.global_step, resumed.state.global_step, sum(map(len, batches))


@pytest.mark.parametrize(
    ("stage", "ranks", "kind"),
    [(3, 4, Trainer), pytest.param(None, 2, Trainer, marks=pytest.mark.slow), (None, 2, OwnLoss)],
)
def test_trainer_draws_clips_and_resumes(tmp_path, stage, ranks, kind):
    steps, resumed, drawn = zip(*run_ranks(ranks, private_trainer, tmp_path, stage, kind), strict=True)
    assert set(steps) == set(resumed) == {8} and 100 < sum(drawn) < 240
    weights = tiny.saved(tmp_path / "whole")
    assert tiny.same(weights, tiny.saved(tmp_path / "whole/client-1")) and not tiny.unchanged(weights)
    assert all(torch.isfinite(values).all() for values in weights.values())
    assert 2.5 < json.loads((tmp_path / "whole/deca_privacy.json").read_text())["epsilon"] <= 4


def private_sft(folder, model):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    deca_ds.init_distributed(1)
    rows = Dataset.from_dict({"text": [" ".join(FILLERS[: 1 + at % 6]) for at in range(40)]})

    def trainer(**changes):
        options = {"max_steps": 4, "bf16": False, "save_strategy": "no", "disable_tqdm": True} | changes
        config = tiny.config(2, epsilon=8, lr="auto") | AUTO
        return SFTTrainer(str(model), SFTConfig(str(folder), deepspeed=config, **options), train_dataset=rows)

    (whole := trainer()).train()
    whole.model.generation_config.do_sample = True
    whole.save_model()
    with pytest.raises(ConfigError, match="packed rows"):
        trainer(packing=True, packing_strategy="wrapped", max_length=8).train()
    return whole._deca_private._mixed


def test_trl_s_trainer_takes_several_rows_in_a_pass(tmp_path, model):
    assert run_ranks(1, private_sft, tmp_path, model) == [True]
    assert json.loads((tmp_path / "deca_privacy.json").read_text())["epsilon"] <= 8


def site_trainer(file, folder):
    world = deca_ds.init_distributed(site=file, timeout=60)
    trainer = make_trainer(folder, tiny.make_data(20, world.client), max_steps=3)
    trainer.train()
    trainer.save_model()


def test_trainer_is_private_by_default_between_sites(tmp_path):
    files = write_sites(tmp_path, nx.path_graph(2))
    in_threads(lambda site: run_ranks(1, site_trainer, files[site], tmp_path / f"out-{site}"), range(2))
    assert tiny.same(tiny.saved(tmp_path / "out-0"), tiny.saved(tmp_path / "out-1"))
    assert json.loads((tmp_path / "out-0/deca_privacy.json").read_text())["budget"] == 8
    assert len((files[0].parent / "ledger.jsonl").read_bytes().splitlines()) == 3
