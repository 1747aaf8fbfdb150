"""The rows that the layers compute for a list of examples, and attention among them."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from deca_ds.fast.batch import Example, Indices

#: Examples share one padded attention call while they are at least this fraction of the longest.
_SIMILAR = 0.7
#: Below this length a further call costs more than the padding that it saves.
_SHORT = 48


def upload(values: Indices, device: torch.device) -> Tensor:
    """Copy to `device` without making the host wait."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class Stream:
    """One row for each token, with no padding. With `share`, a common prefix gets its rows once."""

    def __init__(self, examples: Sequence[Example], device: torch.device, share: bool) -> None:
        self.device = device
        #: For each example, the row of each of its tokens.
        self.rows: list[Indices] = [np.empty(0, np.int64)] * len(examples)
        fresh, self.size, before = [], 0, None
        # In lexicographic order, an example's longest shared prefix is the one shared with its predecessor.
        for index in sorted(range(len(examples)), key=lambda index: examples[index].tokens.tobytes()):
            tokens, shared = examples[index].tokens, np.empty(0, np.int64)
            if share and before is not None:
                shared = self.rows[before][: _common_length(tokens, examples[before].tokens)]
            fresh.append(tokens[len(shared) :])
            self.rows[index] = np.concatenate([shared, self.size + np.arange(len(fresh[-1]))])
            self.size, before = self.size + len(fresh[-1]), index
        self.ids, self.positions = upload(np.concatenate(fresh).T, device)

    def collect(self, states: Sequence[Tensor]) -> Tensor:
        """The rows, from one tensor for each example."""
        return torch.cat(list(states)).index_select(0, self._first_places(np.concatenate(self.rows)))

    def spread(self, hidden: Tensor) -> tuple[Tensor, ...]:
        """One tensor for each example, from the rows."""
        return hidden.index_select(0, self._flat).split([len(rows) for rows in self.rows])

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, dropout: float
    ) -> Tensor:
        """Causal attention within each example. All tensors are [rows, heads, head size]."""
        q, k = q.to(v.dtype), k.to(v.dtype)
        if not dropout and _has_flash(v):
            return self._attend_flash(q, k, v, scale, window)
        index, shapes, back = self._padded
        sizes = [count * length for count, length in shapes]
        outputs = []
        for shape, *parts in zip(
            shapes, *(x.index_select(0, index).split(sizes) for x in (q, k, v)), strict=True
        ):
            mask = None
            if window is not None and window < shape[1]:
                mask = (
                    torch.ones(shape[1], shape[1], dtype=torch.bool, device=self.device)
                    .tril()
                    .triu(1 - window)
                )
            query, key, value = (part.unflatten(0, shape).transpose(1, 2) for part in parts)
            output = F.scaled_dot_product_attention(
                query, key, value, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=True
            )
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, back)

    def _attend_flash(self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        bounds, longest, back = self._ragged
        # torch 2.11 takes no grouped heads here.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        q, k, v = (x.index_select(0, self._flat) for x in (q, k, v))
        reach = (-1 if window is None else window - 1, 0)
        output = varlen_attn(q, k, v, bounds, bounds, longest, longest, scale=scale, window_size=reach)
        assert isinstance(output, Tensor)
        return output.index_select(0, back)

    @cached_property
    def _flat(self) -> Tensor:
        return upload(np.concatenate(self.rows), self.device)

    @cached_property
    def _ragged(self) -> tuple[Tensor, int, Tensor]:
        lengths = [len(rows) for rows in self.rows]
        bounds = upload(np.cumsum([0, *lengths]), self.device).int()
        return bounds, max(lengths), self._first_places(np.concatenate(self.rows))

    @cached_property
    def _padded(self) -> tuple[Tensor, list[tuple[int, int]], Tensor]:
        """Examples grouped by length: the row at each place, the groups' shapes, and each row's place."""
        groups: list[list[Indices]] = []
        for rows in sorted(self.rows, key=len, reverse=True):
            if not groups or max(len(rows), _SHORT) < _SIMILAR * len(groups[-1][0]):
                groups.append([])
            groups[-1].append(rows)
        # Padding repeats an example's last row, so it is never a row's first place, and causality hides it.
        index = np.concatenate(
            [rows.take(np.arange(len(group[0])), mode="clip") for group in groups for rows in group]
        )
        shapes = [(len(group), len(group[0])) for group in groups]
        return upload(index, self.device), shapes, self._first_places(index)

    def _first_places(self, index: Indices) -> Tensor:
        return upload(np.unique(index, return_index=True)[1], self.device)


def _common_length(one: Indices, other: Indices) -> int:
    length = min(len(one), len(other))
    return int(np.flatnonzero((one[:length] != other[:length]).any(1)).min(initial=length))


def _has_flash(value: Tensor) -> bool:
    return (
        value.is_cuda
        and value.dtype != torch.float32
        and value.shape[-1] % 8 == 0
        and value.shape[-1] <= 128
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(value.device) >= (8, 0)
    )
