"""Tiny models, batches, and the stock computation that the fast step must equal."""

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB = 61
SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 3, "vocab_size": VOCAB}
GATED = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
WINDOWS = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
CONFIGS = {
    "llama": ("llama", GATED),
    "llama-bias": ("llama", GATED | {"attention_bias": True, "mlp_bias": True, "sliding_window": 3}),
    "qwen2": ("qwen2", GATED),
    "qwen2-window": ("qwen2", GATED | WINDOWS),
    "qwen3": ("qwen3", GATED),
    "mistral": ("mistral", GATED | {"sliding_window": 5}),
    "gemma": ("gemma", GATED),
    "phi": ("phi", {"intermediate_size": 48, "qk_layernorm": True}),
    "gpt2": (
        "gpt2",
        {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0, "scale_attn_by_inverse_layer_idx": True},
    ),
    "neox": ("gpt_neox", {"intermediate_size": 48}),
    "neox-serial": ("gpt_neox", {"intermediate_size": 48, "use_parallel_residual": False}),
    "gemma2": (
        "gemma2",
        GATED | {"sliding_window": 6, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    ),
    "gemma3": ("gemma3_text", GATED | {"sliding_window": 4, "sliding_window_pattern": 2}),
    "mixtral": ("mixtral", GATED | {"num_local_experts": 4}),
    "phi3": ("phi3", {"intermediate_size": 48}),
    "lfm2": ("lfm2", GATED | {"layer_types": ["conv", "full_attention", "conv"]}),
    "doge": ("doge", GATED),
}
#: Those that run their own layers. The last two need a row for each example, and Doge shows it only in its trial.
OWN = ("gemma2", "gemma3", "mixtral", "phi3", "lfm2", "doge")


def build(name="llama", tied=False, **changes):
    kind, settings = CONFIGS[name]
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    config = AutoConfig.for_model(kind, **SIZES | tokens | settings | changes, tie_word_embeddings=tied)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).train()
    with torch.no_grad():  # zero biases and unit norms would hide mistakes
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def draw(lengths=(9, 3, 14, 7), seed=0, shared=2):
    """(ids, labels) pairs that begin alike, with labels on the second half."""
    generator = torch.Generator().manual_seed(seed)
    examples = []
    for length in lengths:
        ids = torch.randint(VOCAB, (length,), generator=generator)
        ids[:shared] = 5
        examples.append((ids, ids.masked_fill(torch.arange(length) < max(1, length // 2), -100)))
    return examples


def flat(examples):
    ids, labels = (torch.cat(part)[None] for part in zip(*examples, strict=True))
    positions = torch.cat([torch.arange(len(ids)) for ids, _ in examples])[None]
    return {"input_ids": ids, "labels": labels, "position_ids": positions}


def padded(examples, side="right"):
    def pad(rows, value):
        return torch.nn.utils.rnn.pad_sequence(list(rows), True, value, side)

    ids, labels = zip(*examples, strict=True)
    return {
        "input_ids": pad(ids, 0),
        "labels": pad(labels, -100),
        "attention_mask": pad(map(torch.ones_like, ids), 0),
    }


def stock_losses(model, examples):
    """The summed loss of each example, each run alone through the model's own class."""
    losses = []
    for ids, labels in examples:
        logits = type(model).forward(model, input_ids=ids[None].to(model.device)).logits[0, :-1]
        losses.append(F.cross_entropy(logits.float(), labels[1:].to(model.device), reduction="sum"))
    return torch.stack(losses)


def stock_loss(model, examples):
    return stock_losses(model, examples).sum() / max(1, sum(int((y[1:] != -100).sum()) for _, y in examples))


def spy(hook):
    """Pass a hook off as the package's own, so that it watches the fast step instead of turning it off."""
    hook.__module__ = "deca_ds.spy"
    return hook


def blocks(model):
    """Names of the parameters of each layer, and of each module outside the layers."""
    found = {}
    for name, _ in model.named_parameters():
        parts = name.split(".")
        found.setdefault(tuple(parts[:3] if parts[2:] and parts[2].isdigit() else parts[:-1]), []).append(
            name
        )
    return list(found.values())


def train_only(model, names):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in names)


def outcome(model, loss):
    """The loss and the gradients, which it clears."""
    loss.backward()
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found | {"loss": loss.detach()}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=3e-6, rtol=1e-4)
