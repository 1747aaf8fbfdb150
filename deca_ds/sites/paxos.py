"""How the sites agree on the next view: one run of Paxos for each, on votes that all can read.

Nothing here keeps time or sends anything. Safety needs neither: late, lost and stale votes only delay a view.
"""

from collections.abc import Callable, Mapping

from deca_ds.sites.wire import View, Vote

Votes = Mapping[int, Vote]


def has_quorum(view: View, votes: Votes, sites: int) -> bool:
    """A site that has restarted may have forgotten a promise, so it counts only when all sites are there."""
    remembering = sum(view.voters.get(site) == vote.life for site, vote in votes.items())
    return 2 * remembering > sites or len(votes) == sites


def advance(me: int, votes: Votes, sites: int, *, lead: bool, propose: Callable[[], View | None]) -> Vote:
    """This site's next vote. If it should `lead`, `propose` gives a view once there is one to decide."""
    mine = votes[me]
    newest = max((vote.view for vote in votes.values()), key=lambda view: view.epoch)
    if newest.epoch > mine.view.epoch:
        return _entered(mine, newest)
    peers = {site: vote for site, vote in votes.items() if vote.view.epoch == mine.view.epoch}
    ballot = max(vote.promised for vote in peers.values())
    offer = next((v.accepted for v in peers.values() if v.accepted and v.accepted[0] == ballot), None)
    if (mine.promised, mine.accepted) != (ballot, offer or mine.accepted):
        return mine.model_copy(update={"promised": ballot, "accepted": offer or mine.accepted})

    if mine.accepted:
        backers = {site: vote for site, vote in peers.items() if vote.accepted == mine.accepted}
        if has_quorum(mine.view, backers, sites):
            return _entered(mine, mine.accepted[1])
    if lead and ballot[1:] != (me, mine.life):
        return mine.model_copy(update={"promised": (ballot[0] + 1, me, mine.life)})
    promises = {site: vote for site, vote in peers.items() if vote.promised == ballot}
    if lead and not offer and has_quorum(mine.view, promises, sites):
        earlier = [vote.accepted for vote in promises.values() if vote.accepted]
        if view := max(earlier, key=lambda accepted: accepted[0])[1] if earlier else propose():
            return mine.model_copy(update={"accepted": (ballot, view)})
    return mine


def _entered(vote: Vote, view: View) -> Vote:
    return vote.model_copy(update={"view": view, "promised": (0, 0, 0), "accepted": None})
