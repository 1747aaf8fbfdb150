"""Flags, the config file and DeepSpeed's file become one validated configuration."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deca_ds.cli import main, train
from deca_ds.errors import ConfigError
from deca_ds.training import zero_config
from deca_ds.training.resolve import resolve

BASE = {"model": "m", "data": "d.csv", "output": "o", "clients": 2}
DOCS = Path(__file__).parents[2] / "docs"


def typed(line):
    args = main._parse(["--local_rank=3", "train", "--model", "m", "--output", "o", *line.split()])
    return resolve(train.typed_settings(args))


def saved(path, content):
    path.write_text(json.dumps(content))
    return path


def test_flags_take_lists_switches_and_json():
    config = typed(
        '--data a b c --shards 2,1,4 --sharding zero fsdp2 zero --betas 0.8 0.9 --blocks [["x"],["y"]] '
        "--preset wan --no-fit-schedule --freeze-embeddings --label-names no yes"
    )
    assert (config.run.clients, config.run.sizes, config.run.freeze_embeddings) == (3, [2, 1, 4], True)
    assert (config.optimizer.betas, config.optimizer.blocks) == ((0.8, 0.9), [["x"], ["y"]])
    assert (config.optimizer.gradient_rank, config.optimizer.fit_schedule) == (4, False)
    assert config.data.label_names == ["no", "yes"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--data a --clients 2 --inner-step 3", "did you mean '--inner-steps'"),
        ("--data a --clients 2 --lr fast", "'lr' = 'fast'"),
        ("--data a --clients 2 --lr nan", "finite"),
        ("--data a --clients 2 --topology rnig", "nor one of ring"),
        ("--data a --clients 2 --blocks x", "takes JSON"),
        ("--data a --clients 2 --dtype fp32", "'float32'"),
        ("--data a", "'clients' is required"),
        ("--data a b --clients 3", "'data' has 2 values"),
        ("--data a b --dirichlet 0.5", "each client has its own"),
        ("--data a b --transport local --shards 2", "has no ranks"),
        ("--data a b --resume --overwrite", "not both"),
        ("--data a b --dtype float16 --sharding fsdp2", "loss scaling"),
    ],
)
def test_a_wrong_setting_is_named(line, message):
    with pytest.raises(ConfigError, match=message):
        typed(line)


def test_a_graph_comes_from_a_file(tmp_path):
    graph = saved(tmp_path / "graph.json", {"edges": [[0, 1]]})
    assert resolve(BASE | {"topology": str(graph)}).run.topology.edges == [(0, 1)]


def test_a_flag_beats_the_config_file_which_beats_deepspeeds_and_each_override_is_told(tmp_path):
    params = {"lr": 0.1, "eps": 0.5, "inner_steps": 7, "weight_decay": "auto"}
    zero = {
        "optimizer": {"type": "DECA", "params": params},
        "bf16": {"enabled": True},
        "gradient_clipping": 2,
    }
    file = BASE | {"deepspeed_config": str(saved(tmp_path / "zero.json", zero)), "lr": 0.2, "eps": 0.25}
    config = resolve({"lr": "0.3", "inner_steps": "7"}, saved(tmp_path / "run.json", file))
    assert (config.optimizer.lr, config.optimizer.eps, config.optimizer.inner_steps) == (0.3, 0.25, 7)
    assert (config.run.dtype, config.optimizer.max_grad_norm, config.optimizer.weight_decay) == (
        "bfloat16",
        2,
        0,
    )
    assert [notice.split()[0] for notice in config.notices] == ["eps", "lr", "lr"]


@pytest.mark.parametrize(
    ("zero", "message"),
    [
        ({"optimizer": {"type": "AdamW"}}, "asks for the optimizer AdamW"),
        ({"optimizer": {"type": "DECA", "params": {"topolgy": "ring"}}}, "did you mean 'topology'"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, "both bf16 and fp16"),
        ({"optimizer": {"params": {"lr": 1}}, "scheduler": {"params": {"warmup_max_lr": 2}}}, "keep one"),
        ({"zero_optimization": 3}, "JSON objects"),
        ([], "one JSON object"),
    ],
)
def test_a_deepspeed_file_that_cannot_be_honoured_is_refused(tmp_path, zero, message):
    with pytest.raises(ConfigError, match=message):
        resolve(BASE | {"deepspeed_config": str(saved(tmp_path / "zero.json", zero))})


@given(st.integers(1, 64), st.integers(1, 4), st.none() | st.integers(1, 8), st.none() | st.integers(1, 4))
def test_deepspeeds_train_batch_size_is_met_or_refused(total, shards, batch_size, accumulation):
    stated = {"batch_size": batch_size, "gradient_accumulation_steps": accumulation}
    run = resolve(BASE | stated).run
    try:
        run = run.model_copy(update=zero_config.fit_batch({"train_batch_size": total}, run, shards))
    except ConfigError:
        known = shards * (batch_size or 1) * (accumulation or 1)
        assert total % known or (batch_size and accumulation and total != known)
    else:
        assert shards * run.batch_size * run.gradient_accumulation_steps == total
        assert all(getattr(run, name) == value for name, value in stated.items() if value)


def test_the_settings_page_is_current():
    page = runpy.run_path(str(DOCS / "make_settings.py"))["page"]()
    assert (DOCS / "settings.md").read_text() == page, "run python docs/make_settings.py"


@pytest.mark.parametrize("command", main.COMMANDS)
def test_help_imports_nothing_heavy(command):
    line = [sys.executable, "-X", "importtime", "-m", "deca_ds", command, "--help"]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in result.stderr.splitlines()}
    assert "deca_ds.errors" in imported
    assert not imported & {"torch", "transformers", "deepspeed", "datasets"}
