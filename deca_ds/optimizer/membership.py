"""The optimizer's part in a run between sites, where clients drop out and come back.

Members change only where a block ends. All agree there on whether its closing average holds and who goes on.
"""

import logging
import time
from collections.abc import Callable
from typing import Any, Literal

from deca_ds.algorithm.schedule import Position, Schedule
from deca_ds.errors import LinkError
from deca_ds.gossip.network import Network
from deca_ds.optimizer.backlog import Backlog
from deca_ds.optimizer.fetching import Fetcher
from deca_ds.optimizer.weights import Weights
from deca_ds.sharding.state import BlockState
from deca_ds.sites.gateway import Outlook
from deca_ds.sites.transport import SiteTransport
from deca_ds.sites.views import CHANGING, ORIGINAL, new_version
from deca_ds.sites.wire import Report, Standing, View
from deca_ds.transport.base import Missed

log = logging.getLogger("deca_ds")

Need = Literal["now", "when due", "never"]


class Membership:
    """Every method that waits is collective among the site's ranks."""

    def __init__(
        self, site: SiteTransport, network: Network, weights: Weights, discard: Callable[[], None]
    ) -> None:
        """`discard` drops the optimizer's state of the block being visited."""
        #: Called on every rank during a long wait, where a checkpoint is sound, with when one is called for.
        self.while_waiting: Callable[[Need], None] = lambda need: None
        #: Checksums of the weights that the run began with.
        self.origin: dict[str, int] | None = None
        self.versions = [ORIGINAL] * len(weights.flats)
        #: None until this site has first taken part.
        self.view: View | None = None
        self._site, self._network, self._weights, self._discard = site, network, weights, discard
        self._whole = True
        self._fetcher = Fetcher(site, weights.flats, network.layouts, self.versions)
        self._stalled_at: float | None = None
        self._warned = self._left = False
        self._down: set[tuple[int, int]] = set()

    def visit(self, position: Position, left: int) -> Position:
        """Before each step, with `left` to go. The last one closes its block, since sites do not meet afterwards."""
        self.versions[position.block] = CHANGING
        self._site.note_work()
        return position._replace(length=min(position.length, position.inner + left))

    def close(self, block: int, state: BlockState, step: int) -> bool:
        """Store the members' average of the block. False if they have gone on without this site."""
        assert self.view
        self._fetcher.forget()
        while True:
            epoch, mean, blamed = self.view.epoch, None, None
            try:
                mean = self._weights.mean(block, state, step)
            except Missed:
                blamed = self._site.abandon(epoch)
            failures = [own for own in self._site.gather(blamed).values() if own is not None]
            clients = sorted(set().union(*failures))
            self._site.declare(
                report=Report(epoch=epoch, step=step, block=block, ok=not failures, blamed=clients)
            )
            outlook = self._await_view(epoch)
            if self._site.me.client not in outlook.members:
                self._say("The other sites have gone on without this one.")
                self._fall_behind()
                return False
            self._adopt(outlook.view)
            if self.view.outcome == "closed":
                assert mean is not None
                self._weights.store(state.flat, mean, step)
                self._fetcher.publish(block, self.view.versions[block])
                return True

    def catch_up(self, step: int, schedule: Schedule) -> int:
        """Fetch blocks from neighbours until a view takes this site in, and return the step that it begins at."""
        backlog, epoch, block, moved_at = Backlog(self.versions, schedule), -1, None, 0.0
        while True:
            outlook = self._site.look(lambda now: block is not None or now.view.epoch != epoch)  # noqa: B023
            view = outlook.view
            if view.epoch != epoch:
                epoch, moved_at = view.epoch, time.monotonic()
            # Members wait for a site that they have taken in, so it gives way if it gets nowhere.
            member = self._site.me.client in outlook.members and not self._since(
                moved_at, self._site.deadline
            )
            if member and view.outcome == "founded":
                if (view.step, view.versions) == (step, self.versions):
                    break
                member = False
            backlog.update(view)
            paused = member or (view.step >= (schedule.total_steps or 0) and view.outcome != "retry")
            if paused and not backlog.lacking:
                self._discard()
                behind = f", though this site had reached step {step}" * (view.step < step)
                self._say(f"Caught up with the other sites, at step {view.step}{behind}.")
                break
            if not member:
                self._site.abandon(epoch)
                own = {"step": step, "versions": self.versions, "whole": self._whole, "ready": backlog.ready}
                self._site.declare(standing=Standing.model_validate(own | {"epoch": epoch}))
            # With no member left, the run may have to go on from what this site holds.
            begun = next(
                (i for i, version in enumerate(view.versions) if self._fetcher.begun == (i, version)), None
            )
            block = backlog.next(paused=paused, begun=begun) if paused or outlook.members else None
            if block is not None and self._fetch(block, outlook):
                moved_at = time.monotonic()
            self._bear(
                outlook,
                stalled=bool(epoch) and not (outlook.quorum and outlook.members),
                limited=not epoch,
                outside=not member,
            )
        self._whole, self._stalled_at = True, None
        self._adopt(view)
        return view.step

    def settle(self, *, final: bool) -> None:
        """Keep the weights as they are while returning sites fetch them; at the run's end, then hang up."""
        assert self.view
        view, began = self.view, time.monotonic()
        self._site.declare(standing=None, settled=view.epoch)

        def served(outlook: Outlook) -> bool:
            awaited = set(outlook.fetching)
            return not (awaited if final else awaited.intersection(view.joining, outlook.members))

        unsaved = final
        while (final or view.joining) and not served(self._site.look(served)):
            self.while_waiting("now" if unsaved else "never")
            unsaved = False
            if final and self._since(began, self._site.timeout):
                break
        if final:
            self._site.hang_up()

    def leave(self, step: int, total: int | None) -> None:
        """Not collective."""
        if self.view and total and step < total and not self._left:
            self._say(
                f"This site leaves at step {step} of {total}, so its model is not the one that the others will end "
                "with. Let every site's loop run until optimizer.steps reaches 'total_steps'."
            )
        self._left = True
        self._site.hang_up()

    def state_dict(self) -> dict[str, Any]:
        return {"origin": self.origin, "versions": list(self.versions), "whole": self._whole}

    def load_state_dict(self, saved: dict[str, Any] | None, step: int) -> None:
        """Clients that saved in one launch have no versions, and hold the same blocks at the same step."""
        saved = saved or self.state_dict() | {"versions": [ORIGINAL + step] * len(self.versions)}
        self.origin, self.versions[:], self._whole = saved["origin"], saved["versions"], saved["whole"]

    def _await_view(self, epoch: int) -> Outlook:
        while (outlook := self._site.look(lambda outlook: outlook.view.epoch > epoch)).view.epoch == epoch:
            self._bear(outlook, stalled=not outlook.quorum, limited=True)
        self._stalled_at = None
        return outlook

    def _bear(self, outlook: Outlook, *, stalled: bool, limited: bool, outside: bool = False) -> None:
        """Get through a moment of waiting. It counts towards the timeout if `stalled` or `limited`."""
        absent = self._site.named(outlook.absent) or "the others"
        news = stalled and not self._warned
        if news:
            self._say(f"Too few sites are left to go on. Waiting for {absent}.")
        self._warned = stalled
        self._stalled_at = (self._stalled_at or time.monotonic()) if stalled or limited else None
        over = self._stalled_at is not None and self._since(self._stalled_at, self._site.timeout)
        self.while_waiting("now" if news or over else "when due" if outside else "never")
        if over:
            raise LinkError(
                f"waited {self._site.timeout:g} s for {absent}. Once the sites can reach each other, start each "
                "again from its checkpoint"
            )

    def _since(self, moment: float, seconds: float) -> bool:
        """Whether so long has passed, by any rank's clock."""
        return any(self._site.gather(time.monotonic() - moment > seconds).values())

    def _fetch(self, block: int, outlook: Outlook) -> bool:
        version = outlook.view.versions[block]
        values = self._fetcher.fetch(
            block, version, sorted(outlook.links, key=lambda i: i not in outlook.members)
        )
        if values is None:
            return False
        self._fall_behind()
        self._whole, self.versions[block] = False, CHANGING
        self._weights.store(self._weights.flats[block], values)
        self._fetcher.publish(block, version)
        return True

    def _fall_behind(self) -> None:
        self._discard()
        if CHANGING in self.versions:
            # Half trained, so no other site has the like.
            own = min(self._site.gather(new_version()).values())
            self.versions[:] = [own if version == CHANGING else version for version in self.versions]

    def _adopt(self, view: View) -> None:
        before = set(self.view.members if self.view else view.members)
        if lost := before - set(view.members):
            self._say(f"Lost {self._site.named(lost)}; {self._site.named(view.members)} go on.")
        if back := set(view.joining) - {self._site.me.client}:
            self._say(f"{self._site.named(back)} joined at step {view.step}.")
        planned = self._site.roll.graph.subgraph(view.members).edges
        down = {(min(edge), max(edge)) for edge in planned} - set(view.edges)
        for edge in sorted(down - self._down):
            self._say(f"Going on without the link between the sites {self._site.named(edge)}.")
        self.view, self._down = view, down
        self._site.abandon(view.epoch - 1)
        if self._site.me.client in view.members:  # a site may return just for the finished model
            self._network.regroup(view.epoch, view.members, view.edges)

    def _say(self, message: str) -> None:
        if not self._site.me.shard:
            log.warning(message)
