"""`deca-ds train` on whatever GPUs there are: clients share one if they must."""

import subprocess

import pytest
import torch

from tests.training.runs import flags, summary, write_model, write_topics

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    "settings",
    [{"dtype": "float16"}, {"dtype": "bfloat16", "sharding": ["zero", "fsdp2"]}, {"transport": "local"}],
    ids=["float16", "bfloat16", "threads"],
)
def test_the_command_learns_and_resumes(tmp_path, settings):
    data = write_topics(tmp_path / "data.csv", 200, seed=0)
    run = {"model": write_model(tmp_path / "start"), "data": data, "output": tmp_path / "out", "clients": 2}
    run |= settings | {"lr": 0.0025, "save_every": 25, "resume": True}
    for steps in (60, 90):
        subprocess.run(["deca-ds", *flags(**run, max_steps=steps)], check=True, timeout=280)
    scores = summary(run["output"])
    assert scores["steps"] == 90
    assert scores["eval"]["loss"] < scores["eval_before"]["loss"] / 2
