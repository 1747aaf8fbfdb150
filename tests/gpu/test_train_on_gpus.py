"""`deca-ds train` on whatever GPUs there are: clients share one if they must."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import deca_ds
from tests.dropin import tiny
from tests.dropin.test_trainer import make_trainer
from tests.ranks import run_ranks
from tests.training.runs import flags, summary, write_model, write_topics

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "float16"},
        {"dtype": "bfloat16", "sharding": ["zero", "fsdp2"]},
        {"transport": "local"},
        {"dtype": "bfloat16", "deepspeed_config": ROOT / "ds_configs/zero3.json"},
        {"dtype": "bfloat16", "preset": "paper"},
    ],
    ids=["float16", "bfloat16", "threads", "zero3", "paper"],
)
def test_the_command_learns_and_resumes(tmp_path, settings):
    data = write_topics(tmp_path / "data.csv", 200, seed=0)
    run = {"model": write_model(tmp_path / "start"), "data": data, "output": tmp_path / "out", "clients": 2}
    run |= settings | {"lr": 0.0025, "save_every": 25, "resume": True}
    for steps in (60, 90):
        subprocess.run(
            [sys.executable, "-m", "deca_ds", *flags(**run, max_steps=steps)], check=True, timeout=280
        )
    scores = summary(run["output"])
    assert scores["steps"] == 90
    assert scores["eval"]["loss"] < 0.7 * scores["eval_before"]["loss"]


def _trainer(folder, stage):
    world = deca_ds.init_distributed(2, timeout=120)
    trainer = make_trainer(folder, tiny.make_data(40, world.client), stage, bf16=True, num_train_epochs=3)
    trainer.train()
    trainer.save_model()


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_trainer_changes_every_weight_and_its_clients_agree(tmp_path, stage):
    run_ranks(2, _trainer, tmp_path, stage)
    weights = tiny.saved(tmp_path)
    start = tiny.make_model().bfloat16().state_dict()
    assert not [name for name in start if torch.equal(start[name], weights[name].bfloat16())]
    assert tiny.same(weights, tiny.saved(tmp_path / "client-1"))
