"""Files from a site that serves them to one that asks, over the links of a run but outside any run.

The asking side keeps all state. It wants one fragment with each request, and asks again for what does not come.
"""

import struct
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from deca_ds.errors import LinkError
from deca_ds.sites.channel import FRAGMENT, WINDOW
from deca_ds.sites.config import Site, read_keys
from deca_ds.sites.links import FINISHED, Links

#: The number of a file, and a place in it. File 0 describes the others, and fits one frame.
_REQUEST = struct.Struct("<IQ")
_PATIENCE = 5.0


def serve(site: Site, job: str, description: bytes, files: Sequence[Path], until: Callable[[], bool]) -> None:
    """To any site that `site` knows. Neighbours that still wait for the run of `job` hear that it is over."""

    def answer(request: bytes) -> bytes:
        with suppress(struct.error, IndexError, OSError, ValueError):
            number, start = _REQUEST.unpack(request)
            if not number:
                return request + description
            with files[number - 1].open("rb") as file:
                file.seek(start)
                return request + file.read(FRAGMENT)
        return badge

    badge = FINISHED + job.encode()
    dialled = {other.public_key: other.address for other in site.neighbours}
    others = dialled | dict.fromkeys(other.public_key for other in site.further)
    with closing(Links(read_keys(site), others, _PATIENCE, visiting=True)) as links:
        links.answer, announced_at = answer, 0.0
        if site.listen:
            links.listen(site.listen)
        while not until():
            if time.monotonic() - announced_at > 0.5:
                announced_at = time.monotonic()
                links.greet()
                for key in dialled:
                    links.probe(key, badge)
            list(links.receive(0.2))


class Download:
    def __init__(self, links: Links, key: str, name: str, description: bytes, timeout: float) -> None:
        self.name, self.description = name, description
        self._links, self._key, self._timeout = links, key, timeout

    def fetch(self, number: int, size: int, target: BinaryIO) -> None:
        """The file `number`, counted from 1."""
        links, starts = self._links, iter(range(0, size, FRAGMENT))
        asked: dict[bytes, int] = {}
        moved_at = asked_at = time.monotonic()
        while True:
            new = {_REQUEST.pack(number, start): start for start in islice(starts, WINDOW - len(asked))}
            if not (asked := asked | new):
                return
            if (now := time.monotonic()) - moved_at > self._timeout:
                raise LinkError(f"{self.name} has sent nothing for {self._timeout:g} s; repeat the command")
            if now - max(moved_at, asked_at) > _PATIENCE:
                new, asked_at = asked, now
                links.greet()
            for request in new:
                links.probe(self._key, request)
            list(links.receive(0.2))
            for echo in links.echoes(self._key):
                request, content = echo[: _REQUEST.size], echo[_REQUEST.size :]
                if request in asked and len(content) == min(FRAGMENT, size - asked[request]):
                    target.seek(asked.pop(request))
                    target.write(content)
                    moved_at = time.monotonic()


@contextmanager
def download(site: Site, suits: Callable[[bytes], bool], timeout: float) -> Iterator[Download]:
    """From the first site that serves files whose description `suits`."""
    others, request = [*site.neighbours, *site.further], _REQUEST.pack(0, 0)
    addresses, unsuited = {other.public_key: other.address for other in others}, set()
    with closing(Links(read_keys(site), addresses, _PATIENCE, visiting=True)) as links:
        if site.listen:
            links.listen(site.listen)
        began = time.monotonic()
        while (asked_at := time.monotonic()) - began < timeout:
            links.greet()
            for other in others:
                links.probe(other.public_key, request)
            while time.monotonic() - asked_at < 0.5:
                list(links.receive(0.1))
            for other in others:
                for echo in links.echoes(other.public_key):
                    if echo.startswith(request) and suits(description := echo.removeprefix(request)):
                        yield Download(links, other.public_key, other.name, description, timeout)
                        return
                    unsuited |= {other.name} if echo.startswith(request) else set()
    wrong = f" What {', '.join(sorted(unsuited))} serves is not this job's model." if unsuited else ""
    raise LinkError(
        f"waited {timeout:g} s for one of {', '.join(other.name for other in others)} to serve the model.{wrong} "
        "Ask a party that has it to run `deca-ds serve`, with a file that lists this site"
    )
