"""`deca-ds plan` as its users meet it."""

import json
import re
import shutil

import pytest
from transformers import AutoConfig

from tests.manual import ROOT, shown_commands
from tests.planning.plans import attempt, plan
from tests.training.runs import command, flags, write_topics

EIGHT_B = {"model": ROOT / "benchmarks/configs/llama-3.1-8b", "clients": 8}


def test_the_commands_of_the_manual_run(monkeypatch):
    monkeypatch.chdir(ROOT)
    outcomes = [command(words) for words in shown_commands("docs/planning.md") if words[0] == "plan"]
    assert [code for code, _ in outcomes] == [0, 2, 0, 0], outcomes
    page = (ROOT / "docs/planning.md").read_text()
    assert outcomes[1].text.partition("Graph")[2] in page
    for _, text in outcomes[2:]:
        assert _total(text) in page


def _total(text):
    return f"{float(re.search(r'total +(.+) GB', text)[1]):.1f} GB"


@pytest.mark.slow
def test_the_manuals_table_of_large_models_is_current():
    page = (ROOT / "docs/planning.md").read_text()
    rows = re.findall(r"^\| (\d[\d,]*) \| (none|`.*`) \| (.*) \| (.*) \|$", page, re.MULTILINE)
    assert rows
    seventy_b = {"model": ROOT / "benchmarks/configs/llama-3.1-70b", "clients": 8, "shards": 8}
    for length, more, *cells in rows:
        for cell, model, size in zip(cells, (EIGHT_B, seventy_b), ("24GB", "40GB"), strict=True):
            words = flags(**model, gpu_memory=size, max_length=length.replace(",", ""))[1:]
            code, text = command(["plan", *words, *more.removeprefix("none").strip("`").split()])
            assert cell == _total(text) + ", no" * bool(code)


@pytest.mark.parametrize("size", ["16GB", "32GB"])
def test_every_remedy_fits_when_it_is_typed(size):
    settings = EIGHT_B | {"gpu_memory": size, "max_length": 1024}
    first = plan(**settings)
    assert not first["fits"] and first["remedies"]
    for remedy in first["remedies"]:
        again = plan(**settings | remedy["settings"])
        assert again["fits"] and again["needed_bytes"] == remedy["needed_bytes"]


def test_a_hopeless_run_is_called_so(inputs):
    code, text = attempt(**inputs, gpu_memory="1GB")
    assert code == 2 and "No setting tried is enough" in text


def test_offload_moves_weights_and_state_off_the_gpu():
    file = ROOT / "ds_configs/zero3_offload.json"
    parts = plan(**EIGHT_B, gpu_memory="80GB", deepspeed_config=file)["memory"][0]["parts"]
    assert parts["weights"] == parts["block state"] == 0 < parts["gathered weights"]


def test_weights_are_streamed_only_to_a_gpu_that_has_no_room_for_them():
    settings = EIGHT_B | {"max_length": 256, "activation_checkpointing": True}
    small, large = (plan(**settings, gpu_memory=size) for size in ("16GB", "24GB"))
    assert small["fits"] and sum(small["block_sizes"]) > 8e9 and not small["memory"][0]["parts"]["weights"]
    assert large["fits"] and large["memory"][0]["parts"]["weights"] > 16e9
    assert not plan(**settings, gpu_memory="16GB", no_stream_weights=True)["fits"]


def test_slow_links_get_the_preset_that_sends_200_times_less():
    settings = EIGHT_B | {"clients": 4, "gpu_memory": "80GB", "max_length": 512}
    assert plan(**settings, link=[100, 100])["preset"].startswith("--preset wan suits")
    assert plan(**settings, link=[200_000, 0.1])["preset"].startswith("--preset default suits")
    paper, wan = (plan(**settings, preset=preset)["sent_bytes"] for preset in ("paper", "wan"))
    assert paper > 200 * wan


@pytest.mark.parametrize(
    "family", ["qwen2", "qwen3", "gemma2", "phi3", "mixtral", "qwen3_moe", "gpt_oss", "opt", "falcon"]
)
def test_other_families_are_planned_from_a_config_alone(tmp_path, family):
    AutoConfig.for_model(family, num_hidden_layers=4, num_local_experts=8).save_pretrained(tmp_path)
    settings = {"model": tmp_path, "clients": 2, "gpu_memory": "900GB"}
    short, long = (plan(**settings, max_length=n)["memory"][0]["parts"]["activations"] for n in (1024, 2048))
    assert 1.9 * short < long < 2.3 * short


def test_planning_reads_no_weights_and_writes_nothing(inputs, tmp_path):
    model = shutil.copytree(
        inputs["model"], tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    settings = {
        "model": str(model),
        "data": str(inputs["data"]),
        "clients": 2,
        "output": str(tmp_path / "out"),
    }
    (tmp_path / "run.json").write_text(json.dumps(settings))
    assert sum(plan(config=tmp_path / "run.json")["examples"]) == 91
    assert not (tmp_path / "out").exists()


def test_skew_and_a_run_too_short_are_shown(inputs, tmp_path):
    files = [
        write_topics(tmp_path / f"{i}.csv", 20, 0, (label,)) for i, label in enumerate(["food", "sea life"])
    ]
    _, text = attempt(**inputs | {"data": files, "eval_data": None}, max_steps=2, inner_steps=2)
    assert "label skew 0.50" in text and "'sea life' 100%" in text
    assert "only 1 of 2 blocks" in text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gpu_memory": "24"}, "with its unit"),
        ({"gpu_memory": "large"}, "with its unit"),
        ({"data": "absent.csv"}, "absent.csv"),
        ({"data": None, "passes": 2}, "give --data"),
        ({"model": "./absent"}, "absent"),
        ({"gpu_memry": "24GB"}, "did you mean '--gpu-memory'"),
    ],
)
def test_bad_input_gets_one_message(inputs, change, message):
    code, text = attempt(**inputs | change)
    assert code == 1 and message in text and "Traceback" not in text
