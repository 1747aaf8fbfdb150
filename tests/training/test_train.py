"""`deca-ds train` on real ranks, checked against plain transformers."""

import csv
import json
import os
import runpy
from operator import itemgetter

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.manual import ROOT
from tests.ranks import run_ranks
from tests.training.runs import (
    attempt,
    command,
    distance,
    flags,
    metrics,
    summary,
    train,
    weights,
    write_model,
    write_topics,
)

rescore = runpy.run_path(str(ROOT / "benchmarks" / "rescore.py"))["rescore"]


def zero_file(folder, stage, **sections):
    path = folder / f"zero{stage}.json"
    path.write_text(
        json.dumps({"zero_optimization": {"stage": stage, "reduce_bucket_size": "auto"}} | sections)
    )
    return path


@pytest.fixture(scope="module")
def default_run(inputs, tmp_path_factory):
    output = tmp_path_factory.mktemp("default")
    (text,) = train(2, inputs | {"output": output, "max_steps": 90})
    return output, text


def test_the_saved_model_has_learnt_and_scores_what_the_summary_says(inputs, default_run):
    output, text = default_run
    again = rescore(output, inputs["eval_data"])
    scores = summary(output)
    assert again["changed"] == again["tensors"]
    assert again["loss"] == pytest.approx(scores["eval"]["loss"], rel=1e-4)
    assert again["accuracy"] == scores["eval"]["accuracy"] > scores["eval_before"]["accuracy"] + 0.2
    assert "spectral gap" in text


def test_the_folder_keeps_the_tokenizer_and_generation_config(inputs, default_run):
    model = default_run[0] / "model"
    assert AutoModelForCausalLM.from_pretrained(model).generation_config.temperature == 0.7
    templates = {AutoTokenizer.from_pretrained(path).chat_template for path in (model, inputs["model"])}
    assert len(templates) == 1


def test_metrics_cover_every_step_and_add_up_to_the_summary(default_run):
    rows, totals = metrics(default_run[0]), summary(default_run[0])
    assert [row["step"] for row in rows] == list(range(1, 91))
    assert {row["block"] for row in rows} == set(range(len(totals["blocks"])))
    assert all(len(row["client_loss"]) == len(row["grad_norm"]) == 2 for row in rows)
    assert (rows[-1]["tokens"], rows[-1]["sent_bytes"]) == (totals["tokens"], totals["sent_bytes"])
    assert totals["passes"] == [90 * 8 / 48] * 2
    assert totals["sent_bytes"] > 0 and totals["peak_memory_bytes"] > 0


def test_the_resolved_config_repeats_the_run_on_threads(default_run, tmp_path):
    output = default_run[0]
    train(1, {"config": output / "run_config.json", "output": tmp_path, "transport": "local"})
    assert distance(output, tmp_path) == 0


def test_results_are_replaced_only_when_asked(inputs, tmp_path):
    run = inputs | {"output": tmp_path, "transport": "local", "max_steps": 4, "save_every": 2}
    train(1, run)
    first = weights(tmp_path)
    refused, finished = attempt(1, run | {"seed": 1}, run | {"resume": True})
    assert refused.code == 1 and "--overwrite" in refused.text
    assert finished.code == 0 and "finished" in finished.text
    assert all(torch.equal(tensor, first[name]) for name, tensor in weights(tmp_path).items())
    train(1, run | {"seed": 1, "max_steps": 3, "overwrite": True})
    assert not all(torch.equal(tensor, first[name]) for name, tensor in weights(tmp_path).items())
    assert len(metrics(tmp_path)) == 3 and not list(tmp_path.glob("checkpoints/*/step-00000004-*"))


