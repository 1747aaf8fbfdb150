"""Small entries that spread from neighbour to neighbour until every site has the newest of each."""

import time
from collections.abc import Callable, Iterable

from deca_ds.sites.config import MAX_SITES
from deca_ds.sites.wire import Entry, Have, Note

#: A note of this version is never replaced, even by its own site.
FINAL = 2**63 - 1
_KINDS = 3


class Notes:
    def __init__(self, me: str, neighbours: Iterable[str], send: Callable[[str, Note | Have], None]) -> None:
        self._me, self._send = me, send
        self._notes: dict[str, Note] = {}
        #: The versions that each neighbour holds, or has been sent.
        self._theirs: dict[str, dict[str, int]] = {neighbour: {} for neighbour in neighbours}
        self._own: dict[str, Entry] = {}

    def read[E: Entry](self, kind: type[E]) -> dict[str, E]:
        return {note.site: note.entry for note in self._notes.values() if isinstance(note.entry, kind)}

    def write(self, entry: Entry, *, final: bool = False) -> None:
        self._own[entry.kind] = entry
        held = self._notes.get(_name(self._me, entry))
        if held is None or held.version < FINAL:
            # From the clock, so that a site's new life replaces its last one without having heard of it.
            version = max(time.time_ns(), held.version + 1 if held else 0)
            self._keep(Note(site=self._me, version=FINAL if final else version, entry=entry))

    def receive(self, neighbour: str, message: Note | Have) -> bool:
        """Whether this was news."""
        if isinstance(message, Have):
            self._theirs[neighbour] = dict(message.versions)
            self._share(neighbour)
            return False
        name, theirs = _name(message.site, message.entry), self._theirs[neighbour]
        held = self._notes.get(name)
        if message.version <= held.version if held else len(self._notes) > _KINDS * MAX_SITES:
            return False
        theirs[name] = message.version
        self._keep(message)
        if message.site == self._me and (own := self._own.get(message.entry.kind)):
            self.write(own)  # the clock has been set back
        return True

    def compare(self) -> None:
        """Let the neighbours make up for whatever was lost."""
        have = Have(versions={name: note.version for name, note in self._notes.items()})
        for neighbour in self._theirs:
            self._send(neighbour, have)

    def _keep(self, note: Note) -> None:
        name = _name(note.site, note.entry)
        self._notes[name] = note
        for neighbour in self._theirs:
            self._share(neighbour, [name])

    def _share(self, neighbour: str, names: Iterable[str] = ()) -> None:
        theirs = self._theirs[neighbour]
        for name in names or self._notes:
            if theirs.get(name, -1) < (note := self._notes[name]).version:
                theirs[name] = note.version
                self._send(neighbour, note)


def _name(site: str, entry: Entry) -> str:
    return f"{site[:16]}/{entry.kind}"
