"""Attention within the examples of a stream, as an entry in transformers' registries of attention and of masks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from deca_ds.fast.attention import attend
from deca_ds.fast.stream import current_stream

NAME = "deca_stream"


class Unsupported(Exception):
    """Says what the model does that the fast step cannot give."""


class Mask:
    """Travels to attention in place of a mask's tensor."""

    def __init__(self, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> None:
        self.window = local_size
        reach = local_size or 2**62
        queries = torch.tensor([0, 1, 5, reach + 1, 2 * reach + 3] if local_size else [0, 1, 5])[:, None]
        keys = (queries - torch.tensor([-1, 0, 1, min(reach, 9) - 1, reach - 1, reach])).clamp(min=0)
        try:
            zero = queries.new_zeros(())
            self.causal = mask_function(zero, zero, queries, keys).equal(
                (keys <= queries) & (keys > queries - reach)
            )
        except (IndexError, RuntimeError):  # it looks at tensors of the batch
            self.causal = False


def _attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **more: Any,
) -> tuple[Tensor, None]:
    stream = current_stream.get()
    if not (isinstance(attention_mask, Mask) and attention_mask.causal):
        raise Unsupported("its attention has a mask that is neither causal nor a sliding window")
    if not stream or not all(x.shape[0] == 1 and x.shape[2] == stream.size for x in (q, k, v)):
        raise Unsupported("its attention is not among the tokens alone")
    for name in (name for name, x in more.items() if isinstance(x, Tensor) and name != "position_ids"):
        raise Unsupported(f"its attention takes '{name}'")
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    return attend(stream, q, k, v, None, scale, attention_mask.window, dropout, softcap, s_aux)[None], None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, Mask)