def test_tokens_count_equally_over_ranks_and_micro_batches(inputs, tmp_path):
    """One step on all twelve rows, whose answers differ in length, against one padded batch."""
    data = write_topics(tmp_path / "all.csv", 12, seed=3)
    run = inputs | {"data": data, "clients": 1, "max_steps": 1, "blocks": '[["*"]]', "template": "{text}"}
    run |= {"batch_size": 2, "gradient_accumulation_steps": 3, "adapter_rank": 0}
    shardings = {
        "zero": {},
        "fsdp2": {"sharding": "fsdp2"},
        "one": {"deepspeed_config": zero_file(tmp_path, 1)},
    }
    train(2, *(run | extra | {"output": tmp_path / name} for name, extra in shardings.items()))

    model = AutoModelForCausalLM.from_pretrained(inputs["model"])
    tokenizer = AutoTokenizer.from_pretrained(inputs["model"])
    ids, labels = torch.zeros(12, 16, dtype=torch.long), torch.full((12, 16), -100)
    for index, row in enumerate(csv.DictReader(data.read_text().splitlines())):
        prompt, answer = tokenizer.encode(row["text"]), tokenizer.encode(f"{row['label']} <eos>")
        ids[index, : len(prompt + answer)] = torch.tensor(prompt + answer)
        labels[index, len(prompt) : len(prompt + answer)] = torch.tensor(answer)
    loss = model(ids, labels=labels).loss
    loss.backward()
    norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm()
    for name in shardings:
        (row,) = metrics(tmp_path / name)
        assert row["loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert row["grad_norm"] == pytest.approx([norm.item()], rel=1e-4)


def test_clients_of_any_size_and_sharding_reach_the_unsharded_model(inputs, tmp_path):
    run = inputs | {"model": write_model(tmp_path / "tied", tie_word_embeddings=True), "max_steps": 12}
    run |= {"eps": 1e-5, "layers_per_block": 1}
    total = {"train_batch_size": 8, "gradient_accumulation_steps": 2}
    variants = {
        "stage2": {"deepspeed_config": zero_file(tmp_path, 2, **total)},
        "stage3": {"deepspeed_config": zero_file(tmp_path, 3, **total), "activation_checkpointing": True},
    }
    train(
        3, *(run | extra | {"shards": [2, 1], "output": tmp_path / name} for name, extra in variants.items())
    )
    train(4, run | {"sharding": ["fsdp2", "zero"], "batch_size": 4, "output": tmp_path / "mixed"})
    train(1, run | {"transport": "local", "output": tmp_path / "plain"})
    for name in (*variants, "mixed"):
        assert distance(tmp_path / name, tmp_path / "plain") < 1e-5
        assert summary(tmp_path / name)["eval"] == pytest.approx(
            summary(tmp_path / "plain")["eval"], rel=1e-4
        )


def test_tensorboard_gets_the_runs_metrics_once(inputs, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    zero = zero_file(tmp_path, 2, tensorboard={"enabled": True})
    run = inputs | {"deepspeed_config": zero, "output": tmp_path / "out", "gradient_accumulation_steps": 2}
    run |= {"sharding": ["fsdp2", "zero"], "overwrite": True}
    train(2, run | {"max_steps": 3}, run | {"max_steps": 6})
    board, rows = EventAccumulator(str(tmp_path / "out/tensorboard")).Reload(), metrics(tmp_path / "out")

    def curve(name):
        return [number for event in board.Scalars(name) for number in (event.step, event.value)]

    for name, value in {
        "lr": itemgetter("lr"),
        "client_loss/client-1": lambda r: r["client_loss"][1],
    }.items():
        assert curve(name) == pytest.approx([number for row in rows for number in (row["step"], value(row))])
    scores = summary(tmp_path / "out")
    assert curve("eval/loss") == pytest.approx([0, scores["eval_before"]["loss"], 6, scores["eval"]["loss"]])


def test_half_precision_and_deepspeeds_scheduler_train(inputs, tmp_path):
    params = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")
    zero = zero_file(tmp_path, 2, scheduler={"type": "WarmupDecayLR", "params": params})
    run = inputs | {"max_steps": 30, "deepspeed_config": zero, "lr": 0.004}
    dtypes = ["bfloat16", "float16"][: 1 + torch.ops.mkldnn._is_mkldnn_fp16_supported()]
    train(2, *(run | {"dtype": dtype, "output": tmp_path / dtype} for dtype in dtypes))
    for dtype in dtypes:
        scores, rates = summary(tmp_path / dtype), [row["lr"] for row in metrics(tmp_path / dtype)]
        assert scores["eval"]["loss"] < 0.9 * scores["eval_before"]["loss"]
        assert {tensor.dtype for tensor in weights(tmp_path / dtype).values()} == {getattr(torch, dtype)}
        assert rates[-1] < 0.001 < 0.003 < max(rates) <= 0.004


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["zero", "fsdp2"])
def test_models_that_are_stored_otherwise_than_they_run_survive_the_export(inputs, tmp_path, sharding):
    """GPT-2 ties its head, Mixtral fuses its experts when it loads, and Gemma 2 takes the plain step."""
    kinds = {
        "gpt2": {},
        "mixtral": {"num_key_value_heads": 1, "intermediate_size": 16},
        "gemma2": {"num_key_value_heads": 1, "head_dim": 8},
    }
    models = {
        kind: write_model(tmp_path / "start" / kind, kind=kind, **extra) for kind, extra in kinds.items()
    }
    run = inputs | {"clients": 1, "sharding": sharding, "max_steps": 12}
    train(2, *(run | {"model": model, "output": tmp_path / kind} for kind, model in models.items()))
    for kind in kinds:
        again = rescore(tmp_path / kind, inputs["eval_data"])
        assert again["loss"] == pytest.approx(summary(tmp_path / kind)["eval"]["loss"], rel=1e-4), kind
        assert again["changed"] == again["tensors"], kind


@pytest.mark.slow
def test_every_shipped_deepspeed_config_trains(inputs, tmp_path):
    files = sorted((ROOT / "ds_configs").glob("*.json"))
    run = inputs | {"clients": 1, "max_steps": 4, "inner_steps": 2, "lr": 0.01, "save_every": 3}
    train(2, *(run | {"deepspeed_config": file, "output": tmp_path / file.stem} for file in files))
    assert files
    for file in files:
        scores = summary(tmp_path / file.stem)
        assert scores["eval"]["loss"] < scores["eval_before"]["loss"], file


def _on_own_host(hosts, settings):
    os.chdir(hosts[int(os.environ["RANK"])])
    return command(flags(**settings))


def test_streamed_weights_give_the_same_model(inputs, tmp_path):
    run = inputs | {"max_steps": 8}
    train(
        2,
        run | {"output": tmp_path / "held"},
        run | {"output": tmp_path / "streamed", "stream_weights": True},
    )
    assert distance(tmp_path / "held", tmp_path / "streamed") < 1e-5


def test_hosts_with_no_common_disk_read_their_own_file_and_each_get_the_model(inputs, tmp_path):
    hosts = [tmp_path / "first", tmp_path / "second"]
    for host, (count, labels) in zip(hosts, [(200, ["food"]), (20, ["sea life", "sea travel"])], strict=True):
        host.mkdir()
        write_topics(host / f"{host.name}.csv", count, seed=2, labels=labels)
    run = {"model": inputs["model"], "data": ["first.csv", "second.csv"], "output": "out", "max_steps": 6}
    run["label_names"] = [f"{label}={label}" for label in ("food", "sea life", "sea travel")]
    for extra in ({"max_steps": 2, "save_every": 1}, {"weighting": "examples", "overwrite": True}):
        outcomes = run_ranks(2, _on_own_host, hosts, run | extra)
        assert [outcome.code for outcome in outcomes] == [0, 0], outcomes
    first, second = (host / "out" for host in hosts)
    assert len(metrics(second)) == 6 and not list(second.glob("checkpoints/*/step-00000002-*"))
    assert distance(first, second) == 0
    assert summary(first)["eval"] == summary(second)["eval"]
    assert (summary(first)["examples"], summary(first)["eval"]["examples"]) == ([190, 19], 11)
    assert [scores["examples"] for scores in summary(first)["eval_clients"]] == [10, 1]
    assert summary(first)["label_counts"] is None
    assert len(summary(first)["prompt"]["answers"]) == 3


def test_a_host_with_only_a_later_rank_of_a_client_has_its_checkpoints_overwritten_too(inputs, tmp_path):
    hosts = [tmp_path / "first", tmp_path / "second"]
    for host in hosts:
        host.mkdir()
    run = inputs | {"clients": 1, "output": "out", "overwrite": True}
    for steps in (3, 2):
        outcomes = run_ranks(2, _on_own_host, hosts, run | {"max_steps": steps, "save_every": steps})
        assert [outcome.code for outcome in outcomes] == [0, 0], outcomes
    manifests = sorted(hosts[1].rglob("*.json"))
    assert [path.relative_to(hosts[1]).parts[1] for path in manifests] == ["checkpoints"] * 2
    assert [path.parent.name[:13] for path in manifests] == ["step-00000000", "step-00000002"]


def test_lengths_presets_and_frozen_embeddings(inputs, tmp_path):
    run = inputs | {"transport": "local", "layers_per_block": 1}
    *_, short = train(
        1,
        run | {"output": tmp_path / "fitted", "freeze_embeddings": True},
        run | {"output": tmp_path / "paper", "preset": "paper", "lr": None, "rounds": 2, "inner_steps": 3},
        run | {"output": tmp_path / "short", "max_steps": 4, "inner_steps": 3},
    )
    start = dict(AutoModelForCausalLM.from_pretrained(inputs["model"]).named_parameters())
    same = {name for name, tensor in weights(tmp_path / "fitted").items() if torch.equal(tensor, start[name])}
    assert same == {"model.embed_tokens.weight", "lm_head.weight"}
    assert [row["block"] for row in metrics(tmp_path / "paper")] == sorted([0, 1, 2, 3] * 3) * 2
    assert {row["lr"] for row in metrics(tmp_path / "paper")} == {5e-5}
    assert short.index("reach only 2 of 4 blocks") < short.index("step 1/4")


def _without_memory(settings):
    def exhausted(*args, **kwargs):
        raise torch.OutOfMemoryError("CUDA out of memory")

    torch.Tensor.backward = exhausted
    return command(flags(**settings))


def test_running_out_of_memory_names_the_remedies(inputs, tmp_path):
    (outcome,) = run_ranks(1, _without_memory, inputs | {"output": tmp_path, "transport": "local"})
    assert (
        outcome.code == 1 and "--activation-checkpointing" in outcome.text and "Traceback" not in outcome.text
    )


def test_bad_inputs_stop_every_rank_with_the_cause(inputs, tmp_path):
    run = inputs | {"output": tmp_path / "out"}
    bare = write_model(tmp_path / "bare")
    for path in bare.glob("tokenizer*"):
        path.unlink()
    cut = write_model(tmp_path / "cut")
    os.truncate(cut / "model.safetensors", 1000)
    cases = {
        "absent.csv": run | {"data": [inputs["data"], tmp_path / "absent.csv"]},
        "no model folder": run | {"model": tmp_path / "nothing"},
        "tokenizer": run | {"model": bare},
        "cannot load the model": run | {"model": cut},
        "not a folder": run | {"output": inputs["data"] / "out"},
        "pip install comet_ml": run | {"deepspeed_config": zero_file(tmp_path, 1, comet={"enabled": True})},
        "DeepSpeed refuses": run | {"deepspeed_config": zero_file(tmp_path, 7)},
    }
    for message, outcome in zip(cases, attempt(2, *cases.values()), strict=True):
        assert outcome.code == 1 and message in outcome.text and "Traceback" not in outcome.text, outcome.text
    assert not (tmp_path / "out").exists()
