"""A tiny model and data, and a record of what a run draws."""

import torch
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM

VOCABULARY = 256


def make_model(**changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **sizes | changes))


def make_data(count, seed=0):
    """An example's first token is its index."""
    rows = torch.randint(VOCABULARY, (count, 6), generator=torch.Generator().manual_seed(seed))
    rows[:, 0] = torch.arange(count)
    return [{"input_ids": row, "labels": row} for row in rows]


def record_batches(model):
    """The list to which each training batch is added."""
    batches = []

    def record(module, args, kwargs):
        if module.training:
            batches.append(kwargs["input_ids"].clone())

    model.register_forward_pre_hook(record, with_kwargs=True)
    return batches


def indices(batches):
    return [batch[:, 0].tolist() for batch in batches]


def config(stage=2, **params):
    return {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True},
        "optimizer": {"type": "DECA", "params": {"layers_per_block": 1} | params},
    }


def saved(folder):
    return load_file(folder / "model.safetensors")


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def unchanged(weights, **changes):
    start = make_model(**changes).state_dict()
    return [name for name in start if torch.equal(start[name], weights[name])]
