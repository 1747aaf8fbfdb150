"""Freezing the blocks that wait, and noticing what the user freezes or unfreezes meanwhile."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from deca_ds import patches
from deca_ds.errors import ConfigError
from deca_ds.sharding.base import Shards

#: By the id of each parameter that an optimizer trains, whether the user still wants that.
_WANTED: dict[int, bool] = {}


def noting_flag(stock: Any) -> property:
    def assign(parameter: Tensor, requires_grad: bool) -> None:
        noting_call(stock.__set__, parameter, requires_grad)

    return property(stock.__get__, assign)


def noting_call(stock: patches.Original, parameter: Tensor, requires_grad: bool = True) -> Any:
    if id(parameter) in _WANTED:
        _WANTED[id(parameter)] = requires_grad
    return stock(parameter, requires_grad)


class Freezer:
    def __init__(self, shards: Shards) -> None:
        patches.apply(patches.FREEZING)
        self._shards = shards
        #: What the user left trainable.
        self.trainable = frozenset(name for name, p in shards.parameters.items() if p.requires_grad)
        self._ids = {name: id(shards.parameters[name]) for name in self.trainable}

    def train_only(self, names: Collection[str]) -> None:
        self._shards.train_only(names)
        _WANTED.update(dict.fromkeys(self._ids.values(), True))

    @contextmanager
    def thawed(self) -> Iterator[None]:
        """Inside, `requires_grad` says what the user left trainable."""
        waiting = [p for name in self.trainable if not (p := self._shards.parameters[name]).requires_grad]
        for parameter in waiting:
            Tensor.requires_grad_(parameter, True)
        try:
            yield
        finally:
            for parameter in waiting:
                Tensor.requires_grad_(parameter, False)

    def check(self) -> None:
        if changed := self._wanted() ^ self.trainable:
            name = next(filter(changed.__contains__, self._shards.parameters))
            raise ConfigError(
                f"{name} was {'frozen' if name in self.trainable else 'unfrozen'} after DECA had cut "
                "the model into blocks. Call the optimizer's finish(), then freeze or unfreeze, and make a new one"
            )

    def release(self) -> None:
        self._shards.train_only(self._wanted())
        for key in self._ids.values():
            del _WANTED[key]

    def _wanted(self) -> set[str]:
        return {
            name
            for name, parameter in self._shards.parameters.items()
            if (_WANTED[self._ids[name]] if name in self._ids else parameter.requires_grad)
        }
