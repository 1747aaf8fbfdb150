"""The sum over all clients, between neighbours only.

Each chunk is added up towards the root of a spanning tree, and its total is passed back down. So a client sends
2(N-1)/N numbers for each element in the mean, and all get the root's bits. Chunks take turns among the shallowest
trees, which on a ring or a complete graph is a reduce-scatter and an all-gather.

All clients go through the same numbered hops, and send a neighbour one message in each. That is the one order
of transfers that NCCL needs.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from deca_ds.algorithm.topology import Topology
from deca_ds.exchange.mixer import chunk_size
from deca_ds.transport.base import Peer, Pending, Stamp, Transport

#: Elements that a message should have, to be worth its fixed cost.
SMALLEST_CHUNK = 2**16


class Chunk(NamedTuple):
    part: int
    place: slice
    #: Whether it holds the sum of all clients, or still that of a subtree.
    complete: bool


class Hop(NamedTuple):
    sends: dict[Peer, list[Chunk]]
    receives: dict[Peer, list[Chunk]]


def plan_hops(
    topology: Topology, client: int, parts: Iterable[tuple[int, Mapping[int, int]]], nccl: bool = False
) -> list[Hop]:
    """Those in which this rank takes part. Each part is a size, and the rank that holds it in each neighbour."""
    hops: dict[int, Hop] = defaultdict(lambda: Hop(defaultdict(list), defaultdict(list)))
    trees, height = topology.trees, topology.trees[0].height
    for part, (size, holders) in enumerate(parts):
        # Enough chunks to keep all links busy, with every tree or one behind the other in one tree.
        count = max(
            -(-size // chunk_size(topology, nccl)),
            min(size // SMALLEST_CHUNK, max(len(trees), 2 * height)),
            1,
        )
        for index in range(count):
            place = slice(size * index // count, size * (index + 1) // count)
            tree, top = trees[index % len(trees)], index // len(trees) * min(len(trees), 2 * height) + height
            depth, parent = tree.depths[client], tree.parent(client)
            for child in tree.children(client):
                peer = Peer(child, holders[child])
                hops[top - depth - 1].receives[peer].append(Chunk(part, place, False))
                hops[top + depth].sends[peer].append(Chunk(part, place, True))
            if parent is not None:
                peer = Peer(parent, holders[parent])
                hops[top - depth].sends[peer].append(Chunk(part, place, False))
                hops[top + depth - 1].receives[peer].append(Chunk(part, place, True))
    return [hops[number] for number in sorted(hops)]


def length(chunks: Iterable[Chunk]) -> int:
    return sum(chunk.place.stop - chunk.place.start for chunk in chunks)


def add_up(
    transport: Transport, hops: Sequence[Hop], parts: Sequence[Tensor], stamp: Stamp, dtype: torch.dtype
) -> None:
    """In place. Messages are in `dtype`, and each client adds in that of `parts`."""

    def views(chunks: list[Chunk]) -> list[Tensor]:
        return [parts[chunk.part][chunk.place] for chunk in chunks]

    def pack(chunks: list[Chunk]) -> Tensor:
        pieces = [view.to(dtype) for view in views(chunks)]
        for chunk, view, piece in zip(chunks, views(chunks), pieces, strict=True):
            if chunk.complete and piece.dtype != view.dtype:
                view.copy_(piece)  # the root, too, keeps what the others get
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def ask() -> Iterator[tuple[Hop, dict[Peer, Tensor], Pending | None]]:
        for hop in hops:
            inbox = {
                peer: parts[0].new_empty(length(chunks), dtype=dtype) for peer, chunks in hop.receives.items()
            }
            yield hop, inbox, transport.post(stamp, {}, inbox) if inbox and not transport.ordered else None

    # Asking for a message and hearing that one has arrived each cost a trip, so one is early and the other late.
    sending: deque[Pending] = deque()
    for current, _ in pairwise(chain(ask(), [None])):
        assert current is not None
        hop, inbox, asked = current
        outbox = {peer: pack(chunks) for peer, chunks in hop.sends.items()}
        sending.append(transport.post(stamp, outbox, {} if asked else inbox))
        if inbox:
            (asked or sending[-1]).wait()
        for peer, chunks in sorted(hop.receives.items()):
            pieces = inbox.pop(peer).split([length([chunk]) for chunk in chunks])
            for chunk, view, piece in zip(chunks, views(chunks), pieces, strict=True):
                (view.copy_ if chunk.complete else view.add_)(piece)
        if len(sending) > 2:
            sending.popleft().wait()
    for pending in sending:
        pending.wait()
