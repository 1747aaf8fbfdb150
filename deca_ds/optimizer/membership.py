"""The optimizer's part in a run between sites, where clients drop out and come back.

Members change only where a block ends. All agree there on whether its closing average holds and who goes on.
"""

import logging
import time
from collections.abc import Callable
from typing import Any

from deca_ds.algorithm.schedule import Schedule
from deca_ds.errors import LinkError
from deca_ds.gossip.network import Network
from deca_ds.optimizer.fetching import Fetcher
from deca_ds.optimizer.weights import Weights
from deca_ds.sharding.state import BlockState
from deca_ds.sites.gateway import Outlook
from deca_ds.sites.transport import SiteTransport
from deca_ds.sites.views import CHANGING, ORIGINAL, new_version
from deca_ds.sites.wire import Report, Standing, View
from deca_ds.transport.base import Missed

log = logging.getLogger("deca_ds")


class Membership:
    """Every method that waits is collective among the site's ranks."""

    def __init__(
        self, site: SiteTransport, network: Network, weights: Weights, discard: Callable[[], None]
    ) -> None:
        """`discard` drops the optimizer's state of the block being visited."""
        #: Called on every rank during a long wait, where a checkpoint is sound; with True if one is called for.
        self.while_waiting: Callable[[bool], None] = lambda urgent: None
        #: Checksums of the weights that the run began with.
        self.origin: dict[str, int] | None = None
        self.versions = [ORIGINAL] * len(weights.flats)
        #: None until this site has first taken part.
        self.view: View | None = None
        self._site, self._network, self._weights, self._discard = site, network, weights, discard
        self._whole = True
        self._fetcher = Fetcher(site, weights.flats, network.layouts, self.versions)
        self._stalled_at: float | None = None
        self._warned = False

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
                self.versions[block] = self.view.versions[block]
                return True

    def catch_up(self, step: int, schedule: Schedule) -> int:
        """Fetch blocks from neighbours until a view takes this site in, and return the step that it begins at."""
        me, total = self._site.me.client, schedule.total_steps or 0
        had: set[int] = set()
        failed: set[int] = set()
        epoch, ready, idle, moved_at = -1, False, False, time.monotonic()
        while True:
            outlook = self._site.look(lambda outlook: not idle or outlook.view.epoch != epoch)  # noqa: B023
            view = outlook.view
            if view.epoch != epoch:
                epoch, failed, moved_at = view.epoch, set(), time.monotonic()
            # Members wait for a site that they have taken in, so it gives way if it gets nowhere.
            member = me in outlook.members and not any(
                self._site.gather(time.monotonic() - moved_at > self._site.deadline).values()
            )
            if member and view.outcome == "founded":
                if (view.step, view.versions) == (step, self.versions):
                    break
                member = False
            due = member or (view.step >= total and view.outcome != "retry")
            visited = schedule.at(view.step - (view.outcome == "retry")).block
            lacking = {
                i for i, version in enumerate(view.versions) if version not in (self.versions[i], CHANGING)
            }
            if due and not lacking:
                self._discard()
                self._say(f"Caught up with the other sites, at step {view.step}.")
                break
            had |= set(range(len(view.versions))) - lacking
            ready |= bool(epoch) and had | {visited} == set(range(len(self.versions)))
            if not member:
                self._site.abandon(epoch)
                own = Standing(epoch=epoch, step=step, versions=self.versions, whole=self._whole, ready=ready)
                self._site.declare(standing=own)

            wanted = lacking - failed - (set() if due else {visited}) if due or outlook.members else set()
            if idle := not wanted:
                failed = set()
            else:
                # The blocks just trained will stay as they are for longest.
                block = min(wanted, key=lambda i: (i in had, (visited - i) % len(self.versions)))
                if self._fetch(block, outlook):
                    moved_at = time.monotonic()
                else:
                    failed.add(block)
            self._bear(
                outlook, stalled=bool(epoch) and not (outlook.quorum and outlook.members), limited=not epoch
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

        while (final or view.joining) and not served(self._site.look(served)):
            if final and any(self._site.gather(time.monotonic() - began > self._site.timeout).values()):
                break
        if final:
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

    def _bear(self, outlook: Outlook, *, stalled: bool, limited: bool) -> None:
        """Get through a moment of waiting. It counts towards the timeout if `stalled` or `limited`."""
        absent = self._site.named(outlook.absent) or "the others"
        news = stalled and not self._warned
        if news:
            self._say(f"Too few sites are left to go on. Waiting for {absent}.")
        self._warned = stalled
        self._stalled_at = (self._stalled_at or time.monotonic()) if stalled or limited else None
        over = self._stalled_at is not None and time.monotonic() - self._stalled_at > self._site.timeout
        over = any(self._site.gather(over).values())
        self.while_waiting(news or over)
        if over:
            raise LinkError(
                f"waited {self._site.timeout:g} s for {absent}. Once the sites can reach each other, start each "
                "again from its checkpoint"
            )

    def _fetch(self, block: int, outlook: Outlook) -> bool:
        version = outlook.view.versions[block]
        values = self._fetcher.fetch(
            block, version, sorted(outlook.links, key=lambda i: i not in outlook.members)
        )
        if values is None:
            return False
        self._fall_behind()
        self.versions[block] = CHANGING
        self._weights.store(self._weights.flats[block], values)
        self.versions[block] = version
        return True

    def _fall_behind(self) -> None:
        self._discard()
        self._whole = False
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
        self.view = view
        self._site.abandon(view.epoch - 1)
        self._network.regroup(view.epoch, view.members, view.edges)

    def _say(self, message: str) -> None:
        if not self._site.me.shard:
            log.warning(message)
