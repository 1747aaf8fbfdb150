"""A returning site copies blocks from a neighbour."""

import time
from unittest.mock import patch

import networkx as nx
import pytest
import torch

import deca_ds
from benchmarks.loopback_sites import Wires, write_sites
from deca_ds.algorithm.schedule import Schedule
from deca_ds.optimizer import fetching
from deca_ds.optimizer.backlog import Backlog
from deca_ds.sites import wire
from deca_ds.sites.links import Links
from tests import toys
from tests.sites.network import site_world
from tests.threads import in_thread, in_threads


def test_an_interrupted_fetch_goes_on_where_it_ended_and_with_another_neighbour(tmp_path):
    files, models = write_sites(tmp_path, nx.complete_graph(3), deadline=0.5), [toys.toy() for _ in range(3)]
    trained = torch.randn_like(models[0].table.weight)
    worlds = in_threads(site_world, files)
    *donors, taker = in_threads(
        lambda i: deca_ds.DECA(models[i], world=worlds[i]).membership.holdings, range(3)
    )
    for model, donor in zip(models, donors, strict=False):
        model.table.weight.data.copy_(trained)
        donor.versions[:] = taker.versions[:] = [5]
    send, served = Links.send, []

    def first_donor_dies_after_three_chunks(links, key, head, body=b""):
        if isinstance(parcel := wire.parse(head), wire.Parcel):
            if parcel.source[0] == 0 and len(served) >= 3:
                return
            if isinstance(parcel.content, wire.Data):
                served.append((parcel.source[0], parcel.content.header[2]))
        send(links, key, head, body)

    with (
        patch.object(Links, "send", first_donor_dies_after_three_chunks),
        patch.object(fetching, "CHUNK", 32),
    ):
        assert taker.fetcher.fetch(0, 4, [0, 1]) is None and not served
        assert taker.fetcher.fetch(0, 5, [0]) is None and taker.fetcher.begun == (0, 5)
        assert torch.equal(taker.fetcher.fetch(0, 5, [1])[0], trained.view(-1))
    assert served == [(0, 0), (0, 1), (0, 2), (1, 3), (1, 4), (1, 5)]
    for world in worlds:
        world.close()


def test_a_block_that_is_begun_comes_first_and_the_visited_one_only_in_a_pause():
    backlog = Backlog([1, 1, 1, 1], Schedule.fit(4, 3, 24))
    backlog.update(wire.View(epoch=5, outcome="closed", step=15, versions=[7, 7, 7, 7]))
    assert [backlog.next(paused=False, begun=None) for _ in range(4)] == [0, 3, 2, None]
    assert [backlog.next(paused=False, begun=2) for _ in range(3)] == [2, None, 2]
    assert backlog.next(paused=True, begun=None) == 1 and not backlog.ready


@pytest.mark.slow
def test_a_block_of_an_8b_model_crosses_the_link_though_it_is_cut_on_the_way(tmp_path):
    """Two layers of Llama-3.1-8B: fetched in bfloat16, then averaged in float32. Needs 8 GB."""
    size, wires = 2 * 218_112_000, Wires()
    worlds = in_threads(site_world, write_sites(tmp_path, nx.path_graph(2), deadline=4, wires=wires))
    models = [torch.nn.ParameterList([torch.zeros(size, dtype=torch.bfloat16)]) for _ in worlds]
    donor, taker = in_threads(
        lambda i: deca_ds.DECA(models[i], world=worlds[i], max_block_size=size), range(2)
    )
    trained = models[0][0].data.view(-1, 1000).copy_(torch.randn(1000)).view(-1)
    trained[::4099] = torch.randn(len(trained[::4099]))
    donor.membership.holdings.versions[:], fetcher = [5], taker.membership.holdings.fetcher

    attempt = in_thread(fetcher.fetch, 0, 5, [0])
    while not fetcher._draft or len(fetcher._draft[2]) < 13:
        time.sleep(0.01)
    wires.cut = {0}
    assert attempt.result(60) is None
    wires.cut, kept = set(), len(fetcher._draft[2])
    with patch.object(worlds[1].site, "post", wraps=worlds[1].site.post) as post:
        while (values := fetcher.fetch(0, 5, [0])) is None:
            assert post.call_count < 20
    assert torch.equal(values[0], trained) and kept >= 13
    del values

    def average(client):
        flat = (donor, taker)[client]._visits.flats[0]
        return (donor, taker)[client]._network.average(flat.load(), flat.ranges, 0, 1)

    began = time.monotonic()
    first, second = in_threads(average, range(2))
    print(f"{2 * first.nbytes * 8e-9 / (time.monotonic() - began):.1f} Gbit/s")
    assert torch.equal(first, second) and torch.equal(first[::4099] * 2, trained[::4099].float())
    for world in worlds:
        world.close()
