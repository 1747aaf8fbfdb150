"""What the optimizer tells the forward pass of its model, without either importing the other."""

from collections.abc import Callable, Collection

from torch import nn


class Watch:
    """One per model. Parameters go by their names in `model.named_parameters()`, tied ones by their first."""

    def __init__(self) -> None:
        #: Parameters of the active block; None until a DECA optimizer takes the model.
        self.active: frozenset[str] | None = None
        #: Waits for gossip in flight and writes its result. Cheap when there is none.
        self.settle: Callable[[], None] = _nothing
        #: Set by a forward pass that calls `settle` before it reads an active parameter.
        self.overlaps = False
        #: Called with the names of the parameters that the optimizer has just written.
        self.listeners: list[Callable[[Collection[str]], None]] = []

    def changed(self, names: Collection[str]) -> None:
        for listener in self.listeners:
            listener(names)

    def __reduce__(self) -> tuple[type["Watch"], tuple[()]]:
        # A copy of the model belongs to no optimizer.
        return Watch, ()


def watch(model: nn.Module) -> Watch:
    found: Watch = vars(model).setdefault("_deca_watch", Watch())
    return found


def _nothing() -> None:
    pass
