"""Real architectures at tiny sizes train under ZeRO-3 and FSDP2 as they do unsharded."""

import functools
import tempfile

import pytest
import torch
import transformers
from transformers import AutoConfig

import deca_ds
from deca_ds.algorithm.blocks import find_layers
from tests import toys
from tests.ranks import run_ranks
from tests.reference import distance

SMALL = {
    "vocab_size": 41,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "pad_token_id": 0,
}
GATED = SMALL | {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8}
CAUSAL = "AutoModelForCausalLM"
FAMILIES = {
    **dict.fromkeys(("llama", "qwen2", "qwen3", "mistral", "gemma"), (CAUSAL, GATED)),
    "phi": (CAUSAL, SMALL | {"intermediate_size": 24}),
    "gpt2": (CAUSAL, SMALL | {"n_positions": 8}),
    "gpt_neox": (CAUSAL, SMALL | {"intermediate_size": 24}),
    # Six tokens a rank choose two of sixteen experts each, so some get none.
    "mixtral": (CAUSAL, GATED | {"num_local_experts": 16, "num_experts_per_tok": 2}),
    "t5": (
        "AutoModelForSeq2SeqLM",
        SMALL | {"d_kv": 8, "d_ff": 24, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    ),
    "bert": (
        "AutoModelForSequenceClassification",
        SMALL | {"intermediate_size": 24, "max_position_embeddings": 8},
    ),
}
SETTINGS = {"lr": 1e-3, "eps": 1e-5, "inner_steps": 1, "layers_per_block": 1}


def build(family):
    kind, sizes = FAMILIES[family]
    torch.manual_seed(0)
    # Evaluation mode turns dropout off, so that runs can be compared.
    return getattr(transformers, kind).from_config(AutoConfig.for_model(family, **sizes)).eval()


def loss_of(model, family, client, step, rows=slice(None)):
    tokens = toys.batch(client, step).view(4, 3)[rows] + 1
    return model(input_ids=tokens, labels=tokens[:, 0] % 2 if family == "bert" else tokens).loss


def _train(family, model, sharding):
    world = deca_ds.current_world()
    if sharding == "fsdp2":
        toys.shard(model, [model.get_submodule(name) for name in find_layers(model)])
    engine = toys.engine(model, 3, SETTINGS) if sharding == 3 else None
    optimizer = engine.optimizer.deca if engine else deca_ds.DECA(model, **SETTINGS)
    for step in range(len(optimizer.blocks) + 1):
        loss = loss_of(
            engine or model, family, world.client, step, slice(2 * world.shard, 2 * world.shard + 2)
        )
        engine.backward(loss) if engine else loss.backward()
        (engine or optimizer).step()
    return {name: optimizer.shards.full(name).clone() for name in optimizer.shards.parameters}


def _run(folder):
    from transformers.integrations import HfDeepSpeedConfig

    toys.start(2)
    found = {(f, sharding): _train(f, build(f), sharding) for f in FAMILIES for sharding in (3, "fsdp2")}
    for sharding in (3, "fsdp2"):
        model = build("llama").train()
        model.activation_checkpointing_enable()
        found["checkpointed", sharding] = _train("llama", model, sharding)
    alive = HfDeepSpeedConfig({"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}})
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert alive.is_zero3() and all(parameter.numel() == 0 for parameter in model.parameters())
    found["zero.Init"] = _train("llama", model, 3)
    return found


@functools.cache
def results():
    with tempfile.TemporaryDirectory() as folder:
        build("llama").save_pretrained(folder)
        return run_ranks(4, _run, folder, timeout=500)[-1]


@functools.cache
def unsharded(family):
    def client(model, world):
        optimizer = deca_ds.DECA(model, world=world, **SETTINGS)
        for step in range(len(optimizer.blocks) + 1):
            loss_of(model, family, world.client, step).backward()
            optimizer.step()

    deca_ds.simulate(model := build(family), 2, client)
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("sharding", [3, "fsdp2"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_tensor_trains_as_it_does_unsharded(family, sharding):
    trained = results()[family, sharding]
    assert distance(trained, unsharded(family)) < 1e-5
    # A key's bias shifts all of a query's scores alike, so it has no gradient.
    still = [name for name, start in build(family).named_parameters() if torch.equal(trained[name], start)]
    assert all(name.endswith("key.bias") for name in still)


@pytest.mark.parametrize("case", ["zero.Init", ("checkpointed", 3), ("checkpointed", "fsdp2")], ids=str)
def test_loading_in_partitions_and_activation_checkpointing_change_nothing(case):
    assert distance(results()[case], unsharded("llama")) < 1e-5


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_still_stops_backward_at_the_active_block(reentrant):
    model, calls = build("llama").train(), []
    optimizer = deca_ds.DECA(model, **SETTINGS)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    for index, layer in enumerate(model.model.layers):
        layer.input_layernorm.register_forward_pre_hook(lambda *_, index=index: calls.append(index))
    for step, recomputed in enumerate([[1, 0], [1, 0], [1], []]):
        calls.clear()
        loss_of(model, "llama", 0, step).backward()
        optimizer.step()
        assert calls == [0, 1, *recomputed]
        assert optimizer.grad_norm > 0
