"""All that a rule knows of the other clients."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from torch import Tensor


class Exchange(ABC):
    """For one step. Every client makes the same calls, on buffers that are laid out as the block's.

    The block's weights travel in fp32, and any other buffer as precisely as gradients do, or as 'compression' says.
    """

    #: How many clients take part, and how much this one counts beside their mean.
    clients: int
    weight: float

    @abstractmethod
    def sum(self, values: Tensor, tally: Tensor | None = None) -> None:
        """Replace `values`, and the few numbers of a `tally`, by their sums: the same bits on all clients."""

    @abstractmethod
    def pulls(self, values: Tensor, every: int = 1) -> Iterator[tuple[slice, Tensor]]:
        """Chunk by chunk, the sum over neighbours j of w[i][j] * (values[j] - values[i]).

        Only at every `every`-th inner step, and not before a closing average, which gives much the same without it.
        """

    def mix(self, values: Tensor, every: int = 1, moved: Tensor | None = None) -> bool:
        """values[i] = sum over j of w[i][j] * values[j], with the change in `moved`. Returns whether it was due."""
        due = False
        for at, pull in self.pulls(values, every):
            values[at] += pull
            if moved is not None:
                moved[at] = pull
            due = True
        return due


class Wrapper(Exchange):
    """Adds something to another exchange's sum."""

    def __init__(self, inner: Exchange) -> None:
        self.inner, self.clients, self.weight = inner, inner.clients, inner.weight

    def pulls(self, values: Tensor, every: int = 1) -> Iterator[tuple[slice, Tensor]]:
        return self.inner.pulls(values, every)
