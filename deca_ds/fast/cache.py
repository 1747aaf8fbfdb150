"""Activations of examples seen before, at the depth up to which the model has stayed the same."""

from collections import OrderedDict
from collections.abc import Mapping
from hashlib import blake2b
from typing import NamedTuple

import torch
from torch import Tensor

from deca_ds.fast.batch import Example
from deca_ds.sharding.capacity import device_memory

#: Share of the device's memory that the cache may take when no budget is given.
DEFAULT_SHARE = 32
#: Charged for each entry beside its tensor, for the key and the Python objects.
_OVERHEAD = 512


class Entry(NamedTuple):
    #: Stages behind `state`: the embedding is the first, then each layer.
    depth: int
    state: Tensor


class PrefixCache:
    """A full cache gives up only entries less than half as deep as the newcomer.

    Training passes over its data in cycles, so dropping the least recently used entry would drop each one
    just before its next use.
    """

    def __init__(self, budget: int | None) -> None:
        self.budget = budget
        #: Bytes held now.
        self.bytes = 0
        #: Examples that resumed from an entry, and examples that found none.
        self.hits = self.misses = 0
        self._entries: OrderedDict[bytes, Entry] = OrderedDict()
        self._deepest = 0

    def get(self, example: Example, depth: int) -> Entry | None:
        """The example's entry, if it is no deeper than `depth`."""
        entry = self._entries.get(_key(example))
        if entry is None or entry.depth > depth:
            self.misses += 1
            return None
        self.hits += 1
        return entry

    def put(self, example: Example, depth: int, state: Tensor) -> None:
        self._admit(_key(example), depth, state)

    def state_dict(self) -> dict[str, Tensor]:
        """An entry has the round-off of the batch that computed it, so a bit-exact resume needs the entries."""
        entries = enumerate(self._entries.items())
        return {f"{age}:{entry.depth}:{key.hex()}": entry.state for age, (key, entry) in entries}

    def load_state_dict(self, saved: Mapping[str, Tensor], device: torch.device) -> None:
        self.invalidate()
        for name in sorted(saved, key=lambda name: int(name.partition(":")[0])):
            _, depth, key = name.split(":")
            self._admit(bytes.fromhex(key), int(depth), saved[name].to(device))

    def _admit(self, key: bytes, depth: int, state: Tensor) -> None:
        if self.budget is None:
            self.budget = device_memory(state.device, 1) // DEFAULT_SHARE
        size = state.nbytes + _OVERHEAD
        self._drop(key)
        # Blocks are visited in ascending order, so the oldest entry is the shallowest.
        while self._entries and self.bytes + size > self.budget:
            oldest, entry = next(iter(self._entries.items()))
            if 2 * entry.depth >= depth:
                break
            self._drop(oldest)
        if self.bytes + size <= self.budget:
            self._entries[key] = Entry(depth, state.clone())
            self.bytes += size
            self._deepest = max(self._deepest, depth)

    def invalidate(self, stage: int = 0) -> None:
        """Forget all that went through `stage`."""
        if stage < self._deepest:
            for key in [key for key, entry in self._entries.items() if entry.depth > stage]:
                self._drop(key)
            self._deepest = stage

    def _drop(self, key: bytes) -> None:
        if (entry := self._entries.pop(key, None)) is not None:
            self.bytes -= entry.state.nbytes + _OVERHEAD

    def __reduce__(self) -> tuple[type["PrefixCache"], tuple[int | None]]:
        return PrefixCache, (self.budget,)


def _key(example: Example) -> bytes:
    return blake2b(example.tokens.tobytes(), digest_size=16).digest()
