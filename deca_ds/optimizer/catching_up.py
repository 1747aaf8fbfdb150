"""What a site holds, and how it gets what the members hold, while they train on."""

import time
from collections.abc import Callable
from typing import Any

from torch import Tensor

from deca_ds.algorithm.tiles import fingerprint
from deca_ds.errors import LinkError
from deca_ds.exchange.network import Network
from deca_ds.optimizer.backlog import Backlog
from deca_ds.optimizer.fetching import Fetcher, adapters_version
from deca_ds.optimizer.membership import Need
from deca_ds.optimizer.visits import Visits
from deca_ds.sites.gateway import Outlook
from deca_ds.sites.transport import SiteTransport
from deca_ds.sites.views import CHANGING, new_version
from deca_ds.sites.wire import Standing, View


class Waiting:
    """A site's patience with the others. Collective among its ranks."""

    def __init__(self, site: SiteTransport, meanwhile: Callable[[Need], None]) -> None:
        self._site, self._meanwhile = site, meanwhile
        self._stalled_at: float | None = None
        self._warned = False

    def bear(self, outlook: Outlook, *, stalled: bool, limited: bool, outside: bool = False) -> None:
        """Get through a moment of waiting. It counts towards the timeout if `stalled` or `limited`."""
        absent = self._site.named(outlook.absent) or "the others"
        news = stalled and not self._warned
        if news:
            self._site.say(f"Too few sites are left to go on. Waiting for {absent}.")
        self._warned = stalled
        self._stalled_at = (self._stalled_at or time.monotonic()) if stalled or limited else None
        over = self._stalled_at is not None and self._site.since(self._stalled_at, self._site.timeout)
        self._meanwhile("now" if news or over else "when due" if outside else "never")
        if stalled or outside:
            self._site.require_unfinished()
        if over:
            raise LinkError(
                f"waited {self._site.timeout:g} s for {absent}. Once the sites can reach each other, start each "
                "again from its checkpoint"
            )


class Holdings:
    def __init__(self, site: SiteTransport, network: Network, visits: Visits) -> None:
        self._site, self._visits = site, visits
        #: A name for the weights of each block; empty until the blocks are settled.
        self.versions: list[int] = []
        #: Whether the blocks are all from one moment of the run.
        self.whole = True
        #: Whether the step at hand, the last of its visit, has been taken, and only the closing is left.
        self.closing = False
        self.attendance: dict[str, list[int]] = {}
        #: By version, adapters that have been fetched and not yet taken.
        self._adapters: dict[int, list[Tensor]] = {}
        self.fetcher = Fetcher(site, visits, network.layouts, self.versions)

    def catch_up(self, waiting: Waiting, *, within: int | None = None) -> View | None:
        """Fetch blocks from neighbours until a view takes this site in.

        A member that has only missed a sum may try `within` its view, and get None in place of giving way.
        """
        site, schedule = self._site, self._visits.schedule
        backlog, epoch, block, moved_at = Backlog(self.versions, schedule), -1, None, 0.0
        held = self._state_fingerprint()
        while True:
            outlook = site.look(lambda now: block is not None or now.view.epoch != epoch)  # noqa: B023
            view, listed, step = outlook.view, site.me.client in outlook.members, self._visits.steps
            if view.epoch != epoch:
                epoch, moved_at = view.epoch, time.monotonic()
            # Members wait for a site that they have taken in, so it gives way if it gets nowhere.
            member = listed and not site.since(moved_at, site.deadline)
            if listed and not member and epoch == within:
                return None
            if member and view.outcome == "founded":
                if (view.step, view.versions) == (step, self.versions):
                    break
                member = False
            backlog.update(view)
            paused = member or (view.step >= (schedule.total_steps or 0) and view.outcome != "retry")
            # They come last, and count only together with the visited block's state.
            last = paused and backlog.lacking <= ({backlog.visited} if view.taken is not None else set())
            waits = last and not self._has_adapters(outlook)
            if paused and not backlog.lacking and not waits:
                self._take_adapters(view)
                if view.taken is None:
                    self._visits.state = None
                behind = f", though this site had reached step {step}" * (view.step < step)
                site.say(f"Caught up with the other sites, at step {view.step}{behind}.")
                break
            if not member:
                site.abandon(epoch)
                own: dict[str, Any] = {"versions": self.versions, "whole": self.whole, "state": held}
                own["attendance"] = self.attendance
                site.declare(
                    standing=Standing(
                        epoch=epoch, step=step, closing=self.closing, ready=backlog.ready, **own
                    )
                )
            # With no member left, the run may have to go on from what this site holds.
            begun = next(
                (i for i, version in enumerate(view.versions) if self.fetcher.begun == (i, version)), None
            )
            block = backlog.next(paused=paused, begun=begun) if paused or outlook.members else None
            if (
                block is not None
                and not waits
                and self._fetch(block, outlook, view.taken if block == backlog.visited else None)
            ):
                moved_at, held = time.monotonic(), self._state_fingerprint()
            stalled = bool(epoch) and not (outlook.quorum and outlook.members)
            waiting.bear(outlook, stalled=stalled, limited=not epoch, outside=not member)
        self.whole = True
        self.fetcher.publish_adapters(view)
        return view

    def fall_behind(self) -> None:
        self._visits.state, self.closing = None, False
        if CHANGING in self.versions:
            # Half trained, so no other site has the like.
            own = min(self._site.gather(new_version()).values())
            self.versions[:] = [own if version == CHANGING else version for version in self.versions]

    def _fetch(self, block: int, outlook: Outlook, taken: int | None) -> bool:
        """Given the steps `taken` in it, the block comes with its state."""
        visits, view = self._visits, outlook.view
        tensors = self.fetcher.fetch(block, view.versions[block], _donors(outlook), state=taken is not None)
        if tensors is None:
            return False
        self.fall_behind()
        self.whole, self.versions[block] = taken is not None, CHANGING
        visits.store(visits.flats[block], tensors[0].to(visits.flats[block].device))
        if taken is not None:
            self.closing = view.outcome == "retry"
            visits.steps = view.step - self.closing
            state = visits.open()
            state.taken.fill_(taken)
            for buffer, values in zip(state.lent, tensors, strict=True):
                buffer.copy_(values)
            self._take_adapters(view)
        self.fetcher.publish(block, view.versions[block])
        return True

    def _has_adapters(self, outlook: Outlook) -> bool:
        """Those of the view, in the model or set aside for it. Tries to fetch them otherwise."""
        view, wanted = outlook.view, adapters_version(outlook.view)
        level = self.whole and (view.step, view.versions) == (self._visits.steps, self.versions)
        if not self._visits.adapters or level or wanted in (self.fetcher.adapters_version, *self._adapters):
            return True
        tensors = self.fetcher.fetch_adapters(view, _donors(outlook))
        self._adapters = {wanted: tensors} if tensors else {}
        return bool(tensors)

    def _take_adapters(self, view: View) -> None:
        if (adapters := self._visits.adapters) and (tensors := self._adapters.get(adapters_version(view))):
            self.fetcher.adapters_version = CHANGING
            adapters.take(tensors)
        self._adapters = {}
        self.fetcher.publish_adapters(view)

    def _state_fingerprint(self) -> int:
        """Checkpoints of one step differ if a sum reached only some of the sites."""
        state = self._visits.state
        trained = self._visits.rule.lockstep and state and state.taken
        return (
            sum(self._site.gather(int(fingerprint(state.master)) if state and trained else 0).values())
            % 2**63
        )


def _donors(outlook: Outlook) -> list[int]:
    return sorted(outlook.links, key=lambda site: site not in outlook.members)
