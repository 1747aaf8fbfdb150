__lazy_modules__ = ["trl"]

import copy
import runpy
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import deca_ds
from deca_ds.cli.main import main
from tests.dropin.tiny import config, make_model, same, saved, unchanged
from tests.ranks import free_port, run_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A model folder, and a data file beside it."""
    folder = tmp_path_factory.mktemp("inputs")
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["<end>", *map(str, range(99))])}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)
    make_model().save_pretrained(folder)
    rows = (" ".join(map(str, range(start, start + 3 + start % 5))) for start in range(56))
    (folder / "data.csv").write_text("\n".join(["text", *rows]))
    return folder


def run_example(name, inputs, output):
    datasets.config.HF_DATASETS_CACHE = output / "cache"
    sys.argv = [name, f"--model={inputs}", f"--data={inputs / 'data.csv'}", f"--output={output}"]
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.mark.parametrize("name", sorted({path.name for path in EXAMPLES.glob("*.py")} - {"own_rule.py"}))
def test_an_example_trains_every_tensor_and_saves_one_model_for_each_client(name, inputs, tmp_path):
    run_ranks(4, run_example, name, inputs, tmp_path)
    assert unchanged(saved(tmp_path)) == []
    assert same(saved(tmp_path), saved(tmp_path / "client-1"))


def sft_with_and_without_the_fast_step(inputs, output):
    deca_ds.init_distributed(2, timeout=120)
    data = datasets.Dataset.from_dict({"text": (inputs / "data.csv").read_text().splitlines()[1:25]})
    results = []
    for fast in (False, True):
        model = make_model()
        options = {"per_device_train_batch_size": 2, "max_steps": 12, "bf16": False, "learning_rate": 1e-3}
        args = SFTConfig(str(output), deepspeed=config(3), eval_strategy="steps", eval_steps=5, **options)
        tokenizer = PreTrainedTokenizerFast.from_pretrained(inputs)
        trainer = SFTTrainer(model, args, train_dataset=data, eval_dataset=data, processing_class=tokenizer)
        step = deca_ds.fast_step(model) if fast else None
        trainer.train()
        weights = copy.deepcopy(trainer.accelerator.get_state_dict(trainer.deepspeed))
        results.append(
            (weights, [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry])
        )
    return results, step.cache.hits + step.cache.misses


def test_sft_trainer_takes_the_fast_step_and_learns_the_same(inputs, tmp_path):
    for (plain, fast), lookups in run_ranks(2, sft_with_and_without_the_fast_step, inputs, tmp_path):
        assert lookups > 0
        torch.testing.assert_close(fast, plain, atol=1e-4, rtol=0)


SCRIPT = """
import argparse, deepspeed, torch
from helper import make_model

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, required=True)
parser.add_argument("--seed")
args = deepspeed.add_config_arguments(parser).parse_args()
torch.distributed.init_process_group("gloo")
deepspeed.init_distributed()
model = make_model()
engine, _, loader, _ = deepspeed.initialize(args, model, training_data=list(torch.randn(18, 4)))
for batch in loader:
    engine.backward(engine(batch).square().mean())
    engine.step()
if args.local_rank == 0:
    torch.save(model.state_dict(), f"weights-{args.seed}.pt")
torch.distributed.destroy_process_group()
"""


def test_run_trains_an_unedited_script_under_the_launcher(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    # Unseeded: clients start from equal weights only because `run` seeds them.
    (tmp_path / "helper.py").write_text("from torch.nn import Linear\nmake_model = lambda: Linear(4, 4)")
    (tmp_path / "config.json").write_text(
        '{"train_batch_size": 2, "optimizer": {"type": "DECA", "params": {"lr": 0.01, "inner_steps": 20}}}'
    )
    launcher = f"deepspeed --num_gpus 2 --master_addr 127.0.0.1 --master_port {free_port()} --module deca_ds"
    command = f"{launcher} run script.py --deepspeed_config config.json --seed 7".split()
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    torch.manual_seed(0)
    before, after = torch.nn.Linear(4, 4).weight, torch.load(tmp_path / "weights-7.pt")["weight"]
    assert 0 < (after - before).abs().max() < 0.1


def test_run_names_a_missing_script(capsys):
    assert main(["run", "--clients", "2", "nowhere.py"]) == 1
    assert "there is no script nowhere.py" in capsys.readouterr().err


def dpo(inputs, output, stage, precompute):
    world = deca_ds.init_distributed(2)
    rows = [
        {"prompt": f"{i} {i + 1}", "chosen": f" {i + 2}", "rejected": " 0"}
        for i in range(8 + 8 * world.client)
    ]
    options = {"per_device_train_batch_size": 2, "num_train_epochs": 2, "learning_rate": 1e-2, "bf16": False}
    zero = config(stage, lr="auto") | {"gradient_clipping": "auto"}
    arguments = DPOConfig(
        str(output), deepspeed=zero, precompute_ref_log_probs=precompute, logging_steps=1, **options
    )
    trainer = DPOTrainer(str(inputs), args=arguments, train_dataset=datasets.Dataset.from_list(rows))
    trainer.train()
    trainer.save_model()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(("stage", "precompute"), [(2, False), (3, False), (2, True)])
def test_trl_s_dpo_trainer_on_two_clients(inputs, tmp_path, stage, precompute):
    for losses in run_ranks(2 + 2 * (stage == 3), dpo, inputs, tmp_path, stage, precompute):
        assert losses[0] == pytest.approx(0.6931, abs=1e-3) and losses[-1] < 0.68
    assert same(saved(tmp_path), saved(tmp_path / "client-1")) and not unchanged(saved(tmp_path))
