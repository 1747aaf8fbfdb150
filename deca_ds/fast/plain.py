"""The stock forward, for models and calls that the fast step does not reproduce."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from deca_ds.fast.batch import IGNORED, Batch


def plain_step(
    forward: Callable[..., Any], batch: Batch, inputs: dict[str, Any], per_example: bool, device: torch.device
) -> Any:
    """Call `forward`. Packed examples get a row each, since not every model keeps them apart otherwise."""
    inputs = {name: x.to(device) if isinstance(x, Tensor) else x for name, x in inputs.items()}
    if batch.packed:
        lengths = np.array([len(example.tokens) for example in batch.examples])
        kept = torch.from_numpy(np.arange(lengths.max()) < lengths[:, None]).to(device)
        real = torch.from_numpy(batch.real).to(device)
        for name in inputs.keys() & {"input_ids", "labels", "position_ids", "token_type_ids"}:
            padded = inputs[name].new_full(kept.shape, IGNORED if name == "labels" else 0)
            inputs[name] = padded.masked_scatter(kept, inputs[name].expand(real.shape)[real])
        inputs["attention_mask"] = kept.long()
        for name in PACKING_HINTS:
            inputs.pop(name, None)
    output = forward(**inputs)
    if per_example:
        rows = zip(output.logits, inputs["labels"], strict=True)
        output.loss = torch.stack([F.cross_entropy(x[:-1].float(), y[1:], reduction="sum") for x, y in rows])
    elif batch.packed and not torch.is_grad_enabled():
        logits = output.logits.new_zeros((*real.shape, output.logits.shape[-1]))
        logits[real] = output.logits[kept]
        output.logits = logits
    return output


#: What flattening collators add to say again what `position_ids` say.
PACKING_HINTS = frozenset({"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"})
