"""Under every sharding, and with gossip in flight, DECA reaches the same weights by the fast step as by the stock."""

import deepspeed
import pytest
import torch
from torch.distributed.fsdp import fully_shard

import deca_ds
from deca_ds.integrations.startup import prepare_deepspeed
from deca_ds.model_status import status_of
from deca_ds.sharding import gathering
from deca_ds.world import join
from tests.fast.models import build, draw, flat, padded, spy
from tests.ranks import run_ranks

# A wide epsilon keeps Adam from magnifying round-off where the gradient is next to zero.
SETTINGS = {"lr": 1e-2, "eps": 3e-2, "inner_steps": 3, "layers_per_block": 1, "adapter_rank": 0}
ZERO3 = {"stage": 3, "stage3_param_persistence_threshold": 40}
#: The sharding, the model, whether its head is tied, activation checkpointing, and the adapters' rank.
CASES = [
    ("zero3", "llama", True, False, 0),
    ("zero3", "llama", False, True, 2),
    ("zero3 by layers", "gpt2", True, False, 2),
    ("zero3 by layers", "llama", False, True, 0),
    ("fsdp2", "llama", True, True, 2),
    ("fsdp2", "neox", False, False, 0),
    ("fsdp2 prefetching", "llama", False, False, 0),
    ("fsdp2 root only", "llama", False, False, 0),
    ("zero3", "gemma3", True, True, 2),
    ("zero3", "doge", False, False, 2),
    ("fsdp2", "mixtral", False, True, 2),
    ("fsdp2", "doge", True, False, 2),
    ("replicated", "llama", False, False, 0),
]


def examples_for(world, step):
    """Shard 0 always meets its examples again. Shard 1 often meets new ones, and at times has no label."""
    fresh = world.shard * (step % 4 == 1) * step
    examples = draw((7, 4, 9), seed=100 * fresh + 2 * world.client + world.shard)
    if world.shard == 1 and step % 5 == 3:
        return [(ids, torch.full_like(labels, -100)) for ids, labels in examples]
    return examples


def train(world, fast, sharding, name, tied, checkpointing, rank):
    settings = SETTINGS | {"adapter_rank": rank} | ({"adapter_lr": 1e-2} if rank else {})
    # Tied cases compare the gather of large weights with torch's own.
    gathering.LARGE = 0 if fast and tied else 1 << 20
    model = runner = build(name, tied)
    if checkpointing and fast:
        model.activation_checkpointing_enable()
    if fast and tied:
        deca_ds.fast_step(model)
    if sharding.startswith("zero3"):
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": dict(ZERO3)}
        if "layers" in sharding:
            config["zero_optimization"]["leaf_module"] = {"classes": ["GPT2Block", "LlamaDecoderLayer"]}
        config["optimizer"] = {"type": "DECA", "params": settings}
        runner = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    else:
        if sharding.startswith("fsdp2"):
            layers = [] if "root" in sharding else list(model.base_model.layers)
            for module in (*layers, model):
                fully_shard(module)
            if "prefetching" in sharding:
                layers[1].set_modules_to_forward_prefetch(layers[2:])
        deca_ds.DECA(model, **settings)
    optimizer, losses = status_of(model).optimizer, []
    cache = deca_ds.fast_step(model).cache if fast else None
    for step in range(3 * len(optimizer.blocks) + 9):
        batch = (flat if fast else padded)(examples_for(world, step))
        if step == 10 and world.shard == 1:  # one rank alone needs the stock forward
            batch["output_hidden_states"] = True
        loss = runner(**batch, num_items_in_batch=10, use_cache=False).loss
        losses.append(loss.detach())
        if sharding.startswith("zero3"):
            runner.backward(loss)
            runner.step()
        else:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    optimizer.finish()
    weights = {name: optimizer.shards.read(name).clone() for name in optimizer.shards.parameters}
    return weights | {"losses": torch.stack(losses)}, cache and cache.hits


def every_case():
    world = join(clients=2)
    prepare_deepspeed()
    return {case: (train(world, True, *case), train(world, False, *case)[0]) for case in CASES}


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(4, every_case)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_sharded_clients_train_as_with_the_stock_forward(ranks, case):
    for rank in ranks:
        (actual, hits), expected = rank[case]
        torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)
        assert hits == 0 if case[-1] else hits >= 6
    assert case[-1] or ranks[0][case][0][1] != ranks[1][case][0][1]


def test_simulated_clients_train_as_with_the_stock_forward():
    def run(model, world, fast):
        cache = deca_ds.fast_step(model).cache if fast else None
        optimizer = deca_ds.DECA(model, world=world, **SETTINGS)
        for step in range(3 * len(optimizer.blocks) + 9):
            model(**padded(examples_for(world, step))).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        optimizer.finish()
        assert not fast or cache.hits >= 6
        return {name: value.clone() for name, value in model.state_dict().items()}

    actual, expected = (
        deca_ds.simulate(build(), 3, lambda *args, fast=fast: run(*args, fast)) for fast in (True, False)
    )
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


def test_the_frozen_prefix_runs_while_gossip_is_in_flight():
    def run(model, world):
        deca_ds.fast_step(model, cache_bytes=0)
        optimizer = deca_ds.DECA(model, world=world, **SETTINGS | {"blocks": [["model.layers.1"]]})
        events = []
        status_of(model).listeners.append(lambda _: events.append("stored"))
        for index, layer in enumerate(model.model.layers):
            layer.register_forward_hook(spy(lambda *_, index=index: events.append(index)))
        for step in range(2):
            model(**flat(examples_for(world, step))).loss.backward()
            optimizer.step()
        optimizer.finish()
        return events[:7]

    model = build().requires_grad_(False)
    model.model.layers[1].requires_grad_(True)
    assert deca_ds.simulate(model, 2, run) == [[0, 1, 2, 0, "stored", 1, 2]] * 2
