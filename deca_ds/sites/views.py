"""What the next view should be: who has dropped out, who comes back, and whose weights count."""

import secrets
from collections.abc import Collection, Iterable, Sequence

import networkx as nx

from deca_ds.sites.attendance import noted
from deca_ds.sites.paxos import Votes
from deca_ds.sites.wire import Report, View

#: Versions of a block: being trained, and not yet trained. All others are random.
CHANGING, ORIGINAL = 0, 1


def new_version() -> int:
    return 2 + secrets.randbits(48)


def members_among(view: View, votes: Votes) -> list[int]:
    """Those of the view's members that have neither restarted nor given up."""
    return [
        site
        for site, vote in sorted(votes.items())
        if site in view.members
        and view.voters.get(site) == vote.life
        and not (vote.standing and vote.standing.epoch >= view.epoch)
    ]


def reports_among(view: View, votes: Votes) -> dict[int, Report]:
    reports = {site: votes[site].report for site in members_among(view, votes)}
    return {site: report for site, report in reports.items() if report and report.epoch == view.epoch}


def is_pressing(view: View, votes: Votes) -> bool:
    """Whether all wait for the run to begin, or most members for a way on after a failure."""
    members, reports = members_among(view, votes), reports_among(view, votes)
    if not members:
        return all(vote.standing for vote in votes.values())
    return 2 * len(reports) > len(members) and not all(report.ok for report in reports.values())


def next_view(
    view: View, votes: Votes, planned: nx.Graph, working: Collection[int], overdue: bool
) -> View | None:
    """None while it is too early. `votes` are of the sites that are alive, and `planned` is the site files' graph.

    `overdue` says that `is_pressing` has held for a whole deadline.
    """
    members, reports = members_among(view, votes), reports_among(view, votes)
    graph = nx.empty_graph(votes)
    graph.add_edges_from((i, j) for i in votes for j in votes[i].links if j in votes and i in votes[j].links)
    if not members:
        linked = overdue or len(graph.edges) >= len(planned.edges)
        return _founded(view, votes, graph) if linked and len(votes) == len(planned) else None
    late = set(members) - set(reports)
    if 2 * len(reports) <= len(members) or (late.intersection(working) and not overdue):
        return None

    def furthest(sites: Iterable[int]) -> Report:
        return max((reports[site] for site in sites), key=lambda report: (report.taken, report.step))

    failed = not all(report.ok for report in reports.values())
    again = failed and view.outcome in ("retry", "resumed") and furthest(reports).taken == view.taken
    if again:
        # Edges only go from here on, so the attempts come to an end even beside a faulty neighbour.
        graph.remove_edges_from(set(map(_ordered, graph.edges)) - set(view.edges))
        graph.remove_edges_from((site, other) for site, report in reports.items() for other in report.blamed)
    kept = _largest_part(graph, reports)
    if failed and not again and len(kept) < len(reports) and not overdue:
        return None  # after a split, links come back one by one

    # A sum that has reached one of those who stay holds for all: the others fetch its result. Any other is
    # abandoned, and its step is not taken again.
    best, closing = furthest(kept), [reports[site] for site in kept if reports[site].closing]
    closed = len(closing) == len(kept) and all(report.ok for report in closing)
    joining, versions = [site for site in kept if reports[site].taken != best.taken], list(view.versions)
    if closed or best.taken is not None:
        versions[best.block] = new_version()
        # A minority does not train on by itself. It waits for others, however much they have to fetch.
        few = 2 * len(kept) <= len(planned)
        ready = (site for site, vote in votes.items() if vote.standing and (few or vote.standing.ready))
        joining += [site for site in ready if site not in kept and set(graph[site]).intersection(kept)]
        # A view that drops a member or ends a failure comes first, or there might never be anyone to wait for.
        if few and not failed and kept == members and set(joining) <= set(kept):
            return None
    changes = {
        "outcome": "closed" if closed else "retry" if closing else "resumed",
        "step": max(reports[site].step for site in kept),
        "taken": None if closed else best.taken,
    }
    return _successor(
        view, votes, graph, {*kept, *joining}, joining=sorted(joining), versions=versions, **changes
    )


def with_attendance(view: View, new: View, votes: Votes, names: Sequence[str]) -> View:
    """If all sites have started again, the record is in the checkpoints that the run goes on from."""
    standing = votes[new.members[0]].standing
    marks = view.attendance or (standing.attendance if standing else {})
    return new.model_copy(
        update={"attendance": noted(marks, [names[site] for site in new.members], new.step)}
    )


def _founded(view: View, votes: Votes, graph: nx.Graph) -> View | None:
    """With no member left, the sites that have come furthest carry on, and the others catch up with them."""
    standings = {
        site: v.standing for site, v in votes.items() if v.standing and v.standing.epoch == view.epoch
    }
    if len(standings) < len(votes) or not nx.is_connected(graph):
        return None
    merit = {
        site: (own.whole, own.step, own.closing, own.versions, own.state) for site, own in standings.items()
    }
    _, step, _, versions, _ = best = max(merit.values())
    members = _largest_part(graph, [site for site in votes if merit[site] == best])
    return _successor(view, votes, graph, members, outcome="founded", step=step, versions=versions)


def _successor(
    view: View, votes: Votes, graph: nx.Graph, members: Collection[int], **changes: object
) -> View:
    voters = view.voters | {site: vote.life for site, vote in votes.items()}
    edges = sorted(map(_ordered, graph.subgraph(members).edges))
    return View.model_validate(
        {"epoch": view.epoch + 1, "voters": voters, "members": sorted(members), "edges": edges} | changes
    )


def _largest_part(graph: nx.Graph, sites: Collection[int]) -> list[int]:
    return min(
        map(sorted, nx.connected_components(graph.subgraph(sites))), key=lambda part: (-len(part), part)
    )


def _ordered(edge: tuple[int, int]) -> tuple[int, int]:
    return min(edge), max(edge)
