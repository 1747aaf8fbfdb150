"""The saved model is whole, describes itself, and gives nothing private away."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from tests.training.runs import (
    TOPICS,
    attempt,
    contents,
    flags,
    summary,
    train,
    typed,
    weights,
    write_model,
    write_topics,
)

TEMPLATE = "old <b>``` {text} big"


def numbered(path, count, seed):
    """Labels that mean nothing without their names."""
    text = write_topics(path, count, seed).read_text()
    for number, label in enumerate(TOPICS):
        text = text.replace(f",{label}\n", f",{number}\n")
    path.write_text(text.replace("text,label", "text,kind"))
    return path


@pytest.fixture(scope="module")
def described(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private-place")
    base = write_model(folder / "base")
    (base / "patients.csv").write_text("private")
    run = {"model": base, "data": numbered(folder / "secret.csv", 96, 0), "output": folder / "run"}
    run |= {
        "eval_data": numbered(folder / "secret-test.csv", 25, 1),
        "template": TEMPLATE,
        "label_column": "kind",
    }
    run |= {"label_names": list(TOPICS), "clients": 2, "transport": "local", "dtype": "bfloat16"}
    train(1, run | {"lr": 0.0025, "max_steps": 24, "save_every": 24})
    return run


def scores(data, *models):
    outcomes = typed(*(["eval", "--model", model, "--data", data] for model in models))
    assert not any(outcome.code for outcome in outcomes), outcomes
    return [json.loads(outcome.text.splitlines()[-1]) for outcome in outcomes]


def test_a_copy_and_an_export_score_what_the_run_did_and_so_does_format_1(described, tmp_path):
    run = described["output"]
    old = shutil.copytree(run, tmp_path / "old")
    (old / "model/fine_tuning.json").unlink()
    exports = typed(
        *(["export", source, "--output", tmp_path / f"{source.name}-export"] for source in (run, old))
    )
    assert [outcome.code for outcome in exports] == [0, 0], exports
    models = [shutil.copytree(run / "model", tmp_path / "copy"), old / "model", *tmp_path.glob("*-export")]
    first, *others = scores(described["eval_data"], *models)
    assert others == [first] * 3 and first == pytest.approx(summary(run)["eval"], rel=2e-3)


def test_a_flag_of_eval_replaces_the_trained_setting_that_it_excludes(described):
    line = ["eval", "--model", described["output"] / "model", "--data", described["eval_data"]]
    trained, other = typed(line, [*line, "--text-columns", "text"])
    assert other.code == 0 and other.text.splitlines()[-1] != trained.text.splitlines()[-1]


def test_the_folder_describes_itself_and_names_no_path_or_example(described):
    model = described["output"] / "model"
    record = json.loads((model / "fine_tuning.json").read_text())
    assert (record["base_model"], record["prompt"]["template"], record["settings"]["lr"]) == (
        "base",
        TEMPLATE,
        0.0025,
    )
    assert list(record["prompt"]["answers"]) == record["data"]["label_names"] == list(TOPICS)
    quoting = [line for line in (model / "README.md").read_text().splitlines() if TEMPLATE in line]
    assert quoting and all(line.startswith("    ") for line in quoting)
    example = described["data"].read_text().splitlines()[1].partition(",")[0]
    for name, content in contents(model).items():
        assert not any(
            word.encode() in name.encode() + content for word in ("private", "secret", "patients", example)
        ), name


def write_qwen_with_a_tower(path):
    write_model(path)
    text = {
        "vocab_size": 24,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "head_dim": 16,
    }
    text |= {
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "layer_types": ["linear_attention", "full_attention"],
    }
    text |= {f"linear_{name}": 2 for name in ("num_key_heads", "num_value_heads")}
    text |= {f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"num_position_embeddings": 16, "patch_size": 4}
    tied = {"tie_word_embeddings": True}
    config = AutoConfig.for_model("qwen3_5", text_config=text | tied, vision_config=vision, **tied)
    AutoModelForImageTextToText.from_config(config, dtype="bfloat16").save_pretrained(
        path, max_shard_size="30KB"
    )
    (path / "model.safetensors").unlink(missing_ok=True)
    (path / "preprocessor_config.json").write_text(
        '{"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4}'
    )
    (path / "video_preprocessor_config.json").write_text('{"video_processor_type": "Qwen3VLVideoProcessor"}')
    (path / "processor_config.json").write_text('{"processor_class": "Qwen3VLProcessor"}')
    return path


def test_a_vision_tower_and_its_processor_come_back_from_train_and_export(inputs, tmp_path):
    base = write_qwen_with_a_tower(tmp_path / "base")
    run = inputs | {"model": base, "clients": 1, "max_steps": 4, "save_every": 4, "batch_size": 2}
    train(2, *(run | {"sharding": name, "output": tmp_path / name} for name in ("zero", "fsdp2")))
    (exported,) = typed(["export", tmp_path / "zero", "--output", tmp_path / "exported/model"])
    assert exported.code == 0, exported.text

    before = {name: t for file in base.glob("*.safetensors") for name, t in load_file(file).items()}
    tower = {name for name in before if ".visual." in name}
    config = json.loads((base / "config.json").read_text())
    config["dtype"] = config["text_config"]["dtype"] = "float32"
    for folder in (tmp_path / name for name in ("zero", "fsdp2", "exported")):
        after = weights(folder)
        assert after.keys() == before.keys() and tower
        assert all(
            after[name].dtype == torch.bfloat16 and torch.equal(after[name], before[name]) for name in tower
        )
        assert not any(
            torch.equal(after[name], before[name].float()) for name in before if "mlp.up_proj" in name
        )
        assert json.loads((folder / "model/config.json").read_text()) == config
        for file in base.glob("*processor_config.json"):
            assert (folder / "model" / file.name).read_bytes() == file.read_bytes()
        _, report = AutoModelForImageTextToText.from_pretrained(folder / "model", output_loading_info=True)
        assert not any(report.values())
    assert scores(inputs["eval_data"], tmp_path / "exported/model") == [
        pytest.approx(summary(tmp_path / "zero")["eval"], rel=1e-4)
    ]


def test_a_tower_that_the_causal_model_loads_is_neither_trained_nor_rounded(inputs, tmp_path):
    base, sizes = (
        write_model(tmp_path / "base"),
        {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2},
    )
    text = sizes | {"vocab_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
    vision = sizes | {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    AutoModelForCausalLM.from_config(config).save_pretrained(base)
    run = inputs | {"model": base, "clients": 1, "dtype": "bfloat16", "max_steps": 8, "layers_per_block": 1}
    train(2, run | {"output": tmp_path / "run"})
    before, after = load_file(base / "model.safetensors"), weights(tmp_path / "run")
    assert after.keys() == before.keys()
    same = {
        name
        for name in after
        if torch.equal(after[name], before[name]) and after[name].dtype == torch.float32
    }
    assert same == {name for name in before if "language_model" not in name} != set()


def test_other_dropped_tensors_and_licences_come_back_but_no_stale_copy_of_a_tied_one(inputs, tmp_path):
    base = write_model(tmp_path / "base", tie_word_embeddings=True)
    tensors = load_file(base / "model.safetensors")
    extra = {"mtp.fc.weight": torch.randn(3), "model.layers.3.mlp.up_proj.weight": torch.randn(2, 2).half()}
    torch.save(
        tensors | extra | {"lm_head.weight": tensors["model.embed_tokens.weight"]}, base / "pytorch_model.bin"
    )
    (base / "model.safetensors").unlink()
    (base / "LICENSE").write_text("terms")
    train(1, inputs | {"model": base, "transport": "local", "max_steps": 4, "output": tmp_path / "run"})
    after = weights(tmp_path / "run")
    assert after.keys() == tensors.keys() | extra.keys()
    assert all(torch.equal(after[name], tensor) for name, tensor in extra.items())
    assert (tmp_path / "run/model/LICENSE").read_text() == "terms"


def test_tokens_without_an_embedding_are_refused_by_name_only_if_the_data_uses_them(inputs, tmp_path):
    base = write_model(tmp_path / "base")
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["zebra"])
    tokenizer.save_pretrained(base)
    data = tmp_path / "zebra.csv"
    data.write_text(inputs["eval_data"].read_text() + "a zebra,food\n")
    run = inputs | {"model": base, "max_steps": 2, "output": tmp_path / "out"}
    outcomes = attempt(2, run | {"data": [inputs["data"], data]}, run | {"eval_data": data})
    outcomes += typed(
        *([name, "--model", base, "--data", data] for name in ("eval", "preview")),
        ["plan", *flags(**run | {"data": data})[1:]],
    )
    for outcome in outcomes:
        assert outcome.code == 1 and "zebra.csv, line 27" in outcome.text and "'zebra'" in outcome.text, (
            outcome.text
        )
    assert not (tmp_path / "out").exists()
    train(2, run)


def test_a_mixture_of_experts_trains_all_but_what_a_pattern_freezes(inputs, tmp_path):
    base = write_model(tmp_path / "base")
    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 24}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 3, "num_experts_per_tok": 2}
    AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_moe", **sizes)).save_pretrained(base)
    run = inputs | {
        "model": base,
        "clients": 1,
        "max_steps": 8,
        "adapter_rank": 2,
        "output": tmp_path / "run",
    }
    (refused,) = attempt(2, run | {"freeze": ["*.expert"]})
    assert refused.code == 1 and "'freeze': '*.expert' matches no parameter; names look like" in refused.text
    train(2, run | {"freeze": ["*.0.mlp.experts", "*.q_proj.weight"]})
    before, after = load_file(base / "model.safetensors"), weights(tmp_path / "run")
    same = {name for name in before if torch.equal(after[name], before[name])}
    assert same == {name for name in before if ".0.mlp.experts." in name or "q_proj" in name} != set()
