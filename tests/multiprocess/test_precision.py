"""16-bit weights, loss scaling, offload and split embeddings, on 2 clients of 2 ranks."""

import functools

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

from tests import reference, toys
from tests.ranks import run_ranks
from tests.reference import distance

pytestmark = pytest.mark.parametrize("rule", ["exact", "tracking"])
BF16 = {"bf16": {"enabled": True}}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
# The table's 23 rows of 7 go into three blocks; the layers stay whole.
SPLIT = {"blocks": [["table"]], "max_block_size": 56}
SLOW = {"lr": 1e-3, "inner_steps": 4}


def _only_table(model):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name == "table.weight")
    return model


def _run(rule):
    world, common = toys.start(2), {"signal": rule, "topology": {"matrix": reference.one_way(2)}}
    found = {}
    for sharding in (2, 3, "fsdp2"):
        split = toys.Client(_only_table(toys.toy()), sharding, **common, **SPLIT)
        found["split", sharding] = split.train(11).weights()
        half = toys.Client(toys.toy(dtype=torch.bfloat16), sharding, config=BF16, **common, **SLOW)
        half.train(3)
        masters = half.optimizer.state_dict()["slices"]
        found["master", sharding] = {key: value.clone() for key, value in masters.items() if key[:2] == "x/"}
        found["bf16", sharding] = half.train(13).weights()
    for stage in (2, 3):
        zero = OFFLOAD if stage == 3 else {"offload_optimizer": {"device": "cpu"}}
        found["offload", stage] = (
            toys.Client(toys.toy(), stage, config={"zero_optimization": zero}, **common).train(14).weights()
        )
        found["fp16", stage] = _overflow(world, stage, common)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    found["policy"] = (
        toys.Client(toys.shard(toys.toy(), mp_policy=policy), "plain", **common).train(12).weights()
    )
    return found


def _overflow(world, stage, common):
    from deepspeed.accelerator import get_accelerator

    # DeepSpeed asks for native fp16, which most CPUs lack; torch computes it correctly all the same.
    get_accelerator().is_fp16_supported = lambda: True
    config = {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}}
    client = toys.Client(toys.toy(), stage, config=config, **common)
    client.train(12, loss_scale=lambda step: 1e9 if (world.client, world.shard, step) == (1, 0, 4) else 1)
    return client.weights(), client.engine.skipped_steps, client.engine.optimizer.cur_scale


@functools.cache
def results(rule):
    return run_ranks(4, _run, rule)


def moved(weights, start):
    return torch.cat(
        [(weights[name].float() - p.detach().float()).flatten() for name, p in start.named_parameters()]
    )


@pytest.mark.parametrize("sharding", [2, 3, "fsdp2"])
def test_an_embedding_split_by_interleaved_rows_follows_the_reference(rule, sharding):
    blocks = toys.blocks(toys.toy(), table_parts=3)[:3]
    options = {"steps": 11, "inner_steps": 3, "lr": 1e-2, "eps": 1e-6, "rule": rule}
    expected = reference.train(toys.toy(), toys.loss_of, blocks, reference.one_way(2), **options)
    for rank, found in enumerate(results(rule)):
        assert distance(found["split", sharding], expected[rank // 2]) < 1e-5


@pytest.mark.parametrize("stage", [2, 3])
def test_offload_follows_the_reference(rule, stage):
    expected = toys.expected(toys.toy(), 2, 14, graph=reference.one_way, rule=rule)
    for rank, found in enumerate(results(rule)):
        assert distance(found["offload", stage], expected[rank // 2]) < 1e-5


@pytest.mark.parametrize("sharding", [2, 3, "fsdp2"])
def test_bf16_follows_a_bf16_reference(rule, sharding):
    start = toys.toy(dtype=torch.bfloat16)
    options = {"rule": rule, "graph": reference.one_way, "settings": toys.SETTINGS | SLOW}
    # Within a block the master weights move by steps that bf16 could not hold.
    master = torch.cat([piece for found in results(rule)[:2] for piece in found["master", sharding].values()])
    wanted = toys.expected(start, 2, 3, **options)[0]["table.weight"].flatten()
    assert (master - wanted).abs().median() < 1e-5
    assert (master - wanted).abs().mean() < 0.02 * (wanted - start.table.weight.flatten()).abs().mean()
    # After a round, clients agree to the bit, within the rounding of the reference's weights.
    final, wanted = results(rule)[0]["bf16", sharding], toys.expected(start, 2, 16, **options)[0]
    assert distance(final, results(rule)[3]["bf16", sharding]) == 0
    close = torch.cat([torch.isclose(final[n].float(), wanted[n], 2**-7, 2e-4).flatten() for n in final])
    assert close.float().mean() > 0.97
    assert torch.cosine_similarity(moved(final, start), moved(wanted, start), dim=0) > 0.8


@pytest.mark.parametrize("stage", [2, 3])
def test_an_fp16_overflow_on_one_rank_skips_only_that_clients_step(rule, stage):
    assert [found["fp16", stage][1:] for found in results(rule)] == [(0, 256), (0, 256), (1, 128), (1, 128)]
    weights, start = results(rule)[0]["fp16", stage][0], toys.toy()
    assert distance(weights, results(rule)[2]["fp16", stage][0]) == 0
    undisturbed = toys.expected(start, 2, 12, graph=reference.one_way, rule=rule)[0]
    assert torch.cosine_similarity(moved(weights, start), moved(undisturbed, start), dim=0) > 0.95


def test_fsdp2s_bf16_policy_trains_every_block(rule):
    start = toys.toy()
    expected = toys.expected(start, 2, 12, graph=reference.one_way, rule=rule)[0]
    assert (
        torch.cosine_similarity(moved(results(rule)[0]["policy"], start), moved(expected, start), dim=0)
        > 0.98
    )
