"""Copying agreed blocks from a neighbouring site, whichever way the two shard them."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import product

import torch
from torch import Tensor

from deca_ds.optimizer.visits import Visits
from deca_ds.sharding.base import Layout
from deca_ds.sharding.flat_block import FlatBlock
from deca_ds.sharding.state import Buffers, make_buffers
from deca_ds.sites.transport import SiteTransport, raw_bytes
from deca_ds.sites.views import CHANGING
from deca_ds.sites.wire import View
from deca_ds.transport.base import FETCH, Missed, Peer, Stamp

#: Elements in one transfer: the most that a broken link can cost.
CHUNK = 2**24


def adapters_version(view: View) -> int:
    """Adapters change with every block, so their name follows from all of those."""
    return 2 + (view.step + sum(view.versions)) % 2**62


class Fetcher:
    """A request names a block and its version. Past the last block, it is for the state of the one being visited,
    and past those for the adapters."""

    def __init__(
        self, site: SiteTransport, visits: Visits, layouts: Sequence[Layout], versions: list[int]
    ) -> None:
        """`versions` names the weights that the model holds, and changes before they do."""
        self._site, self._visits, self._layouts, self._versions = site, visits, layouts, versions
        #: By request: the copy that each client is fetching, and the one that this rank is.
        self._lent: dict[int, tuple[tuple[int, int], list[Tensor]]] = {}
        self._draft: tuple[tuple[int, int], list[Tensor], set[tuple[int, int]]] | None = None
        #: The block and version of which some rank of this site has a part.
        self.begun: tuple[int, int] | None = None
        #: Names the adapters' state, as `versions` do the blocks.
        self.adapters_version = CHANGING
        # The main stream may be in a collective that waits for what the links' thread is about to pass on.
        device = visits.shards.device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        site.serve(self._lend)

    def fetch(
        self, block: int, version: int, donors: Iterable[int], *, state: bool = False
    ) -> list[Tensor] | None:
        """This rank's weights or lasting buffers, on the host, if all of the site's ranks got theirs. Another try
        goes on where this one ended."""
        flat = self._visits.flats[block]
        buffers: Buffers = {name: kind for name, kind in self._visits.buffers.items() if kind != "own"}
        blank = (
            (lambda: [*make_buffers(flat, buffers, "cpu").values()])
            if state
            else lambda: [flat.load_compact("cpu")]
        )
        tensors, begun = self._fetch(flat, block + state * len(self._versions), version, donors, blank)
        self.begun = (block, version) if begun else None
        return tensors

    def fetch_adapters(self, view: View, donors: Iterable[int]) -> list[Tensor] | None:
        """As the members have them at the start of this view."""
        adapters = self._visits.adapters
        assert adapters
        flat, wanted = adapters.state.flat, 2 * len(self._versions)
        self.begun = None
        return self._fetch(flat, wanted, adapters_version(view), donors, adapters.to_host)[0]

    def _fetch(
        self,
        flat: FlatBlock,
        wanted: int,
        version: int,
        donors: Iterable[int],
        blank: Callable[[], list[Tensor]],
    ) -> tuple[list[Tensor] | None, bool]:
        """The tensors, or else whether a part of them has arrived."""
        if self._draft is None or self._draft[0] != (wanted, version):
            self._draft = (wanted, version), blank(), set()
        _, tensors, done = self._draft
        for donor in donors:
            with suppress(Missed):
                for shard, places in self._chunks(flat, donor).items():
                    for index, (place, kind) in enumerate(product(places, range(len(tensors)))):
                        if (place.start, kind) not in done:
                            inbox = {Peer(donor, shard): (values := tensors[kind][place])}
                            self._site.post(Stamp(version, wanted, index, FETCH), {}, inbox).wait()
                            if values.isfinite().all():
                                done.add((place.start, kind))
        complete = len(done) == len(tensors) * sum(
            map(len, self._chunks(flat, self._site.me.client).values())
        )
        completes, parts = zip(*self._site.gather((complete, len(done))).values(), strict=True)
        if not all(completes):
            return None, any(parts)
        self._draft = None
        return tensors, False

    def publish(self, block: int, version: int) -> None:
        """Lend the weights that have just been stored."""
        self._synchronize()
        self._versions[block] = version

    def publish_adapters(self, view: View) -> None:
        self._synchronize()
        self.adapters_version = adapters_version(view)

    def _synchronize(self) -> None:
        if self._stream:
            torch.cuda.current_stream(self._stream.device).synchronize()

    def forget(self) -> None:
        self._lent.clear()

    def _lend(self, peer: Peer, stamp: Stamp) -> memoryview | None:
        """On the links' thread, while training goes on."""
        if not self._versions:
            return None
        part, block = divmod(stamp.block, len(self._versions))
        wanted, held = (stamp.block, stamp.epoch), self._lent.get(peer.client)
        state, adapters = self._visits.state, self._visits.adapters if part == 2 else None
        flat = adapters.state.flat if adapters else self._visits.flats[block]

        def current() -> bool:
            return stamp.epoch == (self.adapters_version if adapters else self._versions[block])

        if held is None or held[0] != wanted:
            if not current() or (part and not adapters and not (state and state.flat is flat)):
                return None
            with torch.cuda.stream(self._stream):
                if adapters:
                    tensors = adapters.to_host()
                elif part and state:
                    # It needs no copy: it cannot change without the site that fetches it.
                    tensors = [buffer.cpu() for buffer in state.lent]
                else:
                    tensors = [flat.load_compact("cpu")]
            if not current():
                return None
            held = self._lent[peer.client] = wanted, tensors
        places, (place, kind) = (
            self._chunks(flat, peer.client).get(peer.shard, []),
            divmod(stamp.step, len(held[1])),
        )
        return raw_bytes(held[1][kind][places[place]]) if place < len(places) else None

    def _chunks(self, flat: FlatBlock, client: int) -> dict[int, list[slice]]:
        """By the client's rank that holds them, in an order that this rank and that one share."""
        chunks: dict[int, list[slice]] = {}
        for common in flat.ranges:
            chunks.setdefault(common.holders[self._layouts[client]], []).extend(common.chunks(CHUNK))
        return chunks
