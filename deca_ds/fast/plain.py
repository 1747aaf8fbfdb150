"""The stock forward, for models and calls that the fast step does not reproduce."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from deca_ds.fast.batch import IGNORED, Batch
from deca_ds.fast.stream import upload


def in_rows(
    batch: Batch, inputs: dict[str, Any], device: torch.device
) -> tuple[dict[str, Any], NDArray[np.bool_]]:
    """The inputs on `device` with a row for each example, and which of their places hold a token."""
    inputs = {
        name: x.to(device, non_blocking=x.is_cpu) if isinstance(x, Tensor) else x
        for name, x in inputs.items()
    }
    if not batch.packed:
        return inputs, batch.real
    lengths = np.array([len(example.tokens) for example in batch.examples])
    kept = np.arange(lengths.max()) < lengths[:, None]
    sources, places = (upload(np.flatnonzero(mask), device) for mask in (batch.real, kept))
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    for name in inputs.keys() & {"input_ids", "labels", "position_ids", "token_type_ids", "attention_mask"}:
        padded = inputs[name].new_full((kept.size,), IGNORED if name == "labels" else 0)
        if name == "position_ids":
            padded += torch.arange(kept.size, device=device) % kept.shape[1]
        padded[places] = inputs[name].expand(batch.real.shape).flatten()[sources]
        inputs[name] = padded.view(kept.shape)
    return {name: x for name, x in inputs.items() if name not in PACKING_HINTS}, kept


def plain_step(
    forward: Callable[..., Any], batch: Batch, inputs: dict[str, Any], per_example: bool, device: torch.device
) -> Any:
    """Call `forward`. Packed examples get a row each, since not every model keeps them apart otherwise."""
    inputs, kept = in_rows(batch, inputs, device)
    output = forward(**inputs)
    if per_example:
        rows = zip(output.logits, inputs["labels"], strict=True)
        output.loss = torch.stack([F.cross_entropy(x[:-1].float(), y[1:], reduction="sum") for x, y in rows])
    elif batch.packed and not torch.is_grad_enabled():
        logits = output.logits.new_zeros((*batch.real.shape, output.logits.shape[-1]))
        logits[torch.from_numpy(batch.real)] = output.logits[torch.from_numpy(kept)]
        output.logits = logits
    return output


#: What flattening collators add to say again what `position_ids` say.
PACKING_HINTS = frozenset({"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"})
