"""Copying agreed blocks from a neighbouring site, whichever way the two shard them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from deca_ds.sharding.base import Layout
from deca_ds.sharding.state import FlatBlock
from deca_ds.sites.transport import SiteTransport, raw_bytes
from deca_ds.transport.base import FETCH, Missed, Peer, Stamp

#: Elements in one transfer: the most that a broken link can cost.
CHUNK = 2**24


class Fetcher:
    def __init__(
        self, site: SiteTransport, flats: Sequence[FlatBlock], layouts: Sequence[Layout], versions: list[int]
    ) -> None:
        """`versions` names the weights that the model holds, and changes before they do."""
        self._site, self._flats, self._layouts, self._versions = site, flats, layouts, versions
        #: By block and version: the copy that each client is fetching, and the one that this rank is.
        self._lent: dict[int, tuple[tuple[int, int], Tensor]] = {}
        self._draft: tuple[tuple[int, int], Tensor, set[int]] | None = None
        #: The block and version of which some rank of this site has a part.
        self.begun: tuple[int, int] | None = None
        # The main stream may be in a collective that waits for what the links' thread is about to pass on.
        device = flats[0].shards.device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        site.serve(self._lend)

    def fetch(self, block: int, version: int, donors: Iterable[int]) -> Tensor | None:
        """This rank's elements, if all of the site's ranks got theirs. Another try goes on where this one ended."""
        flat = self._flats[block]
        if self._draft is None or self._draft[0] != (block, version):
            self._draft = (block, version), flat.load_compact("cpu"), set()
        _, values, done = self._draft
        for donor in donors:
            with suppress(Missed):
                for shard, places in self._chunks(flat, donor).items():
                    for index, place in enumerate(places):
                        if place.start not in done:
                            inbox = {Peer(donor, shard): values[place]}
                            self._site.post(Stamp(version, block, index, FETCH), {}, inbox).wait()
                            if values[place].isfinite().all():
                                done.add(place.start)
        complete = len(done) == sum(map(len, self._chunks(flat, self._site.me.client).values()))
        completes, parts = zip(*self._site.gather((complete, len(done))).values(), strict=True)
        if not all(completes):
            self.begun = (block, version) if any(parts) else None
            return None
        self._draft = self.begun = None
        return values.to(flat.device)

    def publish(self, block: int, version: int) -> None:
        """Lend the weights that have just been stored, once they are really there."""
        if self._stream:
            torch.cuda.current_stream(self._stream.device).synchronize()
        self._versions[block] = version

    def forget(self) -> None:
        self._lent.clear()

    def _lend(self, peer: Peer, stamp: Stamp) -> memoryview | None:
        """On the links' thread, while training goes on."""
        wanted, held = (stamp.block, stamp.epoch), self._lent.get(peer.client)
        if held is None or held[0] != wanted:
            if self._versions[stamp.block : stamp.block + 1] != [stamp.epoch]:
                return None
            with torch.cuda.stream(self._stream):
                held = wanted, self._flats[stamp.block].load_compact("cpu")
            if self._versions[stamp.block] != stamp.epoch:
                return None
            self._lent[peer.client] = held
        places = self._chunks(self._flats[stamp.block], peer.client).get(peer.shard, [])
        return raw_bytes(held[1][places[stamp.step]]) if stamp.step < len(places) else None

    def _chunks(self, flat: FlatBlock, client: int) -> dict[int, list[slice]]:
        """By the client's rank that holds them, in an order that this rank and that one share."""
        chunks: dict[int, list[slice]] = {}
        for common in flat.ranges:
            chunks.setdefault(common.holders[self._layouts[client]], []).extend(common.chunks(CHUNK))
        return chunks
