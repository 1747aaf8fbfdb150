"""Copying agreed blocks from a neighbouring site, whichever way the two shard them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import product

import torch
from torch import Tensor

from deca_ds.optimizer.visits import Visits
from deca_ds.sharding.base import Layout
from deca_ds.sharding.flat_block import FlatBlock
from deca_ds.sharding.state import make_buffers
from deca_ds.sites.transport import SiteTransport, raw_bytes
from deca_ds.transport.base import FETCH, Missed, Peer, Stamp

#: Elements in one transfer: the most that a broken link can cost.
CHUNK = 2**24


class Fetcher:
    """A request names a block and its version. Past the last block, it is for the state of the one being visited."""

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
        # The main stream may be in a collective that waits for what the links' thread is about to pass on.
        device = visits.shards.device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        site.serve(self._lend)

    def fetch(
        self, block: int, version: int, donors: Iterable[int], *, state: bool = False
    ) -> list[Tensor] | None:
        """This rank's weights or lasting buffers, on the host, if all of the site's ranks got theirs. Another try
        goes on where this one ended."""
        flat, wanted = self._visits.flats[block], block + state * len(self._versions)
        if self._draft is None or self._draft[0] != (wanted, version):
            blank = (
                make_buffers(flat, self._visits.buffers, "cpu").values()
                if state
                else [flat.load_compact("cpu")]
            )
            self._draft = (wanted, version), list(blank), set()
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
            self.begun = (block, version) if any(parts) else None
            return None
        self._draft = self.begun = None
        return tensors

    def publish(self, block: int, version: int) -> None:
        """Lend the weights that have just been stored, once they are really there."""
        if self._stream:
            torch.cuda.current_stream(self._stream.device).synchronize()
        self._versions[block] = version

    def forget(self) -> None:
        self._lent.clear()

    def _lend(self, peer: Peer, stamp: Stamp) -> memoryview | None:
        """On the links' thread, while training goes on."""
        if not self._versions:
            return None
        of_state, block = divmod(stamp.block, len(self._versions))
        wanted, held, flat = (
            (stamp.block, stamp.epoch),
            self._lent.get(peer.client),
            self._visits.flats[block],
        )
        if held is None or held[0] != wanted:
            state = self._visits.state
            if self._versions[block] != stamp.epoch or (of_state and not (state and state.flat is flat)):
                return None
            with torch.cuda.stream(self._stream):
                # The state needs no copy: it cannot change without the site that fetches it.
                tensors = (
                    [t.cpu() for t in state.lasting.values()]
                    if of_state and state
                    else [flat.load_compact("cpu")]
                )
            if self._versions[block] != stamp.epoch:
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
