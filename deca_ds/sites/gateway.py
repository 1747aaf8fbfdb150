"""What a site's first rank knows of the other sites: who they are, who is alive, and the current view."""

import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

import networkx as nx
from pydantic import BaseModel

from deca_ds.errors import ConfigError, DisagreementError
from deca_ds.sites import paxos, views
from deca_ds.sites.config import MAX_SITES, SiteConfig
from deca_ds.sites.notes import Notes
from deca_ds.sites.wire import Facts, Have, Note, Pulse, View, Vote

#: Seconds.
_NOTICEABLE = 2.0


class Roll(BaseModel):
    """All sites of the run, in the order of their client numbers."""

    keys: list[str]
    names: list[str]
    shards: list[int]
    edges: list[tuple[int, int]]

    @cached_property
    def graph(self) -> nx.Graph:
        return nx.compose(nx.empty_graph(len(self.keys)), nx.Graph(self.edges))


class Outlook(BaseModel):
    view: View
    #: Those of its members that are still there.
    members: list[int]
    quorum: bool
    absent: list[int]
    links: list[int]
    #: Sites that are after the view's weights, and are getting on with it.
    fetching: list[int]


class Gateway:
    def __init__(self, config: SiteConfig, key: str, shards: int, send: Callable[[str, Any], None]) -> None:
        self.key = key
        self.roll: Roll | None = None
        #: See `Pulse`.
        self.work = 0
        #: Whether anything has changed since `deliberate` last ran.
        self.stirred = False
        self._deadline = config.deadline
        neighbours = {neighbour.public_key: neighbour.name for neighbour in config.neighbours}
        self._facts = Facts(name=config.name, shards=shards, deadline=config.deadline, neighbours=neighbours)
        self._vote = Vote(life=views.new_version())
        self._notes = Notes(key, neighbours, send)
        self._notes.write(self._facts)
        self._heard_at: dict[str, float] = {}
        self._worked_at: dict[str, tuple[int, float]] = {}
        self._pressed_at: tuple[int, float] | None = None

    # Before training

    @property
    def newcomer(self) -> bool:
        """Whether it has heard of other sites, but of no run yet."""
        return bool(self._heard_at) and not self._vote.view.epoch

    def call_roll(self) -> Roll | list[str]:
        """All sites that neighbours of neighbours lead to, or the names of those not yet heard from."""
        facts, order = self._notes.read(Facts), [self.key]
        names = {key: name for site in facts.values() for key, name in site.neighbours.items()}
        for key in order:
            order += [
                other for other in (facts[key].neighbours if key in facts else ()) if other not in order
            ]
        if len(order) > MAX_SITES:
            raise ConfigError(f"the site files lead to {len(order)} sites or more; the limit is {MAX_SITES}")
        if missing := [names[key] for key in order if key not in facts]:
            return missing
        for theirs in (facts[key] for key in order):
            for name, remedy in (("protocol", "install the same deca-ds"), ("deadline", "set the same")):
                if getattr(theirs, name) != getattr(self._facts, name):
                    raise DisagreementError(
                        f"{theirs.name} has {name} {getattr(theirs, name):g}, and {self._facts.name} has "
                        f"{getattr(self._facts, name):g}; {remedy} at every site"
                    )
        if facts[self.key].shards != self._facts.shards:
            raise ConfigError(
                f"this site began the run with {facts[self.key].shards} ranks; return with as many"
            )
        if len(order) > 1 and not any(self.key in facts[key].neighbours for key in order):
            raise ConfigError("the other sites began their run without this one; restart them all to add it")
        keys = sorted(order, key=lambda key: (facts[key].name, key))
        pairs = ((i, j) for j, other in enumerate(keys) for i, key in enumerate(keys[:j]))
        self.roll = Roll(
            keys=keys,
            names=[facts[key].name for key in keys],
            shards=[facts[key].shards for key in keys],
            edges=[
                (i, j)
                for i, j in pairs
                if keys[i] in facts[keys[j]].neighbours and keys[j] in facts[keys[i]].neighbours
            ],
        )
        return self.roll

    def answer(self, question: str, value: Any) -> None:
        self._facts = self._facts.model_copy(update={"answers": self._facts.answers | {question: value}})
        self._notes.write(self._facts)

    def answers(self, question: str) -> dict[int, Any]:
        """Of the sites that have given one. In a run under way, the others' are those that it began with."""
        assert self.roll
        facts = self._notes.read(Facts) | {self.key: self._facts}
        given = enumerate(facts[key].answers for key in self.roll.keys)
        return {site: answers[question] for site, answers in given if question in answers}

    # In training

    def declare(self, **changes: Any) -> None:
        """Change this site's vote. Its facts are final from then on, for sites that return to check against."""
        self._notes.write(self._facts, final=True)
        self._cast(self._vote.model_copy(update=changes))
        self.stirred = True

    def leave(self) -> None:
        self._cast(self._vote.model_copy(update={"left": True}))

    def outlook(self) -> Outlook:
        assert self.roll
        view, alive = self._vote.view, self._alive()
        # A site that is still starting does no work that could be seen.
        active = self._working() | {
            site for site, vote in alive.items() if not (vote.settled or vote.standing)
        }
        return Outlook(
            view=view,
            members=views.members_among(view, alive),
            quorum=paxos.has_quorum(view, alive, len(self.roll.keys)),
            absent=[site for site in range(len(self.roll.keys)) if site not in alive],
            links=self._vote.links,
            fetching=[site for site, vote in alive.items() if vote.settled < view.epoch and site in active],
        )

    def presence(self) -> tuple[list[int], list[int]]:
        """The members that are there, and the sites for which this one is waiting."""
        assert self.roll
        outlook, now = self.outlook(), time.monotonic()
        idle = [now - self._worked_at.get(key, (0, 0))[1] for key in self.roll.keys]
        if not outlook.quorum:
            return outlook.members, outlook.absent
        # A site's work goes on rising while it waits for another.
        slow = [site for site in outlook.view.members if idle[site] > _NOTICEABLE]
        awaited = {*slow, *set(outlook.fetching).intersection(outlook.view.joining)}
        me = self.roll.keys.index(self.key)
        return outlook.members, sorted(awaited - {me}) if idle[me] < _NOTICEABLE / 2 else []

    def returning(self) -> set[int]:
        """Neighbours that are ready to be taken in again."""
        assert self.roll
        me, view = self.roll.keys.index(self.key), self._vote.view
        return {
            site
            for site, vote in self._alive().items()
            if vote.standing
            and vote.standing.ready
            and vote.standing.epoch == view.epoch
            and site not in view.members
            and site in self._vote.links
            and me in vote.links
        }

    # Called by the rank's link thread

    def receive(self, neighbour: str, message: Note | Have) -> None:
        if self._notes.receive(neighbour, message) and isinstance(message, Note):
            self._heard_at[message.site] = time.monotonic()
            if isinstance(message.entry, Pulse):
                self._note_work(message.site, message.entry.work)
            else:
                self.stirred = True

    def beat(self) -> None:
        self._notes.write(Pulse(work=self.work))
        self._notes.compare()
        self._note_work(self.key, self.work)
        self.stirred = True

    def deliberate(self, is_up: Callable[[str], bool]) -> None:
        """Take every step towards the next view that the votes allow."""
        self.stirred = False
        if self.roll is None:
            return
        keys, vote = self.roll.keys, None
        links = [site for site, key in enumerate(keys) if key in self._facts.neighbours and is_up(key)]
        while vote is not self._vote:
            self._cast((vote or self._vote).model_copy(update={"links": links}))
            vote = self._next_vote(self.roll)

    def _next_vote(self, roll: Roll) -> Vote:
        me, sites = roll.keys.index(self.key), len(roll.keys)
        view, alive, now = self._vote.view, self._alive(), time.monotonic()
        quorum = paxos.has_quorum(view, alive, sites)
        if not (quorum and views.is_pressing(view, alive)):
            self._pressed_at = None
        elif self._pressed_at is None or self._pressed_at[0] != view.epoch:
            self._pressed_at = view.epoch, now
        overdue = self._pressed_at is not None and now - self._pressed_at[1] > self._deadline

        def propose() -> View | None:
            new = views.next_view(view, alive, roll.graph, self._working(), overdue)
            return new and views.with_attendance(view, new, alive, roll.names)

        return paxos.advance(
            me,
            self._votes(),
            sites,
            # A member leads if there is one: a site that has just started cannot tell who is alive.
            lead=quorum and me == min(views.members_among(view, alive) or alive, default=None),
            propose=propose,
        )

    def _note_work(self, key: str, work: int) -> None:
        if key not in self._worked_at or self._worked_at[key][0] != work:
            self._worked_at[key] = work, time.monotonic()

    def _cast(self, vote: Vote) -> None:
        if vote != self._vote:
            self._vote = vote
            self._notes.write(vote)

    def _votes(self) -> dict[int, Vote]:
        assert self.roll
        votes = self._notes.read(Vote) | {self.key: self._vote}
        return {site: votes[key] for site, key in enumerate(self.roll.keys) if key in votes}

    def _alive(self) -> dict[int, Vote]:
        heard = self._recent(self._heard_at | {self.key: time.monotonic()})
        return {site: vote for site, vote in self._votes().items() if site in heard and not vote.left}

    def _working(self) -> set[int]:
        return self._recent({key: moment for key, (_, moment) in self._worked_at.items()})

    def _recent(self, moments: dict[str, float]) -> set[int]:
        assert self.roll
        since = time.monotonic() - self._deadline
        return {site for site, key in enumerate(self.roll.keys) if moments.get(key, since) > since}
