"""Agreement on views, with no network: votes are read late, in any order, and sites restart."""

import random

import networkx as nx

from deca_ds.sites import paxos, views
from deca_ds.sites.wire import Report, Standing, View, Vote


def test_no_two_sites_ever_hold_different_views_of_one_epoch():
    assert sum(views_decided(random.Random(seed)) for seed in range(20)) > 300


def views_decided(chance):
    sites = chance.randint(2, 5)
    # What each site has of every site's vote, with its age, and the one view seen for each epoch.
    known = [{site: (0, Vote(life=site))} for site in range(sites)]
    decided, leaders = {}, [0]
    for clock in range(1, 6000):
        me, other = chance.randrange(sites), chance.randrange(sites)
        votes = {site: vote for site, (_, vote) in known[me].items()}
        if chance.random() < 0.002:
            known[me] = {me: (clock, Vote(life=clock + sites))}
        elif me != other and chance.random() < 0.6:
            for site, news in known[other].items():
                if site != me and chance.random() < 0.7 and news[0] > known[me].get(site, (-1,))[0]:
                    known[me][site] = news
        else:
            lives = {site: vote.life for site, vote in votes.items()}
            own = View(epoch=votes[me].view.epoch + 1, step=clock, voters=lives)
            if chance.random() < 0.05:
                leaders = chance.sample(range(sites), chance.randint(1, 2))
            vote = paxos.advance(me, votes, sites, lead=me in leaders, propose=lambda own=own: own)
            known[me][me] = clock, vote
            # A view that every site has forgotten binds nobody.
            held = {vote.view.epoch for site in known for _, vote in site.values()}
            decided = {epoch: view for epoch, view in decided.items() if epoch <= max(held)}
            assert decided.setdefault(vote.view.epoch, vote.view) == vote.view
    return len(decided)


GRAPH = nx.cycle_graph(4)
RING = View(
    epoch=4, outcome="closed", versions=[1, 1], voters=dict.fromkeys(range(4), 7), members=[0, 1, 2, 3]
)


def member(site, view=RING, **report):
    told = (
        Report(**{"epoch": view.epoch, "step": 9, "block": 1, "ok": True} | report)
        if report != {"ok": None}
        else None
    )
    return Vote(life=7, view=view, links=[(site - 1) % 4, (site + 1) % 4], report=told)


def test_a_closing_average_holds_only_if_all_who_stay_have_it():
    votes = {site: member(site) for site in range(4)}
    closed = views.next_view(RING, votes, GRAPH, working=range(4), overdue=False)
    assert (closed.outcome, closed.members, closed.versions[0]) == (
        "closed",
        [0, 1, 2, 3],
        1,
    ) and closed.versions[1] > 1
    retry = views.next_view(RING, votes | {2: member(2, ok=False)}, GRAPH, working=range(4), overdue=False)
    assert (retry.outcome, retry.members, retry.versions) == ("retry", [0, 1, 2, 3], [1, 1])


def test_a_late_member_is_awaited_while_it_works_and_until_the_deadline():
    votes = {site: member(site, ok=False) for site in range(3)} | {3: member(3, ok=None)}
    assert views.next_view(RING, votes, GRAPH, working=range(4), overdue=False) is None
    for working, overdue in ((range(3), False), (range(4), True)):
        view = views.next_view(RING, votes, GRAPH, working, overdue)
        assert (view.members, view.edges) == ([0, 1, 2], [(0, 1), (1, 2)])
    alone = {site: member(site, ok=None if site else False) for site in range(4)}
    assert views.next_view(RING, alone, GRAPH, working=[0], overdue=True) is None


def test_a_neighbour_that_spoils_every_attempt_is_cut_off():
    view = RING.model_copy(update={"outcome": "retry", "edges": [(0, 1), (0, 3), (1, 2), (2, 3)]})
    for accuser in (0, 2):
        votes = {site: member(site, view, ok=False, blamed=[3] * (site == accuser)) for site in range(4)}
        view = views.next_view(view, votes, GRAPH, working=range(4), overdue=False)
    assert view.members == [0, 1, 2]


def test_with_no_member_left_the_furthest_whole_state_carries_on_once_all_sites_are_there():
    def returned(site, step, whole=True):
        standing = Standing(epoch=RING.epoch, step=step, versions=[step, 1], whole=whole, ready=False)
        return member(site, ok=None).model_copy(update={"life": 8, "standing": standing})

    votes = {0: returned(0, 5), 1: returned(1, 8), 2: returned(2, 8), 3: returned(3, 9, whole=False)}
    view = views.next_view(RING, votes, GRAPH, working=(), overdue=False)
    assert (view.outcome, view.members, view.step, view.versions) == ("founded", [1, 2], 8, [8, 1])
    assert (
        views.next_view(RING, {site: votes[site] for site in range(3)}, GRAPH, working=(), overdue=True)
        is None
    )
    unlinked = votes | {0: votes[0].model_copy(update={"links": [1]})}
    assert views.next_view(RING, unlinked, GRAPH, working=(), overdue=False) is None
    assert views.next_view(RING, unlinked, GRAPH, working=(), overdue=True).members == [1, 2]
