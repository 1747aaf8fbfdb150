"""What the optimizer tells the forward pass of its model, without either importing the other."""

from collections.abc import Callable, Collection
from typing import Any

from torch import nn


class ModelStatus:
    """One per model. Parameters go by their names in `model.named_parameters()`, tied ones by their first."""

    def __init__(self, trainable: frozenset[str] | None = None) -> None:
        #: What the user left trainable, for as long as an optimizer has frozen part of it.
        self.trainable = trainable
        #: The DECA optimizer that trains the model.
        self.optimizer: Any = None
        #: Parameters of the active block; None until a DECA optimizer takes the model.
        self.active: frozenset[str] | None = None
        #: Set by a forward pass that reads weights only within their modules, so that gossip may overlap it.
        self.overlaps = False
        #: The fast step's CUDA graphs, which last as long as the optimizer.
        self.replays: Any = None
        #: During a private pass of several units, where the fast step notes each unit's gradients.
        self.book: Any = None
        #: Called with the names of the parameters that the optimizer has just written.
        self.listeners: list[Callable[[Collection[str]], None]] = []

    def changed(self, names: Collection[str]) -> None:
        for listener in self.listeners:
            listener(names)

    def forget_optimizer(self) -> None:
        self.trainable = self.optimizer = self.active = self.replays = None

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model belongs to no optimizer, but must not pass for one that the user froze.
        return ModelStatus, (self.trainable,)


def status_of(model: nn.Module) -> ModelStatus:
    found: ModelStatus = vars(model).setdefault("_deca_status", ModelStatus())
    return found
