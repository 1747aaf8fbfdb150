"""Which blocks a returning site lacks, and in what order it fetches them while the others train on."""

from deca_ds.algorithm.schedule import Schedule
from deca_ds.sites.views import CHANGING
from deca_ds.sites.wire import View


class Backlog:
    def __init__(self, versions: list[int], schedule: Schedule) -> None:
        """`versions` is the site's own list, which changes as blocks arrive."""
        self.lacking: set[int] = set()
        #: Whether the site has had each block once. On a slow link it may never have all the newest at once.
        self.ready = False
        self._versions, self._schedule = versions, schedule
        self._had: set[int] = set()
        self._tried: set[int] = set()
        self.visited, self._state_comes = 0, False

    def update(self, view: View) -> None:
        blocks = set(range(len(view.versions)))
        self.visited = self._schedule.at(view.step - (view.outcome == "retry")).block
        self._state_comes = view.taken is not None
        self.lacking = {
            block for block in blocks if view.versions[block] not in (self._versions[block], CHANGING)
        }
        self._had |= blocks - self.lacking
        self._tried &= self.lacking
        self.ready |= self._had | {self.visited} == blocks

    def next(self, *, paused: bool, begun: int | None) -> int | None:
        """None once each has been tried. The block being visited is to be had only while training is `paused`."""
        # Its state comes last, since a site drops its own state for any other block.
        later = not paused or (self._state_comes and len(self.lacking) > 1)
        wanted = self.lacking - ({self.visited} if later else set())
        wanted = ({begun} if begun is not None and begun in wanted else wanted) - self._tried
        if not wanted:
            self._tried.clear()
            return None
        # The blocks just trained will stay as they are for longest.
        block = min(
            wanted, key=lambda block: (block in self._had, (self.visited - block) % len(self._versions))
        )
        self._tried.add(block)
        return block
