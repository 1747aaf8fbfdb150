"""Lean forms of linear layers and norms, and the decoder layers that are written out, over the rows of a stream."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from deca_ds.adapters.adapter import adapter_of
from deca_ds.fast import forward_override, int8, ops
from deca_ds.fast.attention import Angles, attend
from deca_ds.fast.stream import Stream, current_stream


class Context(NamedTuple):
    stream: Stream
    #: Cosines and signed sines of each row, if the model has rotary positions.
    angles: Angles
    #: The only rows whose output is needed; None for all.
    wanted: Tensor | None = None

    def keep(self, x: Tensor) -> Tensor:
        return x if self.wanted is None else x.index_select(0, self.wanted)

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, dropout: float, window: int | None = None
    ) -> Tensor:
        dropout = dropout if module.training else 0.0
        output = attend(self.stream, q, k, v, self.angles, module.scaling, window, dropout)
        return self.keep(output.flatten(1))


def _linear(module: Any, x: Tensor) -> Tensor:
    if x.ndim != 2:
        return _linear(module, x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)
    x, weight, bias = ops.autocast(x, module.weight, module.bias)
    adapter = adapter_of(module)
    factors = (adapter.a.to(x), adapter.b.to(x)) if adapter else (None, None)
    note = partial(stream.book.note, module) if (stream := current_stream.get()) and stream.book else None
    return ops.Linear.apply(
        x, weight, bias, *factors, isinstance(module, Conv1D), int8.weight_of(module), note
    )


def _rms_norm(module: Any, x: Tensor) -> Tensor:
    if x.is_cuda and x.dtype == module.weight.dtype:  # what F.rms_norm calls, less autocast's turn to fp32
        return torch._fused_rms_norm(x, x.shape[-1:], module.weight, module.variance_epsilon)[0]
    return ops.RMSNorm.apply(x, module.weight, 0.0, module.variance_epsilon)


def _gemma_norm(module: Any, x: Tensor) -> Tensor:
    return ops.RMSNorm.apply(x, module.weight, 1.0, module.eps)


def lean_form(module: nn.Module) -> Callable[[Any, Tensor], Tensor] | None:
    """The same function, fused or saving less. Any other leaf, such as PEFT's, runs as it is."""
    kind: Any = type(module)
    if kind.forward in (nn.Linear.forward, Conv1D.forward):
        return _linear
    return _lean_norm(kind) if kind.__name__.endswith("RMSNorm") else None


@cache
def _lean_norm(kind: type) -> Callable[[Any, Tensor], Tensor] | None:
    """Most families have a word-for-word copy of Llama's norm or of Gemma's."""

    def code(kind: type) -> list[Any]:
        found = (getattr(getattr(kind, name, None), "__code__", None) for name in ("forward", "_norm"))
        return [x and (x.co_code, x.co_names, x.co_consts) for x in found]

    for family, form in (("llama", _rms_norm), ("gemma", _gemma_norm)):
        source = import_module(f"transformers.models.{family}.modeling_{family}")
        if code(kind) == code(getattr(source, f"{family.title()}RMSNorm")):
            return form
    return None


def leaf(module: nn.Module, x: Tensor) -> Tensor:
    return module(x, via=lean_form(module)) if forward_override.is_installed(module) else module(x)


def llama(layer: Any, x: Tensor, context: Context) -> Tensor:
    attended = layer.self_attn(leaf(layer.input_layernorm, x), via=partial(_llama_attention, context=context))
    x = context.keep(x) + attended
    return x + layer.mlp(leaf(layer.post_attention_layernorm, x), via=_gated_mlp)


def _llama_attention(module: Any, x: Tensor, context: Context) -> Tensor:
    q, k, v = _separate_heads(module, x)
    if hasattr(module, "q_norm"):
        q, k = leaf(module.q_norm, q), leaf(module.k_norm, k)
    # Qwen sets a window for each layer, Mistral one for all, and the others heed none.
    shared = module.config.sliding_window if module.config.model_type == "mistral" else None
    window = getattr(module, "sliding_window", shared)
    return leaf(module.o_proj, context.attend(module, q, k, v, module.attention_dropout, window))


def _separate_heads(module: Any, x: Tensor) -> list[Tensor]:
    projections = (module.q_proj, module.k_proj, module.v_proj)
    return [leaf(projection, x).unflatten(1, (-1, module.head_dim)) for projection in projections]


def _gated_mlp(module: Any, x: Tensor) -> Tensor:
    gate, up = leaf(module.gate_proj, x), leaf(module.up_proj, x)
    gated = ops.SwiGLU.apply(gate, up) if module.config.hidden_act == "silu" else module.act_fn(gate) * up
    return leaf(module.down_proj, gated)


def phi(layer: Any, x: Tensor, context: Context) -> Tensor:
    normed = layer.input_layernorm(x)
    attended = layer.resid_dropout(layer.self_attn(normed, via=partial(_phi_attention, context=context)))
    return attended + layer.resid_dropout(layer.mlp(context.keep(normed), via=_phi_mlp)) + context.keep(x)


def _phi_attention(module: Any, x: Tensor, context: Context) -> Tensor:
    q, k, v = _separate_heads(module, x)
    if module.qk_layernorm:
        q, k = module.q_layernorm(q), module.k_layernorm(k)
    return leaf(module.dense, context.attend(module, q, k, v, module.attention_dropout))


def _phi_mlp(module: Any, x: Tensor) -> Tensor:
    return leaf(module.fc2, module.activation_fn(leaf(module.fc1, x)))


def gpt2(layer: Any, x: Tensor, context: Context) -> Tensor:
    x = context.keep(x) + layer.attn(layer.ln_1(x), via=partial(_gpt2_attention, context=context))
    return x + layer.mlp(layer.ln_2(x), via=_gpt2_mlp)


def _gpt2_attention(module: Any, x: Tensor, context: Context) -> Tensor:
    q, k, v = leaf(module.c_attn, x).unflatten(1, (3, -1, module.head_dim)).unbind(1)
    return module.resid_dropout(leaf(module.c_proj, context.attend(module, q, k, v, module.attn_dropout.p)))


def _gpt2_mlp(module: Any, x: Tensor) -> Tensor:
    return module.dropout(leaf(module.c_proj, module.act(leaf(module.c_fc, x))))


def neox(layer: Any, x: Tensor, context: Context) -> Tensor:
    attended = layer.attention(layer.input_layernorm(x), via=partial(_neox_attention, context=context))
    x = context.keep(x)
    mixed = x + layer.post_attention_dropout(attended)
    normed = layer.post_attention_layernorm(x if layer.use_parallel_residual else mixed)
    return mixed + layer.post_mlp_dropout(layer.mlp(normed, via=_neox_mlp))


def _neox_attention(module: Any, x: Tensor, context: Context) -> Tensor:
    q, k, v = leaf(module.query_key_value, x).unflatten(1, (-1, 3, module.head_size)).unbind(2)
    return leaf(module.dense, context.attend(module, q, k, v, module.attention_dropout))


def _neox_mlp(module: Any, x: Tensor) -> Tensor:
    return leaf(module.dense_4h_to_h, module.act(leaf(module.dense_h_to_4h, x)))
