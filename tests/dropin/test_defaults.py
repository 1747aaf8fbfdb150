"""What the user did not set is the same through every entry point, and what they did set stands."""

import json

import deepspeed
import pytest
import torch
from datasets import Dataset
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, SubsetRandomSampler
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

import deca_ds
from tests.ranks import run_ranks
from tests.training.runs import command, flags, metrics, write_model, write_topics

STEPS, SIZES = 20, (10, 30)
AUTO = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_clipping": "auto",
    "zero_optimization": {"stage": 2},
    "optimizer": {"type": "DECA", "params": {"lr": "auto", "betas": "auto"}},
}
BARE = {"zero_optimization": {"stage": 0}, "train_micro_batch_size_per_gpu": 8, "optimizer": {"type": "DECA"}}


def described(optimizer, rates):
    config = optimizer.config
    settings = {"lr": config.lr, "betas": list(config.betas), "max_grad_norm": config.max_grad_norm}
    settings |= {"adapter_rank": config.adapter_rank, "adapter_lr": config.adapter_lr}
    return settings | {"signal": config.signal, "share": optimizer.weigh(None), "rates": rates}


def rates_of_steps():
    rates = []
    register_optimizer_step_post_hook(lambda optimizer, *_: rates.append(optimizer.lr))
    return rates


def through_each(folder):
    world, found, rates = deca_ds.init_distributed(2, timeout=120), {}, rates_of_steps()
    rows = [{"input_ids": [2, 3, 4], "labels": [2, 3, 4]}] * SIZES[world.client]

    def fresh():
        rates.clear()
        return AutoModelForCausalLM.from_pretrained(folder / "model")

    def loop(model, step):
        shared = [{name: torch.tensor(ids) for name, ids in rows[0].items()}] * sum(SIZES)
        loader = DataLoader(shared, 2, sampler=SubsetRandomSampler(range(len(rows))))
        while len(rates) < STEPS:
            for batch in loader:
                if len(rates) < STEPS:
                    step(model(**batch).loss)

    optimizer = deca_ds.DECA(model := fresh(), total_steps=STEPS)
    loop(model, lambda loss: (loss.backward(), optimizer.step()))
    found["DECA"] = described(optimizer, list(rates))
    config = BARE | {"optimizer": {"type": "DECA", "params": {"total_steps": STEPS}}}
    engine = deepspeed.initialize(model=fresh(), config=config)[0]
    loop(engine, lambda loss: (engine.backward(loss), engine.step()))
    found["deepspeed"] = described(engine.optimizer.deca, list(rates))

    common = {"max_steps": STEPS, "save_steps": 11, "disable_tqdm": True, "dataloader_pin_memory": False}

    def trained(name, resume=None, own=False, **options):
        model, args = fresh(), TrainingArguments(str(folder / name), **common | options)
        optimizer = deca_ds.DECA(model) if own else None
        trainer = Trainer(model, args, train_dataset=rows, optimizers=(optimizer, None))
        trainer.train(resume)
        found[name] = described(optimizer or trainer.deepspeed.optimizer.deca, list(rates))

    trained("object", own=True)
    trained("object, clipped", own=True, max_grad_norm=0.5)
    trained("auto", deepspeed=AUTO)
    trained("bare", deepspeed=BARE)
    trained("resumed", str(folder / "auto/checkpoint-11"), deepspeed=AUTO)
    typed = json.loads('{"learning_rate": 5e-5, "adam_beta1": 0.9, "max_grad_norm": 1.0}')
    trained("typed", deepspeed=AUTO, **typed)
    trained("typed, bare", deepspeed=BARE, **typed)
    args = SFTConfig(str(folder / "trl"), deepspeed=AUTO, bf16=False, **common)
    tokenizer = AutoTokenizer.from_pretrained(folder / "model")
    trainer = SFTTrainer(fresh(), args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    trainer.train()
    found["TRL"] = described(trainer.deepspeed.optimizer.deca, list(rates))
    return found


def through_train(folder):
    files = [write_topics(folder / f"{size}.csv", size, 0) for size in SIZES]
    run = {
        "model": folder / "model",
        "data": files,
        "eval_data": files[0],
        "max_steps": STEPS,
        "save_every": STEPS,
    }
    outcome = command(flags(**run, transport="local", output=folder / "train"))
    assert outcome.code == 0, outcome.text
    (manifest,) = folder.glob(f"train/checkpoints/client-1/step-{STEPS:08d}-*/rank-0.json")
    kept = json.loads(manifest.read_text())["content"]["identity"]
    settings = {
        name: kept[name] for name in ("lr", "betas", "max_grad_norm", "signal", "adapter_rank", "adapter_lr")
    }
    return settings | {
        "share": kept["client_weight"],
        "rates": [row["lr"] for row in metrics(folder / "train")],
    }


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("defaults")
    (write_model(folder / "model") / "generation_config.json").unlink()  # Trainer could not save it
    return run_ranks(2, through_each, folder)[1] | {"train": run_ranks(1, through_train, folder)[0]}


@pytest.mark.parametrize("way", ["DECA", "deepspeed", "object", "auto", "bare", "TRL"])
def test_every_entry_point_has_the_defaults_of_train(found, way):
    wanted = {"betas": [0.5, 0.999], "max_grad_norm": 0, "signal": "exact", "share": 1.5, "adapter_rank": 16}
    wanted |= {name: found["train"][name] for name in ("lr", "adapter_lr")}
    assert found["train"].items() >= wanted.items() and found[way].items() >= wanted.items()
    # The first step of each of the three visits is in the warm-up, which transformers counts from 0 and we from 1.
    late = () if way in ("DECA", "deepspeed") else (0, 6, 13)
    expected = [rate / (1 + (step in late)) for step, rate in enumerate(found["train"]["rates"])]
    assert found[way]["rates"] == pytest.approx(expected)


def test_a_resumed_trainer_has_them_too(found):
    assert found["resumed"] == found["auto"] | {"rates": found["auto"]["rates"][11:]}


@pytest.mark.parametrize("way", ["typed", "typed, bare"])
def test_an_argument_that_the_user_typed_stands_though_it_equals_trainers_default(found, way):
    assert found[way].items() >= {"lr": 5e-5, "betas": [0.9, 0.999], "max_grad_norm": 1}.items()


def test_trainers_clipping_applies_to_the_sum_under_an_optimizer_object_too(found):
    assert found["object, clipped"]["max_grad_norm"] == 0.5
