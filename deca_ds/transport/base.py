"""The contract between the exchanges and whatever carries its bytes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from deca_ds.errors import LinkError

#: What a transfer is for: gossip of weights, the two ways of the closing average, a site's catching up, gossip
#: of gradients, or a sum.
GOSSIP, UP, DOWN, FETCH, TRACK, SUM = range(6)


class Peer(NamedTuple):
    """One rank: its client, and its place among that client's ranks."""

    client: int
    shard: int


class Stamp(NamedTuple):
    """Says what a message is. The receiver refuses one whose stamp is not the stamp it expects."""

    epoch: int  # of the membership
    block: int
    step: int
    phase: int


class Missed(LinkError):
    """From a transport that outlives a lost neighbour. The post's transfers with all other peers are complete."""

    def __init__(self, causes: Mapping[Peer, BaseException]) -> None:
        super().__init__("; ".join(map(str, causes.values())))
        self.peers = set(causes)


class Pending(Protocol):
    def wait(self) -> None:
        """Return once later work on this thread or stream sees the result; raise what went wrong."""


class Transport(ABC):
    """Moves contiguous 1-D tensors between ranks of different clients, in order between each pair."""

    me: Peer
    #: Number of ranks of each client.
    shards: tuple[int, ...]
    #: Bytes that `post` has sent from this rank, stamps included.
    sent_bytes: int
    #: Whether posts, jobs and the client's collectives all run in the order of their calls, one at a time. A
    #: receive then cannot be posted ahead of a send that it depends on.
    ordered = False

    @abstractmethod
    def gather(self, value: Any) -> dict[Peer, Any]:
        """Share a small JSON value among all ranks of this launch. For start-up, saving and scores only."""

    def gather_clients(self, value: Any) -> list[Any]:
        """The `value` of each client's first rank in this launch, in order."""
        return [answer for peer, answer in sorted(self.gather(value).items()) if peer.shard == 0]

    def survey(self, question: str, value: Any) -> list[Any]:
        """The `value` of each client's first rank, in this launch or not. Before training, once a `question`."""
        return self.gather_clients(value)

    @abstractmethod
    def connect(self, peers: Iterable[Peer]) -> None:
        """Open links. Every rank calls this at the same point, and each of its `peers` lists it in turn."""

    @abstractmethod
    def post(self, stamp: Stamp, sends: Mapping[Peer, Tensor], receives: Mapping[Peer, Tensor]) -> Pending:
        """Start the transfers and return. The tensors belong to the transport until `wait` returns."""

    @abstractmethod
    def background(self, job: Callable[[], None]) -> Pending:
        """Run `job`, which posts and waits, beside the caller's compute. One job at a time."""

    @abstractmethod
    def close(self) -> None:
        """Release the links."""
