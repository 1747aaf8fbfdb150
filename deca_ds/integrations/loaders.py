"""The data loaders of a hand-written loop. Only the one that feeds the optimizer is lengthened."""

from collections.abc import Sized
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch.utils.data import DistributedSampler

from deca_ds.errors import DataError
from deca_ds.integrations.sampling import (
    ClientOrder,
    align,
    client_order,
    has_batch_order,
    nested,
    set_batch_order,
)
from deca_ds.optimizer import DECA
from deca_ds.patches import Original
from deca_ds.world import World

#: Batches in a step, where an engine states them. Counting them is fooled by loaders that read ahead.
ACCUMULATION: WeakKeyDictionary[DECA, int] = WeakKeyDictionary()


class _Pass(NamedTuple):
    loader: Any
    order: ClientOrder


class Loaders:
    """Nothing marks a loader as the training one, and meeting the other clients over any other could hang.

    So all are watched, and the one drawn from last before an optimizer step is the training loader.
    """

    def __init__(self, world: World) -> None:
        self.world = world
        #: By iterator, so that a pass is forgotten when its `for` loop ends.
        self._open: WeakKeyDictionary[Any, _Pass] = WeakKeyDictionary()
        self._training: ClientOrder | None = None
        self._per_step = 1

    def iterate(self, iterate: Original, loader: Any) -> Any:
        # A loader with persistent workers hands out its first iterator again.
        if not has_batch_order(loader) or getattr(loader, "_iterator", None) is not None:
            return iterate(loader)
        sampler = loader.batch_sampler
        order = next((link for link in nested(sampler) if isinstance(link, ClientOrder)), None)
        if order is None:
            order = client_order(sampler, self.world)
            set_batch_order(loader, order)
        try:
            iterator = iterate(loader)
        finally:
            set_batch_order(loader, sampler)
        self._open[iterator] = _Pass(loader, order)
        return iterator

    @property
    def found(self) -> bool:
        return self._training is not None

    def find_training_loader(self, optimizer: DECA) -> int | None:
        """At an optimizer's first step. Collective; returns the steps of an epoch if all clients use a loader."""
        latest, self._training = self._latest(), None
        if latest is not None:
            self._per_step = ACCUMULATION.get(optimizer) or latest._num_yielded or 1
        if not all(self.world.gather(latest is not None).values()):
            return None
        loader = self._adopt(latest)
        optimizer.weigh(_count_examples(loader, self._open[latest].order))
        return min(self.world.gather(len(loader) // self._per_step).values()) or 1

    def keep_aligned(self) -> None:
        """At later steps, for a script that builds a new loader for each epoch."""
        orders = [each.order for each in self._open.values()]
        if self.found and orders and self._training not in orders:
            self._adopt(self._latest())

    def _latest(self) -> Any:
        return max(self._open, key=lambda iterator: self._open[iterator].order.last_drawn, default=None)

    def _adopt(self, iterator: Any) -> Any:
        loader, order = self._open[iterator]
        self._training = order
        if not order.length:
            with self.world.together():
                align(order, self.world, self._per_step)
                if order.exhausted and order.length > len(order.inner):
                    raise DataError(
                        f"the training loader's {len(order.inner)} batches ran out before it could be matched to "
                        "the other clients'; pass it through deca_ds.keep_in_step(loader) before the loop"
                    )
            set_batch_order(loader, order)
        return loader


def _count_examples(loader: Any, order: ClientOrder) -> int | None:
    """Of the whole client. A sampler may draw from a part of the data, and a distributed one has a rank's share."""
    *_, sampler = nested(order)
    source = loader.dataset if sampler is order.inner or isinstance(sampler, DistributedSampler) else sampler
    return len(source) if isinstance(source, Sized) else None
