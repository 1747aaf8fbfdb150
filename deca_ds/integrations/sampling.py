"""Data orders under which clients draw different batches, and equally many of them."""

import logging
from collections import deque
from collections.abc import Iterator
from itertools import count, islice
from math import ceil
from typing import Any

from torch.utils.data import (
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from deca_ds.errors import ConfigError, DataError
from deca_ds.world import World, current_world

logger = logging.getLogger("deca_ds")

_CLOCK = count(1)
_END = object()


class ClientOrder:
    """A sampler's items, begun `offset` items in and repeated until there are `length` of them.

    Clients with the same data and seed so draw disjoint batches at each step, as data-parallel ranks do,
    whatever the sampler. Both numbers may grow in the middle of a pass.
    """

    def __init__(self, inner: Any, offset: int = 0) -> None:
        self.inner = inner
        self.offset = offset
        self.length = 0
        #: When an item was last drawn, comparable between orders.
        self.last_drawn = 0
        self.exhausted = False

    def __len__(self) -> int:
        return max(self.length, len(self.inner))

    def __iter__(self) -> Iterator[Any]:
        self.exhausted, drawn = False, 0
        items = self._one_pass()
        while True:
            before = drawn
            for item in items:
                self.last_drawn, drawn = next(_CLOCK), drawn + 1
                yield item
            if drawn >= self.length or drawn == before:
                break
            items = islice(self._one_pass(), self.length - drawn)
        self.exhausted = True

    def _one_pass(self) -> Iterator[Any]:
        items, postponed = iter(self.inner), deque[Any]()
        while True:
            postponed.extend(islice(items, max(0, self.offset - len(postponed))))
            if (item := next(items, _END)) is _END:
                break
            yield item
        yield from postponed

    def set_epoch(self, epoch: int) -> None:
        for sampler in nested(self.inner):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def __getattr__(self, name: str) -> Any:
        if name == "inner":  # while being unpickled
            raise AttributeError(name)
        return getattr(self.inner, name)


def nested(sampler: Any) -> Iterator[Any]:
    """A sampler and those that it draws from."""
    while sampler is not None:
        yield sampler
        links = (getattr(sampler, name, None) for name in ("inner", "batch_sampler", "sampler"))
        sampler = next((link for link in links if link is not None), None)


def shuffles(sampler: Any) -> bool:
    return any(
        isinstance(link, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
        or (isinstance(link, DistributedSampler) and link.shuffle)
        for link in nested(sampler)
    )


def client_order(sampler: Any, world: World) -> ClientOrder:
    """Needs no word from the other clients: where a shuffled pass begins is of no consequence to anyone."""
    if isinstance(sampler, ClientOrder):
        return sampler
    return ClientOrder(sampler, _own_start(sampler, world) if shuffles(sampler) else 0)


def align(order: ClientOrder, world: World, per_step: int = 1) -> None:
    """Make a pass take as many steps as the longest client's. Collective; a step draws `per_step` items."""
    own = len(order.inner)
    passes = {peer.client: tuple(size) for peer, size in world.gather([own, per_step]).items()}
    if empty := [client for client, (items, _) in passes.items() if not items]:
        raise DataError(
            f"client {empty[0]} has no training batch; give it more data, or a smaller batch size"
        )
    order.length = max(ceil(items * per_step / each) for items, each in passes.values())
    # A fixed order, such as a curriculum, is kept unless another client may hold the same data.
    if sum(items == own for items, _ in passes.values()) > 1:
        order.offset = _own_start(order.inner, world)
    if order.length > own and world.shard == 0:
        logger.warning(
            "Client %d goes through its data %.1f times an epoch, to keep step with the largest client.",
            world.client,
            order.length / own,
        )


def _own_start(sampler: Any, world: World) -> int:
    return len(sampler) * world.client // world.clients


def has_batch_order(loader: Any) -> bool:
    return not isinstance(loader.dataset, IterableDataset) and hasattr(loader.batch_sampler, "__len__")


def set_batch_order(loader: Any, order: Any) -> None:
    # accelerate's loaders wrap a plain one, and a plain one refuses assignment once it is built.
    vars(getattr(loader, "base_dataloader", loader))["batch_sampler"] = order


def keep_in_step(loader: Any, accumulation: int = 1) -> Any:
    """Give a training `DataLoader` this client's own order and the longest client's length, and return it.

    Every rank calls this. `accumulation` is the batches in a step, and matters if clients differ in that.
    """
    world = current_world()
    with world.together():
        if not has_batch_order(loader):
            raise ConfigError(
                "keep_in_step needs a DataLoader that batches a dataset with a length and indices"
            )
    order = client_order(loader.batch_sampler, world)
    align(order, world, accumulation)
    set_batch_order(loader, order)
    return loader


class ClientStream(IterableDataset[Any]):
    """A stream without end, of which each of `ways` clients takes its turn; turns rotate with every pass."""

    def __init__(self, dataset: Any, turn: int, ways: int) -> None:
        self.dataset, self.turn, self.ways = dataset, turn, ways

    def __iter__(self) -> Iterator[Any]:
        for epoch in count():
            if hasattr(self.dataset, "set_epoch"):
                self.dataset.set_epoch(epoch)
            index = -1
            for index, example in enumerate(self.dataset):
                if index % self.ways == (self.turn + epoch) % self.ways:
                    yield example
            if index < 0:
                return


def client_stream(dataset: Any, world: World) -> ClientStream:
    """Collective. Clients whose streams begin alike divide the stream; any other reads all of its own."""
    beginning = list(islice(dataset, 8))
    from datasets.fingerprint import Hasher  # not lazily, or on Python 3.12 `import deca_ds` would need it

    marks = {
        peer.client: mark
        for peer, mark in world.gather(Hasher.hash(beginning) if beginning else None).items()
        if peer.shard == 0
    }
    if empty := [client for client, mark in marks.items() if mark is None]:
        raise DataError(f"the training stream of client {empty[0]} is empty")
    alike = sorted(client for client, mark in marks.items() if mark == marks[world.client])
    return ClientStream(dataset, alike.index(world.client), len(alike))
