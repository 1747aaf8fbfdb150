"""DPO and KTO: TRL's losses, any sharding, and resuming."""

import copy
import json
import random
import shutil

import datasets
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer

from deca_ds import fast_step
from deca_ds.data import Batches, DataConfig, Source
from deca_ds.fast.stream import Stream
from deca_ds.training.preferences import objective_for
from deca_ds.world import local_worlds
from tests.ranks import run_ranks
from tests.training.runs import FILLERS, TOPICS, distance, metrics, summary, train, typed, write_model


def records(kind, count):
    """The good answer names the prompt's topic."""
    chance, found = random.Random(0), []
    for index in range(count):
        right, wrong = chance.sample(list(TOPICS), 2)
        prompt = " ".join(
            chance.choices(FILLERS, k=chance.randint(1, 5)) + chance.choices(TOPICS[right], k=2)
        )
        rated = {"completion": f" {right}" if index % 2 else " the old", "label": bool(index % 2)}
        found.append(
            {"prompt": prompt}
            | (rated if kind == "rated" else {"chosen": f" {right}", "rejected": f" old {wrong}"})
        )
    return found


def write(folder, kind, count=60):
    (path := folder / f"{kind}.jsonl").write_text("\n".join(map(json.dumps, records(kind, count))))
    return path


def _against_trl(folder, kind):
    """Two examples, for which TRL crosses the same prompts and answers."""
    tokenizer, base = (
        AutoTokenizer.from_pretrained(folder / "base"),
        AutoModelForCausalLM.from_pretrained(folder / "base"),
    )
    examples = Source.open(write(folder, kind, 2), DataConfig()).encode(tokenizer)
    (world,), batches, reference = local_worlds(1), Batches(examples, 2), copy.deepcopy(base)
    objective = objective_for(examples, 0.3, world)
    objective.prepare(fast_step(copy.deepcopy(base)).model, batches, 0, 1)
    # Towards all answers, so that KTO's reference point is above zero.
    optimizer = torch.optim.SGD(base.parameters(), 0.5)
    for _ in range(3):
        ids = torch.tensor(examples[0].ids.tolist() + examples[1].ids.tolist())[None]
        base(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    ours, sizes, begin = fast_step(copy.deepcopy(base)).model.train(), [], Stream.__init__
    Stream.__init__ = lambda stream, *args: begin(stream, *args) or sizes.append((stream.size, stream.length))
    (loss,) = objective.losses(ours, objective.batch(batches, 0))

    config, kind_of_trainer = (DPOConfig, DPOTrainer) if kind == "pairs" else (KTOConfig, KTOTrainer)
    options = {"beta": 0.3, "bf16": False, "per_device_train_batch_size": 2, "gradient_checkpointing": False}
    trainer = kind_of_trainer(
        base, reference, config(str(folder), use_cpu=True, **options),
        train_dataset=datasets.Dataset.from_list(records(kind, 2)), processing_class=tokenizer,
    )  # fmt: skip
    theirs = trainer.compute_loss(base.train(), next(iter(trainer.get_train_dataloader())))
    gradients = [
        torch.cat([g.view(-1) for g in torch.autograd.grad(y, m.parameters())])
        for y, m in ((loss, ours), (theirs, base))
    ]
    return (
        loss.item(),
        theirs.item(),
        gradients,
        sizes,
        trainer._metrics["train"].get("kl"),
        examples[0].prompt_length + examples[1].prompt_length,
    )


@pytest.mark.parametrize("kind", ["pairs", "rated"])
def test_the_loss_and_its_gradient_are_trl_s(tmp_path, kind):
    write_model(tmp_path / "base")
    ((ours, theirs, gradients, sizes, kl, prompts),) = run_ranks(1, _against_trl, tmp_path, kind)
    assert (
        ours == pytest.approx(theirs, abs=1e-5) and abs(ours - {"pairs": 0.6931, "rated": 0.5}[kind]) > 1e-3
    )
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)
    if kind == "pairs":
        assert sizes[-1][0] <= sizes[-1][1] - prompts  # each prompt runs once
    else:
        assert kl[0] > 0.1


@pytest.mark.parametrize("kind", ["pairs", "rated"])
def test_any_sharding_learns_the_same_and_a_resume_gives_the_same_bits(tmp_path, kind):
    base = write_model(tmp_path / "base", attention_dropout=0.1)
    common = {
        "model": base,
        "data": write(tmp_path, kind),
        "eval_data": write(tmp_path / "base", kind, 20),
        "lr": 0.002,
    }
    common |= {
        "max_steps": 20,
        "clients": 2,
        "batch_size": 4,
        "save_every": 7,
        "eps": 1e-5,
        "adapter_rank": 2,
    }
    whole, resumed, sharded = (tmp_path / name for name in ("whole", "resumed", "sharded"))
    (text,) = train(2, common | {"output": whole})
    shutil.copytree(whole / "checkpoints", resumed / "checkpoints")
    train(2, common | {"output": resumed, "resume": True})
    mixed = {"shards": 2, "sharding": ["zero", "fsdp2"], "batch_size": 1, "gradient_accumulation_steps": 2}
    train(4, common | mixed | {"output": sharded})
    assert distance(whole, resumed) == 0 and distance(whole, sharded) < 1e-3

    own, start = summary(whole), {"pairs": 0.693147, "rated": 0.5}[kind]
    assert own["eval_before"] == pytest.approx(
        {"loss": start, "preference_accuracy": 0.5, "margin": 0, "examples": 20}
    )
    assert metrics(whole)[0]["loss"] == pytest.approx(start, abs=1e-5)
    assert (
        own["eval"]["preference_accuracy"] > 0.9
        and own["eval"]["margin"] > 0.05
        and "preference accuracy" in text
    )
    assert (
        "reference scores" in own["phase_seconds"] and own["eval_copies"] == [20, 20] and "too kind" in text
    )
    score = ["eval", "--model", whole / "model", "--data", common["eval_data"]]
    refused, scored, report = typed(score, [*score, "--reference", base], ["report", whole])
    assert "--reference" in refused.text and report.code == 0
    assert json.loads(scored.text.splitlines()[-1]) == pytest.approx(own["eval"], abs=1e-5)


def test_a_bad_answer_becomes_less_likely_at_a_tenth_of_the_rates(tmp_path):
    base, data = write_model(tmp_path / "base"), write(tmp_path, "rated")
    common = {"model": base, "data": data, "clients": 1}
    train(
        1,
        common | {"output": tmp_path / "kto"},
        common | {"output": tmp_path / "sft", "ignore": "label", "max_steps": 3},
    )
    rates = [json.loads((tmp_path / name / "run_config.json").read_text()) for name in ("kto", "sft")]
    assert all(rates[0][name] == pytest.approx(rates[1][name] / 10) for name in ("lr", "adapter_lr"))
    bad = Source.open(data, DataConfig()).encode(AutoTokenizer.from_pretrained(base))[0]
    ids = torch.tensor(bad.ids.tolist())[None]
    before, after = (
        AutoModelForCausalLM.from_pretrained(folder)(
            ids, labels=ids.masked_fill(~torch.tensor(bad.supervised), -100)
        ).loss
        for folder in (base, tmp_path / "kto/model")
    )
    assert after > before
