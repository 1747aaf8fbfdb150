"""Membership between sites, which drop out and come back.

A majority decides who goes on, and from what: at each block's end, and in lockstep also after a sum that failed,
or that asked for a returning site to be taken in.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from deca_ds.algorithm.schedule import Position
from deca_ds.algorithm.topology import Topology, among, build_topology
from deca_ds.config import DecaConfig, OwnGraph
from deca_ds.errors import CheckpointError, ConfigError
from deca_ds.exchange.base import Exchange, Wrapper
from deca_ds.exchange.masks import Garbled, Masks
from deca_ds.exchange.network import Network
from deca_ds.optimizer.catching_up import Holdings, Waiting
from deca_ds.optimizer.membership import Membership
from deca_ds.optimizer.visits import Visits
from deca_ds.rules import Rule
from deca_ds.sharding.state import BlockState, Buffers
from deca_ds.sites.attendance import spans
from deca_ds.sites.gateway import Outlook
from deca_ds.sites.pair_keys import FEWEST_MASKED
from deca_ds.sites.transport import SiteTransport
from deca_ds.sites.views import CHANGING, ORIGINAL
from deca_ds.sites.wire import Report, View
from deca_ds.transport.base import Missed
from deca_ds.world import World
from deca_ds.world.agreement import require_same_weights


class _Abandoned(Exception):
    """Ends a rule's step at its sum, before it has changed anything."""


class _WholeSums(Wrapper):
    """A sum reaches all ranks of this site, or none. It also tells all sites if one wishes for a new view."""

    def __init__(self, inner: Exchange, site: SiteTransport, network: Network, wish: bool) -> None:
        super().__init__(inner)
        self._site, self._network, self.wish, self.failed = site, network, wish, False

    def sum(self, values: Tensor, tally: Tensor | None = None) -> None:
        tally = values.new_empty(0) if tally is None else tally
        numbers, missed = torch.cat([tally, tally.new_full((1,), self.wish)]), 0
        try:
            self.inner.sum(values, numbers)
        except (Missed, Garbled):
            self._site.abandon(self._network.epoch)  # so that nobody waits for the rest of it
            missed = 1
        news = self._network.total(torch.stack([numbers[-1], numbers.new_tensor(missed)]))
        self.wish, self.failed = map(bool, news.tolist())
        if self.failed:
            raise _Abandoned
        tally.copy_(numbers[:-1])


