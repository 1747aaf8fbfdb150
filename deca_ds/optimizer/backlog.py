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
        self._visited = 0

    def update(self, view: View) -> None:
        blocks = set(range(len(view.versions)))
        self._visited = self._schedule.at(view.step - (view.outcome == "retry")).block
        self.lacking = {
            block for block in blocks if view.versions[block] not in (self._versions[block], CHANGING)
        }
        self._had |= blocks - self.lacking
        self._tried &= self.lacking
        self.ready |= self._had | {self._visited} == blocks

    def next(self, *, paused: bool, begun: int | None) -> int | None:
        """None once each has been tried. The block being visited is to be had only while training is `paused`."""
        wanted = self.lacking - (set() if paused else {self._visited})
        wanted = ({begun} if begun is not None and begun in wanted else wanted) - self._tried
        if not wanted:
            self._tried.clear()
            return None
        # The blocks just trained will stay as they are for longest.
        block = min(
            wanted, key=lambda block: (block in self._had, (self._visited - block) % len(self._versions))
        )
        self._tried.add(block)
        return block
