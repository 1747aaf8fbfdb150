"""Real processes with adapters, under every sharding, follow the plain reference and save plain weights."""

import functools

import pytest
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as consolidated
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import deca_ds
from tests import reference, toys
from tests.dropin import tiny
from tests.dropin.test_trainer import AUTO, make_trainer
from tests.ranks import run_ranks
from tests.reference import distance

SETTINGS = {"eps": 1e-4, "adapter_rank": 2, "adapter_lr": 3e-2, "max_grad_norm": 0.3}
SHARES, STEPS = [1.0, 3.0, 0.5], 17
LAUNCHES = {
    (2, 2): (("plain", 0), (1, 2), (3, 3), ("fsdp2", "fsdp2")),
    (1, 2, 3): ((3, "fsdp2", 2), ("plain", 3, "fsdp2")),
}


def model():
    toy = toys.toy()
    toy.body[2].up.weight.requires_grad_(False)
    return toy


def _sharded(shards, mixes):
    world, results = toys.start(clients=len(shards), shards=shards), {}
    for mix in mixes:
        own = SETTINGS | {"client_weight": SHARES[world.client]}
        client = toys.Client(model(), mix[world.client], accumulation=2, grouped=True, **own).train(STEPS - 4)
        with client.optimizer.agreed():  # which must leave no trace
            meanwhile = client.weights()
        if mix == ("fsdp2", "fsdp2"):
            whole = get_model_state_dict(client.model, options=StateDictOptions(full_state_dict=True))
            assert distance(whole, meanwhile) == 0
        client.train(4).optimizer.finish()
        results[mix] = client.weights()
    return results


@functools.cache
def sharded_run(shards):
    return run_ranks(sum(shards), _sharded, shards, LAUNCHES[shards])


@functools.cache
def expected(clients, without=None):
    toy, rates = model(), {"lr": 1e-2, "adapter_lr": 3e-2, "eps": 1e-4, "clip": 0.3, "rank": 2}
    blocks = [[name for name in block if toy.get_parameter(name).requires_grad] for block in toys.blocks(toy)]
    plan = {"steps": STEPS, "inner_steps": 3, "group_of": toys.group_of, "without": without}
    return reference.train_adapted(toy, toys.loss_of, blocks, SHARES[:clients], **rates, **plan)


@pytest.mark.parametrize(("shards", "mix"), [(s, mix) for s in LAUNCHES for mix in LAUNCHES[s]], ids=str)
def test_clients_end_on_the_same_bits_and_equal_the_reference(shards, mix):
    first, *others = (results[mix] for results in sharded_run(shards))
    assert distance(first, expected(len(shards))) < 2e-5
    assert all(distance(first, other) == 0 for other in others)
    assert first["body.2.up.weight"].equal(model().body[2].up.weight)


@pytest.mark.parametrize("line", reference.ADAPTER_LINES)
def test_every_line_matters_to_that_comparison(line):
    assert distance(sharded_run((2, 2))[0]["plain", 0], expected(2, line)) > 2e-4


def _resume(folder, stage):
    world = deca_ds.init_distributed(2, timeout=120)
    data, losses = tiny.make_data(32, seed=world.client), []
    for name, resume in (("whole", None), ("resumed", str(folder / "whole/checkpoint-5"))):
        config = tiny.config(stage, lr="auto", adapter_rank=2, adapter_lr=3e-2) | AUTO
        options = {"save_strategy": "steps", "save_steps": 5, "max_steps": 12, "bf16": True, "use_cpu": True}
        trainer = make_trainer(folder / name, data, deepspeed=config, **options)
        deca_ds.fast_step(trainer.model)
        losses.append(trainer.train(resume).training_loss)
        trainer.save_model()
    return losses


@pytest.mark.parametrize("stage", [2, 3])
def test_trainer_saves_plain_weights_and_resumes_bit_for_bit(tmp_path, stage):
    run_ranks(4, _resume, tmp_path, stage)
    whole, early = tiny.saved(tmp_path / "whole"), tiny.saved(tmp_path / "whole/checkpoint-5")
    assert whole.keys() == tiny.make_model().state_dict().keys()
    for other in ("whole/client-1", "resumed", "resumed/client-1"):
        assert tiny.same(whole, tiny.saved(tmp_path / other)), other
    # The last layer has not had its turn, and has learnt all the same.
    name, start = "model.layers.1.mlp.up_proj.weight", tiny.make_model().bfloat16().state_dict()
    assert early["lm_head.weight"].equal(start["lm_head.weight"]) and not early[name].equal(start[name])
    assert consolidated(str(tmp_path / "whole/checkpoint-5"))[name].equal(early[name].float())
