"""Site files for a graph on one machine, with links that can be cut."""

import json
import socket
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Thread

import networkx as nx

from deca_ds.sites.config import SITE_FILE, create_site


class Wires:
    """Relays every connection. Those of the sites in `cut` fall silent, as when a cable is pulled."""

    def __init__(self, delay: float = 0) -> None:
        """`delay` is the seconds that every byte takes."""
        self._delay = delay
        self.cut: set[int] = set()

    def to(self, address: str, ends: set[int]) -> str:
        host, port = address.split(":")
        listener = socket.create_server(("127.0.0.1", 0))

        def accept() -> None:
            while True:
                near = listener.accept()[0]
                try:
                    far = socket.create_connection((host, int(port)))
                except OSError:
                    near.close()
                    continue
                for pair in ((near, far), (far, near)):
                    Thread(target=self._carry, args=(*pair, ends), daemon=True).start()

        Thread(target=accept, daemon=True).start()
        return f"127.0.0.1:{listener.getsockname()[1]}"

    def _carry(self, source: socket.socket, target: socket.socket, ends: set[int]) -> None:
        def deliver(data: bytes, due: float) -> None:
            time.sleep(max(0, due - time.monotonic()))
            target.sendall(data)

        with suppress(OSError), ThreadPoolExecutor(1) as line:
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**20):
                while ends & self.cut:
                    time.sleep(0.05)
                line.submit(deliver, data, time.monotonic() + self._delay) if self._delay else target.sendall(
                    data
                )
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
        source.close()


def write_sites(
    folder: Path,
    graph: nx.Graph,
    *,
    dial_only: Collection[int] = (),
    deadline: float = 60,
    host: str = "127.0.0.1",
    wires: Wires | None = None,
    all_keys: bool = True,
) -> list[Path]:
    ports = {site: socket.create_server((host, 0)) for site in graph if site not in dial_only}
    addresses = {site: f"{host}:{port.getsockname()[1]}" for site, port in ports.items()}
    entries = {
        site: create_site(folder / f"site-{site}", f"site-{site}", addresses.get(site)) for site in graph
    }
    files = [folder / f"site-{site}" / SITE_FILE for site in sorted(graph)]
    for site, file in enumerate(files):
        neighbours = [
            entries[other].model_dump()
            | ({"address": wires.to(addresses[other], {site, other})} if wires and other in addresses else {})
            for other in graph[site]
        ]
        further = [entries[other].model_dump(exclude={"address"}) for other in nx.non_neighbors(graph, site)]
        own = {"name": f"site-{site}", "listen": addresses.get(site), "deadline": deadline}
        file.write_text(
            json.dumps(own | {"neighbours": neighbours} | ({"further": further} if all_keys else {}))
        )
    for port in ports.values():
        port.close()
    return files
