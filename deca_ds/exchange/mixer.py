"""Gossip on flat buffers: the pull of the neighbours, and a block's closing average."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, pairwise, starmap
from typing import NamedTuple

import torch
from torch import Tensor

from deca_ds.algorithm.tiles import screen
from deca_ds.algorithm.topology import Topology
from deca_ds.exchange.codec import GROUP, Codec, Coding
from deca_ds.sharding.base import Layout
from deca_ds.sharding.common_ranges import CommonRange
from deca_ds.transport.base import DOWN, UP, Missed, Peer, Pending, Stamp, Transport

#: Elements that one post may receive, from all neighbours together. Over NCCL, each post is a kernel for every
#: neighbour, and an 8B model's sum should take a few dozen.
CHUNK_BUDGET, NCCL_CHUNK_BUDGET = 2**22, 2**26


def chunk_size(topology: Topology, nccl: bool) -> int:
    """Elements in one message."""
    budget = NCCL_CHUNK_BUDGET if nccl else CHUNK_BUDGET
    return max(1, budget // max(1, topology.max_degree) // GROUP) * GROUP


class Mixer:
    """Works chunk by chunk with two posts in flight, so coding overlaps sending and buffers stay small.

    `layouts` and `shares` say, for each client, how it shards and how much it counts. With `even_gossip`, shares
    count in the closing average alone.
    """

    def __init__(
        self,
        transport: Transport,
        topology: Topology,
        layouts: Sequence[Layout],
        shares: Sequence[float],
        even_gossip: bool = False,
    ) -> None:
        self.transport = transport
        self.topology = topology
        self.layouts = layouts
        self.shares = shares
        self._even_gossip = even_gossip
        self.client = transport.me.client
        self._chunk = chunk_size(topology, transport.ordered)
        self._below = {child: self._share_of_subtree(child) for child in topology.children(self.client)}

    def connect(self, ranges: Iterable[CommonRange]) -> None:
        neighbours = self.topology.neighbours(self.client)
        peers = {self.peer(client, common) for common in ranges for client in neighbours}
        self.transport.connect(sorted(peers))

    def pulls(
        self, x: Tensor, ranges: Sequence[CommonRange], stamp: Stamp, turn: int, coding: Coding
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """For each chunk: its place, the sum over neighbours j of w[i][j] * (x[j] - x[i]), and 1 if all was finite.

        Each client's decoded message stands for its x on both ends of a link, so the mean is kept whatever the
        coding error. A message that is missing or not finite is left out, so its weight falls to this client.
        """
        sources = sorted(self.topology.sources(self.client, turn).items())
        weights = {j: w * self._damping(j) for j, w in sources}
        targets = self.topology.targets(self.client, turn)

        def exchange(
            common: CommonRange, place: slice
        ) -> tuple[Pending, tuple[slice, Tensor, dict[Peer, Tensor]]]:
            message, own = coding.pack(x, place)
            inbox = {self.peer(j, common): torch.empty_like(message) for j in weights}
            outbox = {self.peer(j, common): message for j in targets}
            return _Lenient(self.transport.post(stamp, outbox, inbox), inbox), (place, own, inbox)

        for place, own, inbox in _pipeline(starmap(exchange, self._chunks(ranges))):
            pull, sound = None, x.new_ones(())
            for peer, received in inbox.items():
                apart = coding.unpack(received, len(own)).float().sub_(own)
                finite = screen(apart)
                weight, sound = finite * weights[peer.client], sound * finite
                pull = apart.mul_(weight) if pull is None else pull.addcmul_(apart, weight)
            yield place, torch.zeros_like(x[place]) if pull is None else pull, sound

    def average(
        self,
        x: Tensor,
        ranges: Sequence[CommonRange],
        stamp: Stamp,
        coding: tuple[Codec, Tensor] | None = None,
    ) -> None:
        """Replace `x` by the clients' weighted mean, bit-identical on all of them.

        Means of subtrees flow up a spanning tree and the root's flows down. With `coding` (codec, start),
        every client, the root included, ends on what the root's message decodes to. Whatever is not finite on
        the way up is left out.
        """
        if self.topology.clients == 1:
            return
        parent = self.topology.parent(self.client)
        parents = [] if parent is None else [parent]

        def pack(place: slice) -> Tensor:
            return coding[0].encode(x[place] - coding[1][place]) if coding else x[place]

        def unpack(message: Tensor, place: slice) -> Tensor:
            return coding[0].decode(message, len(x[place])).add_(coding[1][place]) if coding else message

        def receive(
            clients: Collection[int], phase: int
        ) -> Iterator[tuple[CommonRange, slice, dict[Peer, Tensor]]]:
            """Chunk by chunk, asking for the next one first: a request costs a round trip."""

            def ask(
                common: CommonRange, place: slice
            ) -> tuple[Pending, tuple[CommonRange, slice, dict[Peer, Tensor]]]:
                count = len(x[place])
                size, dtype = (coding[0].message_size(count), torch.uint8) if coding else (count, x.dtype)
                inbox = {self.peer(j, common): x.new_empty(size, dtype=dtype) for j in clients}
                return self.transport.post(stamp._replace(phase=phase), {}, inbox), (common, place, inbox)

            # Never ahead into the next range, which would break the one order of transfers that NCCL needs.
            return chain.from_iterable(_pipeline(starmap(ask, self._chunks([common]))) for common in ranges)

        def send(
            clients: Collection[int], common: CommonRange, message: Tensor, phase: int
        ) -> tuple[Pending, None]:
            outbox = {self.peer(j, common): message for j in clients}
            return self.transport.post(stamp._replace(phase=phase), outbox, {}), None

        def up(common: CommonRange, place: slice, inbox: dict[Peer, Tensor]) -> tuple[Pending, None]:
            share = self.shares[self.client] * (screen(x[place]) if inbox else 1)
            for peer, message in inbox.items():
                theirs = unpack(message, place)
                weight = self._below[peer.client] * screen(theirs)
                share = share + weight
                x[place].lerp_(theirs, weight / share)
            return send(parents, common, pack(place) if parents else x[place], UP)

        def down(common: CommonRange, place: slice, inbox: dict[Peer, Tensor]) -> tuple[Pending, None]:
            (message,) = inbox.values() if parents else [pack(place)]
            x[place] = unpack(message, place)
            return send(self._below, common, message, DOWN)

        list(_pipeline(starmap(up, receive(self._below, UP))))
        list(_pipeline(starmap(down, receive(parents, DOWN))))

    def _damping(self, neighbour: int) -> float:
        """Keeps the mean weighted by shares: share times weight must balance on each edge, or else at each client."""
        if self._even_gossip:
            return 1.0
        own = self.shares[self.client]
        return (min(own, self.shares[neighbour]) if self.topology.symmetric else min(self.shares)) / own

    def peer(self, client: int, common: CommonRange) -> Peer:
        return Peer(client, common.holders[self.layouts[client]])

    def _chunks(self, ranges: Sequence[CommonRange]) -> Iterator[tuple[CommonRange, slice]]:
        return ((common, place) for common in ranges for place in common.chunks(self._chunk))

    def _share_of_subtree(self, top: int) -> float:
        members = [top]
        for member in members:
            members += self.topology.children(member)
        return sum(self.shares[member] for member in members)


class _Lenient(NamedTuple):
    """Takes what has not come out of the inbox."""

    pending: Pending
    inbox: dict[Peer, Tensor]

    def wait(self) -> None:
        try:
            self.pending.wait()
        except Missed as missed:
            for peer in missed.peers:
                self.inbox.pop(peer, None)


def _pipeline[Result](posts: Iterable[tuple[Pending, Result]]) -> Iterator[Result]:
    """Yield each post's companion once the post is done, having started the next."""
    for current, _ in pairwise(chain(posts, [None])):
        assert current is not None
        current[0].wait()
        yield current[1]
