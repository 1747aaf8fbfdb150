"""In a private pass, the gradients of embeddings and norms, row by row. Linear layers and the head note their own."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from deca_ds.fast.forward_override import is_installed
from deca_ds.fast.layers import lean_form
from deca_ds.privacy.clipping import Book

#: Modules known to get each token once, and in order. An expert, for one, does not.
_ROWWISE = re.compile(
    r"(?!.*(expert|moe|per_layer)).*\b((q|k|v|o|qkv|out|gate|up|down|gate_up|c)_proj|c_attn|c_fc|fc[12]|query_key_value|"
    r"dense(_h_to_4h|_4h_to_h)?|\w*norm|ln_\w|embed_(tokens|in|out)|w[tp]e|lm_head)"
)


def are_rowwise(model: Any) -> bool:
    """Whether that goes for all that has parameters."""
    return all(
        _ROWWISE.fullmatch(name) and (_is_embedding(module) or _is_norm(module) or is_installed(module))
        for name, module in model.named_modules()
        if [*module.parameters(recurse=False)]
    )


@contextmanager
def watched(modules: Sequence[nn.Module], book: Book | None) -> Iterator[None]:
    """For one forward pass."""
    with ExitStack() as hooks:
        for module in modules if book else ():
            if book and (_is_embedding(module) or _is_norm(module)):
                hooks.enter_context(module.register_forward_hook(partial(_await_gradient, book)))
        yield


def _is_embedding(module: nn.Module) -> bool:
    """Gemma's multiplies its output by a constant."""
    return type(module) is nn.Embedding or type(module).__name__.endswith("ScaledWordEmbedding")


def _is_norm(module: nn.Module) -> bool:
    return type(module) is nn.LayerNorm or (
        type(module).__name__.endswith("RMSNorm") and bool(lean_form(module))
    )


def _await_gradient(book: Book, module: Any, args: tuple[Tensor], output: Tensor) -> None:
    trained = [name for name, parameter in module.named_parameters(recurse=False) if parameter.requires_grad]
    if trained and book.count and output.requires_grad:
        note = _note_embedding if _is_embedding(module) else _note_norm
        output.register_hook(partial(note, book, module, trained, args[0].detach()))


def _note_embedding(book: Book, module: Any, _: list[str], ids: Tensor, grad: Tensor) -> None:
    ids, grad = ids.reshape(-1), grad.reshape(-1, grad.shape[-1])
    grad = grad * module.embed_scale.to(grad) if hasattr(module, "embed_scale") else grad
    book.note(
        module,
        "weight",
        ids,
        grad if module.padding_idx is None else grad * (ids != module.padding_idx)[:, None],
    )


def _note_norm(book: Book, module: Any, trained: list[str], x: Tensor, grad: Tensor) -> None:
    """Norms of queries and keys also have an axis of heads, which may have been swapped with that of the tokens."""
    if isinstance(module, nn.LayerNorm):
        normed = F.layer_norm(x.float(), module.normalized_shape, eps=module.eps)
    else:
        normed = F.rms_norm(
            x.float(), x.shape[-1:], eps=getattr(module, "variance_epsilon", None) or module.eps
        )
    tokens = max((axis for axis in range(x.ndim - 1) if book.has_rows(x.shape[axis])), key=x.stride)
    for name in trained:
        rows = (grad * normed if name == "weight" else grad).movedim(tokens, 0)
        book.note(module, name, None, rows.reshape(len(rows), -1, x.shape[-1]).sum(1))