class Elastic(Membership):
    """Every method that waits is collective among the site's ranks."""

    def __init__(self, world: World, network: Network, visits: Visits) -> None:
        super().__init__(world, network, visits)
        assert world.site
        self._site = world.site
        self.holdings = Holdings(world.site, network, visits)
        #: None until this site has first taken part.
        self.view: View | None = None
        self._failed = self._wished = self._left = False
        #: Returning sites that this one has spoken for in this visit. One that cannot get in waits for its end.
        self._invited: set[int] = set()
        self._down: set[tuple[int, int]] = set()

    @staticmethod
    def topology(world: World, config: DecaConfig) -> Topology:
        assert world.site
        require_closing_average(config)
        if config.topology != DecaConfig.model_fields["topology"].default:
            raise ConfigError("the site files say which sites are neighbours; drop 'topology'")
        return build_topology(OwnGraph(edges=world.site.roll.edges), world.clients)

    @staticmethod
    def buffers(rule: Rule) -> Buffers:
        """Sites do not meet to save. Unless they are in lockstep, their agreed model is that of the visit's start."""
        return Membership.buffers(rule) if rule.lockstep else {**Membership.buffers(rule), "start": "weights"}

    def _compare(self) -> None:
        """A site that returns is held to what the run began with, whatever it has worked out since."""
        if self._visits.schedule.total_steps is None:
            raise ConfigError("sites must know when the run ends; set 'total_steps', the same at all of them")
        if self.origin is None:
            self.check_weights()
        super()._compare()
        require_same_weights(self._world, self.origin or {}, sites=True)
        if self._masked:
            self._site.require_keys()
        self.holdings.versions[:] = self._versions()

    def ready(self) -> bool:
        before = self._visits.steps
        if not self.view or self._failed or self._wished:
            self._regroup(closing=False)
        return self._visits.steps == before and not self._complete

    def enter(self) -> Position:
        """The run's last step closes its block, since sites do not meet afterwards."""
        position, left = self._visits.position, (self._visits.schedule.total_steps or 0) - self._visits.steps
        self.holdings.versions[position.block] = self.holdings.fetcher.adapters_version = CHANGING
        self._site.note_work()
        return position._replace(length=min(position.length, position.inner + left))

    def attempt(self, step: Callable[[Exchange], None], exchange: Exchange) -> None:
        returning = self._site.returning() - self._invited
        self._invited |= returning
        sums = _WholeSums(exchange, self._site, self._network, bool(returning))
        with suppress(_Abandoned):
            step(sums)
        if self._visits.rule.lockstep:
            self._failed, self._wished = sums.failed, sums.wish

    def close(self, state: BlockState) -> None:
        self._regroup(closing=True)

    def leave(self) -> None:
        if self.view and not self._complete and not self._left:
            self._site.say(
                f"This site leaves at step {self._visits.steps} of {self._visits.schedule.total_steps}, so its model "
                "is not the one that the others will end with. Let every site's loop run until optimizer.steps "
                "reaches 'total_steps'."
            )
        self._left = True
        self._site.hang_up()

    def agreed(self, block: int, state: BlockState | None) -> Tensor:
        if state is None:
            return self._visits.flats[block].load()
        return state.masters() if self._visits.rule.lockstep else state.lasting["start"]

    def agreed_whole(self, own: Tensor, block: int) -> Tensor:
        return own

    def state_dict(self) -> dict[str, Any]:
        held = {"versions": self._versions(), "whole": self.holdings.whole, "closing": self.holdings.closing}
        return {"origin": self.origin, "attendance": self.holdings.attendance} | held

    def load_state_dict(self, saved: dict[str, Any] | None) -> None:
        if self.view and not self._complete:
            raise CheckpointError(
                "a site cannot go back while the others train on; load before the first step"
            )
        if saved:
            self.origin, self.holdings.whole = saved["origin"], saved["whole"]
            self.holdings.versions[:], self.holdings.closing = saved["versions"], saved["closing"]
            self.holdings.attendance = saved.get("attendance", {})

    @property
    def attendance(self) -> dict[str, list[tuple[int, int]]]:
        return {name: [] for name in self._site.roll.names} | spans(
            self.holdings.attendance, self._visits.steps
        )

    def _versions(self) -> list[int]:
        """Clients that saved in one launch have no versions, and hold the same blocks at the same step."""
        return list(self.holdings.versions) or [ORIGINAL + self._visits.steps] * len(self._visits.flats)

    @property
    def _masked(self) -> bool:
        return is_masked(self._visits.rule, self._world.clients)

    @property
    def _complete(self) -> bool:
        return self._visits.steps >= (self._visits.schedule.total_steps or 0)

    def _regroup(self, *, closing: bool) -> None:
        """Until a view has this site as a member, with nothing to close. Only then does a visit's last step count."""
        visits, retrying = self._visits, False
        while True:
            view, waiting = None, Waiting(self._site, self.while_waiting)
            if self.view:
                self.holdings.closing = closing
                view = self._vote(closing, waiting)
            if view is None or self._site.me.client in view.joining:
                # If the only site that got a sum is lost too, the others can still go on without that sum.
                within = view.epoch if view and not retrying else None
                caught_up = self.holdings.catch_up(waiting, within=within)
                view, retrying = caught_up or view, caught_up is None
            else:
                retrying = False
            assert view
            self._adopt(view)
            retry = view.outcome == "retry"
            closing = self.holdings.closing = retry or (view.outcome == "founded" and self.holdings.closing)
            self._failed, self._wished = retrying, False
            visits.go_to(view.step - retry)
            self._serve(view, joining=not retrying)
            # Those that a run was founded anew without, or that gave way, must make a majority first.
            few = 2 * len(view.members) <= self._world.clients and visits.rule.lockstep and not self._complete
            if not (closing or retrying or few):
                return

    def _vote(self, closing: bool, waiting: Waiting) -> View | None:
        """Report, and do as the next view says. None if the others have gone on without this site."""
        site, visits, epoch = self._site, self._visits, self._network.epoch
        state, block, step = visits.open(), visits.position.block, visits.steps + closing
        self.holdings.fetcher.forget()
        mean, failed = None, self._failed
        if closing and not failed:
            try:
                mean = self._closing_mean(state, step)
            except Missed:
                failed = True
        # A neighbour that has not heard of the reason must not wait for this site in another sum.
        blamed = site.abandon(epoch) if failed or not closing else []
        failures, blames = zip(*site.gather((failed, blamed)).values(), strict=True)
        own: dict[str, Any] = {
            "ok": not any(failures),
            "blamed": sorted(set().union(*blames)),
            "closing": closing,
        }
        taken = int(state.taken) if visits.rule.lockstep else None
        site.declare(report=Report(epoch=epoch, step=step, block=block, taken=taken, **own))
        while (outlook := site.look(lambda outlook: outlook.view.epoch > epoch)).view.epoch == epoch:
            waiting.bear(outlook, stalled=not outlook.quorum, limited=True)
        view = outlook.view
        if site.me.client not in outlook.members:
            site.say("The other sites have gone on without this one.")
            self.holdings.fall_behind()
            return None
        if view.outcome == "closed":
            assert mean is not None
            visits.close(state, mean, step)
            self._invited = set()
        if site.me.client not in view.joining and (view.outcome == "closed" or view.taken is not None):
            self.holdings.fetcher.publish(block, view.versions[block])
            self.holdings.fetcher.publish_adapters(view)
        return view

    def _serve(self, view: View, *, joining: bool) -> None:
        """Keep the weights as they are while `joining` sites fetch them; at the run's end, then hang up."""
        site, began, final = self._site, time.monotonic(), self._complete
        site.declare(standing=None, settled=view.epoch)

        def served(outlook: Outlook) -> bool:
            awaited = set(outlook.fetching)
            return not (awaited if final else awaited.intersection(view.joining, outlook.members))

        unsaved = final
        while (final or (joining and view.joining)) and not served(site.look(served)):
            self.while_waiting("now" if unsaved else "never")
            unsaved = False
            if final and site.since(began, site.timeout):
                break
        if final:
            site.hang_up()

    def _adopt(self, view: View) -> None:
        site, before = self._site, set(self.view.members if self.view else view.members)
        if lost := before - set(view.members):
            site.say(f"Lost {site.named(lost)}; {site.named(view.members)} go on.")
            if self._masked and len(view.members) < FEWEST_MASKED == self._world.clients:
                site.say("Two sites can each read the other's gradient in their sum, masked or not.")
        if back := set(view.joining) - {site.me.client} - (before if view.taken is not None else set()):
            site.say(f"{site.named(back)} joined at step {view.step}.")
        planned = site.roll.graph.subgraph(view.members).edges
        down = {(min(edge), max(edge)) for edge in planned} - set(view.edges)
        for edge in sorted(down - self._down):
            site.say(f"Going on without the link between the sites {site.named(edge)}.")
        self.view, self._down, self.holdings.attendance = view, down, view.attendance
        site.abandon(view.epoch - 1)
        # Sums of what is unsent, with and without a site, would give that site's away.
        for state in (self._visits.state, self._visits.adapters and self._visits.adapters.state):
            if state:
                state.forget_own()
        if site.me.client in view.members:  # a site may return just for the finished model
            self._network.regroup(view.epoch, among(view.members, view.edges))
            self._network.masks = Masks(site.me.client, site.pair_keys(view)) if self._masked else None


def is_masked(rule: Rule, sites: int) -> bool:
    return rule.lockstep and sites >= FEWEST_MASKED


def require_closing_average(config: DecaConfig) -> None:
    if not config.closing_average:
        raise ConfigError(
            "sites agree on their members and weights at the closing average; turn 'closing_average' on"
        )


def membership_for(world: World) -> type[Membership]:
    return Elastic if world.site else Membership
