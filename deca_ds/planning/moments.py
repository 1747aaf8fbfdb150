"""The parts of a rank's memory, and what the host's allocator adds to them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

WEIGHTS, GATHERED, STATE, GRADIENT = "weights", "gathered weights", "block state", "gradient"
GOSSIP, ACTIVATIONS, LOGITS, CACHE = "gossip buffers", "activations", "logits", "prefix cache"
ADAPTERS, CHECKPOINT, RUNTIME = "adapters", "checkpoint copy", "runtime"
PARTS = (
    WEIGHTS,
    GATHERED,
    STATE,
    GRADIENT,
    ADAPTERS,
    GOSSIP,
    ACTIVATIONS,
    LOGITS,
    CACHE,
    CHECKPOINT,
    RUNTIME,
)

#: glibc gives a freed tensor of at least this many bytes back to the system. Smaller ones stay in its heap.
LARGE = 2**25


class Moment(NamedTuple):
    when: str
    parts: Counter[str]


class Stage(NamedTuple):
    """Moments that recur together, such as those of the steps on one block."""

    moments: list[Moment]
    #: The most bytes of each part that lie in tensors below `LARGE`. A part that is absent has no others.
    small: dict[str, int]


def with_heap(stages: Iterable[Stage]) -> Iterator[Moment]:
    """Each part keeps the heap that it has needed so far: the holes that one leaves seldom suit another."""
    heap: Counter[str] = Counter()
    for moments, small in stages:
        for moment in moments:
            heap |= _within(moment.parts, small)
        # The fullest first, so that it names the peak among moments that the heap makes equal.
        for when, parts in sorted(moments, key=lambda moment: -moment.parts.total()):
            yield Moment(when, parts - _within(parts, small) + heap)


def _within(parts: Counter[str], limits: dict[str, int]) -> Counter[str]:
    return Counter({name: min(size, limits.get(name, size)) for name, size in parts.items()})
