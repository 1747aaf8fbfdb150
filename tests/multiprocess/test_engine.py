"""DeepSpeed's habits under DECA: checkpoints, saved models, schedulers, monitors and refusals."""

import functools
import json
import tempfile
from pathlib import Path

import deepspeed
import pytest
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

import deca_ds
from tests import reference, toys
from tests.ranks import run_ranks
from tests.reference import distance

APART = {"topology": {"matrix": reference.one_way(2)}}
TRACKING = {"signal": "tracking"}
CONFIGS = sorted((Path(__file__).parents[2] / "ds_configs").glob("*.json"))
SCHEDULED = {
    "scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 12, "warmup_num_steps": 2}},
    "zero_optimization": {"stage3_gather_16bit_weights_on_model_save": True},
}
RESUMED = [(stage, TRACKING, False) for stage in range(4)] + [
    (0, {"overlap": True}, False),
    (3, {}, True),
    (0, {"preset": "paper"}, False),
    (3, {"preset": "paper"}, True),
    (2, {"compression": "int4", "closing_compression": "int8", "overlap": True}, True),
    (3, toys.THRIFTY | {"inner_steps": 4}, True),
]
REFUSED = {
    "zero_quantized_gradients": {"zero_optimization": {"zero_quantized_gradients": True}},
    "offload_optimizer.device": {"zero_optimization": {"offload_optimizer": {"device": "nvme"}}},
    "did you mean 'gradient_clipping'": {"gradient_cliping": 1.0},
    "did you mean 'inner_steps'": {"optimizer": {"type": "DECA", "params": {"iner_steps": 3}}},
    "torch_autocast": {"torch_autocast": {"enabled": True}},
    "max_grad_norm": {"optimizer": {"type": "DECA", "params": {"max_grad_norm": 2}}, "gradient_clipping": 1},
}


def _resume(folder, stage, settings, bf16):
    def fresh():
        config = SCHEDULED | {"bf16": {"enabled": bf16}}
        return toys.Client(toys.toy(tied=True), stage, config=config, **APART, **settings)

    plain = fresh().train(11).weights()
    saver = fresh().train(5)
    own = saver.weights()
    saver.engine.save_checkpoint(folder, client_state={"note": 7})
    saver.engine.save_16bit_model(folder)
    loader = fresh().train(1)
    _, client_state = loader.engine.load_checkpoint(folder)
    assert client_state["note"] == 7
    return {
        "plain": plain,
        "own": own,
        "saver": saver.train(6).weights(),
        "loader": loader.train(6).weights(),
    }


def _refusal(action):
    try:
        action()
    except deca_ds.DecaError as error:
        return str(error)
    return ""


def _from_file(path):
    auto = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1, "gradient_clipping": 1.0}
    config = json.loads(path.read_text()) | {"bf16": {"enabled": False}}
    config |= {key: value for key, value in auto.items() if config[key] == "auto"}
    config["optimizer"]["params"]["lr"] = 1e-2
    engine = deepspeed.initialize(model=toys.toy(), config=config)[0]
    losses = []
    for _ in range(3):
        losses.append(engine(toys.batch(0, 0)))
        engine.backward(losses[-1])
        engine.step()
    return losses[0].item() - losses[-1].item()


def _run(root):
    world = toys.start(2)
    found = {index: _resume(f"{root}/{index}", *case) for index, case in enumerate(RESUMED)}
    for name, config in REFUSED.items():
        # Only client 1 is at fault.
        mine = config if world.client else {}
        found[name] = _refusal(lambda mine=mine: toys.engine(toys.toy(), 2, {}, config=mine))
    found["lr"] = _refusal(lambda: toys.engine(toys.toy(), 2, {"lr": 1e-3 * (1 + world.client)}))
    altered = toys.toy()
    altered.body[1].up.bias.data[-1] += 1e-6 * world.client
    found["weights"] = _refusal(lambda: toys.Client(altered, 3).train(1))
    frozen = toys.toy()
    frozen.out.requires_grad_(world.client == 0)
    found["frozen"] = _refusal(lambda: toys.Client(frozen, 1))
    found["configs"] = {path.name: _from_file(path) for path in CONFIGS}

    monitor = {
        "csv_monitor": {"enabled": True, "output_path": f"{root}/log{world.client}", "job_name": "run"}
    }
    client, found["rates"] = toys.Client(toys.toy(), 1, config=SCHEDULED | monitor, inner_steps=None), []
    for _ in range(12):
        found["rates"].append(client.train(1).optimizer.lr)
    client.engine(toys.batch(0, 0)).backward()
    client.engine.step()
    found["torch style"] = client.optimizer.grad_norm.item(), client.engine.get_global_grad_norm().item()

    stock = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "SGD", "params": {"lr": 0.1}}}
    engine = deepspeed.initialize(model=toys.toy(), config=stock)[0]
    found["stock"] = type(engine).__name__, type(engine.optimizer).__name__
    deepspeed.__version_minor__ = 99
    found["version"] = _refusal(lambda: toys.engine(toys.toy(), 2, {}))
    return found


@functools.cache
def run():
    folder = tempfile.TemporaryDirectory()
    return folder, run_ranks(4, _run, folder.name)


@pytest.mark.parametrize("case", range(len(RESUMED)), ids=[str(case) for case in RESUMED])
def test_saving_disturbs_nothing_and_resuming_in_the_middle_of_a_block_is_bit_exact(case):
    for found in run()[1]:
        assert distance(found[case]["saver"], found[case]["plain"]) == 0
        assert distance(found[case]["loader"], found[case]["plain"]) == 0


@pytest.mark.parametrize("case", range(5))
@pytest.mark.parametrize("client_folder", ["", "client-1"])
def test_saved_weights_are_the_clients_average(case, client_folder):
    root, found = run()
    own = [found[0][case]["own"], found[2][case]["own"]]
    assert (distance(*own) > 1e-4) == (RESUMED[case][1] == TRACKING)
    wanted = reference.average(own)
    wanted["out.weight"] = wanted["table.weight"]
    folder = Path(root.name, str(case), client_folder)
    assert distance(torch.load(folder / "pytorch_model.bin"), wanted) < 1e-6
    assert distance(get_fp32_state_dict_from_zero_checkpoint(folder), wanted) < 1e-6


@pytest.mark.parametrize("name", REFUSED)
def test_an_option_that_cannot_be_honoured_is_refused_by_name_on_every_rank(name):
    assert all(name in found[name] for found in run()[1])


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("lr", "lr (0.001 against 0.002)"),
        ("weights", "starting weights: body.1.up.bias."),
        ("frozen", "out.weight"),
        ("version", "install 'deepspeed>=0.20.4,<0.21.0'"),
    ],
)
def test_every_rank_learns_what_is_wrong(case, words):
    assert all(words in found[case] for found in run()[1])


@pytest.mark.parametrize("name", [path.name for path in CONFIGS])
def test_each_shipped_config_trains(name):
    assert run()[1][0]["configs"][name] > 0


def test_each_block_follows_the_whole_decaying_schedule():
    rates = run()[1][0]["rates"]
    assert rates == rates[:3] * 4
    assert rates[0] > rates[1] > rates[2] > 0


def test_monitors_and_plain_backward_work():
    root, found = run()
    assert len(Path(root.name, "log0/run/Train_Samples_train_loss.csv").read_text().splitlines()) > 12
    assert found[0]["torch style"][0] == found[0]["torch style"][1] > 0


def test_other_optimizers_get_the_stock_engine():
    assert run()[1][0]["stock"] == ("DeepSpeedEngine", "SGD")
