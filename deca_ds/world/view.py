"""The run as one rank sees it."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from deca_ds.errors import DecaError, LinkError
from deca_ds.sites.transport import SiteTransport
from deca_ds.transport import messages
from deca_ds.transport.base import Peer, Transport
from deca_ds.transport.in_process import Hub, InProcessTransport


class World:
    def __init__(self, transport: Transport, device: torch.device) -> None:
        self.transport = transport
        self.device = device
        self.client, self.shard = transport.me
        self.clients = len(transport.shards)
        #: Ranks in this client. `transport.shards` has every client's.
        self.shards = transport.shards[self.client]
        #: Set if this client is a site: a launch of its own, whose script knows nothing of the others'.
        self.site = transport if isinstance(transport, SiteTransport) else None
        #: This client's place among those of its launch, and whether this is the launch's first rank.
        self.local_client = 0 if self.site else self.client
        self.is_leader = (self.local_client, self.shard) == (0, 0)
        self.closed = False
        #: Called with each optimizer that is made in this world.
        self.optimizer_hooks: list[Callable[[Any], None]] = []
        #: Folders that `own_path` has divided among the clients, each with the client that keeps the folder itself.
        self._divided: dict[Path, int] = {}

    def gather(self, value: Any) -> dict[Peer, Any]:
        """Share a JSON value of up to 8 MiB among all ranks of this launch."""
        return self.transport.gather(value)

    def survey(self, question: str, value: Any) -> list[Any]:
        """The `value` of each client, also of other sites. Before training, and once for each `question`."""
        return self.transport.survey(question, value)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise a `DecaError` of any rank on all of them. The block may itself gather."""
        try:
            yield
        except DecaError as error:
            # After a broken link there may be nobody to tell; the others learn of it when this rank leaves.
            if isinstance(error, LinkError) or error.shared:
                raise
            try:
                self.gather(messages.fault(error))
            except LinkError:
                raise error from None
        self.gather(None)

    def own_path(self, path: str | Path, *, remember: bool = True) -> Path:
        """Where this client writes what a script meant for `path`, so that no client overwrites another.

        A remembered result, or a path inside one, comes back as it is.
        """
        path, owner = Path(path), self._owner(Path(path))
        if remember:
            self._divided[path.expanduser().resolve()] = owner
        if owner == self.local_client:
            return path
        own = path / f"client-{self.local_client}"
        # The script may itself have named that folder, which is then client 0's.
        return (
            self.own_path(own)
            if self._divided.get(own.expanduser().resolve()) == 0 < self.local_client
            else own
        )

    def _owner(self, path: Path) -> int:
        """The client whose place this is. A folder of the user's that is named like a client's is client 0's."""
        path = Path(os.path.abspath(path.expanduser()))
        for folder in (path, *path.parents) if not self.site else ():
            if folder.resolve() in self._divided:
                return self._divided[folder.resolve()]
            named = re.fullmatch(r"client-(0|[1-9]\d*)", folder.name)
            if named and int(named[1]) < self.clients and folder.parent.resolve() in self._divided:
                return int(named[1])
        return 0

    def saved_path(self, path: str | Path, pattern: str = "*") -> Path:
        """The folder from which to read back this client's files that match `pattern`.

        Format 1 was written straight into a path that held the client's folder name anywhere.
        """
        own, name = self.own_path(path), f"client-{self.local_client}"
        older = own.parent if own.name == name and name in own.parent.parts else own
        return older if not any(own.glob(pattern)) and any(older.glob(pattern)) else own

    def close(self) -> None:
        """Leave the run. A rank that still waits for this one gets a `LinkError`."""
        if not self.closed:
            self.closed = True
            self.transport.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> "World":
        return self


def local_worlds(
    clients: int, device: torch.device | str = "cpu", timeout: float = messages.DEFAULT_TIMEOUT
) -> list[World]:
    """One world per client, each for a thread of this process, which must `close` it however it ends."""
    hub = Hub(clients)
    return [
        World(InProcessTransport(hub, client, timeout), torch.device(device)) for client in range(clients)
    ]
