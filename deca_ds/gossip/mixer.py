"""The exchanges between clients, on flat buffers: gossip of weights or gradients, and a block's closing average."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, pairwise, starmap
from typing import NamedTuple

import torch
from torch import Tensor

from deca_ds.algorithm.topology import Topology
from deca_ds.algorithm.update import track
from deca_ds.gossip.codec import GROUP, Codec
from deca_ds.sharding.base import Layout
from deca_ds.sharding.common_ranges import CommonRange
from deca_ds.transport.base import DOWN, GOSSIP, TRACK, UP, Missed, Peer, Pending, Stamp, Transport

#: Elements that one post may receive, from all neighbours together.
CHUNK_BUDGET = 2**22


def chunk_size(topology: Topology) -> int:
    """Elements in one message."""
    return max(1, CHUNK_BUDGET // max(1, topology.max_degree) // GROUP) * GROUP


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
        self._chunk = chunk_size(topology)
        self._below = {child: self._share_of_subtree(child) for child in topology.children(self.client)}

    def connect(self, ranges: Iterable[CommonRange]) -> None:
        neighbours = self.topology.neighbours(self.client)
        peers = {self._peer(client, common) for common in ranges for client in neighbours}
        self.transport.connect(sorted(peers))

    def gossip(
        self,
        x: Tensor,
        pull: Tensor,
        ranges: Sequence[CommonRange],
        stamp: Stamp,
        turn: int,
        coding: tuple[Codec, Tensor, Tensor] | None = None,
    ) -> Tensor:
        """pull = sum over neighbours j of w[i][j] * (x[j] - x[i]): exactly zero where the clients agree.

        With `coding` (codec, start, residual), each client's decoded message stands for its x on both
        ends of a link, so the mean is kept whatever the coding error.

        A message that is missing or not finite is left out, so its weight falls to this client. Returns 1 if any
        was not finite, else 0.
        """

        def pack(place: slice) -> tuple[Tensor, Tensor]:
            if not coding:
                return x[place], x[place]
            codec, start, residual = coding
            wanted = residual[place].add_(x[place] - start[place])
            message = codec.encode(wanted)
            own = codec.decode(message, len(wanted))
            wanted.sub_(own)
            return message, own

        def use(place: slice, total: Tensor) -> None:
            pull[place] = total

        return self._pulls(ranges, stamp._replace(phase=GOSSIP), turn, coding and coding[0], pack, use).to(x)

    def track(
        self,
        y: Tensor,
        correction: Tensor,
        ranges: Sequence[CommonRange],
        stamp: Stamp,
        turn: int,
        codec: Codec | None,
    ) -> Tensor:
        """Gossip the corrected gradient `y`, coded or in the dtype of `correction`, and add the pull to both.

        The correction itself makes up for coding errors, so there is no residual. Returns as `gossip` does.
        """

        def pack(place: slice) -> tuple[Tensor, Tensor]:
            message = codec.encode(y[place]) if codec else y[place].to(correction.dtype)
            return message, codec.decode(message, len(y[place])) if codec else message

        def use(place: slice, total: Tensor) -> None:
            track(y[place], correction[place], total)

        return self._pulls(ranges, stamp._replace(phase=TRACK), turn, codec, pack, use).to(y)

    def _pulls(
        self,
        ranges: Sequence[CommonRange],
        stamp: Stamp,
        turn: int,
        codec: Codec | None,
        pack: Callable[[slice], tuple[Tensor, Tensor]],
        use: Callable[[slice, Tensor], None],
    ) -> Tensor:
        """For each chunk, `pack` gives the message and the values that it stands for, and `use` gets the pull."""
        sources = sorted(self.topology.sources(self.client, turn).items())
        weights = {j: w * self._damping(j) for j, w in sources}
        targets = self.topology.targets(self.client, turn)

        def exchange(
            common: CommonRange, place: slice
        ) -> tuple[Pending, tuple[slice, Tensor, dict[Peer, Tensor]]]:
            message, own = pack(place)
            inbox = {self._peer(j, common): torch.empty_like(message) for j in weights}
            outbox = {self._peer(j, common): message for j in targets}
            return _Lenient(self.transport.post(stamp, outbox, inbox), inbox), (place, own, inbox)

        sound = torch.ones(())
        for place, own, inbox in _pipeline(starmap(exchange, self._chunks(ranges))):
            total = None
            for peer, received in inbox.items():
                apart = (codec.decode(received, len(own)) if codec else received).float().sub_(own)
                finite = _screen(apart)
                weight, sound = finite * weights[peer.client], sound * finite
                total = apart.mul_(weight) if total is None else total.addcmul_(apart, weight)
            use(place, torch.zeros_like(own, dtype=torch.float32) if total is None else total)
        return 1 - sound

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
                inbox = {self._peer(j, common): x.new_empty(size, dtype=dtype) for j in clients}
                return self.transport.post(stamp._replace(phase=phase), {}, inbox), (common, place, inbox)

            # Never ahead into the next range, which would break the one order of transfers that NCCL needs.
            return chain.from_iterable(_pipeline(starmap(ask, self._chunks([common]))) for common in ranges)

        def send(
            clients: Collection[int], common: CommonRange, message: Tensor, phase: int
        ) -> tuple[Pending, None]:
            outbox = {self._peer(j, common): message for j in clients}
            return self.transport.post(stamp._replace(phase=phase), outbox, {}), None

        def up(common: CommonRange, place: slice, inbox: dict[Peer, Tensor]) -> tuple[Pending, None]:
            share = self.shares[self.client] * (_screen(x[place]) if inbox else 1)
            for peer, message in inbox.items():
                theirs = unpack(message, place)
                weight = self._below[peer.client] * _screen(theirs)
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

    def _peer(self, client: int, common: CommonRange) -> Peer:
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


def _screen(values: Tensor) -> Tensor:
    """1 if all are finite, else 0, with `values` then safe to multiply by that. Never waits for a GPU."""
    finite = values.sum().isfinite()
    if not (values.is_cpu and finite):
        values.nan_to_num_(0, 0, 0)
    return finite.float()


def _pipeline[Result](posts: Iterable[tuple[Pending, Result]]) -> Iterator[Result]:
    """Yield each post's companion once the post is done, having started the next."""
    for current, _ in pairwise(chain(posts, [None])):
        assert current is not None
        current[0].wait()
        yield current[1]
