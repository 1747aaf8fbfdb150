"""What a site can read in the sums that pass through it."""

import copy
import json
from collections import defaultdict
from contextlib import closing
from threading import Barrier
from unittest.mock import patch

import networkx as nx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import deca_ds
from benchmarks.loopback_sites import write_sites
from deca_ds.errors import ConfigError
from deca_ds.exchange.masks import LARGEST, Garbled, Masks
from deca_ds.sharding.common_ranges import CommonRange
from deca_ds.sites.config import KeyPair
from deca_ds.sites.pair_keys import pair_keys
from deca_ds.sites.transport import SiteTransport
from deca_ds.sites.wire import View
from deca_ds.transport.base import SUM
from tests import toys
from tests.sites.network import site_world
from tests.threads import in_threads

WORDS, WIDTH, STEPS = 512, 16, 4
SIZE = WORDS * WIDTH


def summed(shares, tallies, keys=None):
    """Each site's total and tally, with the integers added up here in place of a network."""
    keys = keys or [KeyPair.new() for _ in shares]
    view = View(epoch=1, members=[*range(len(keys))], voters=dict.fromkeys(range(len(keys)), 7))
    public, posted, meeting = [key.public for key in keys], {}, Barrier(len(keys))

    def site(me):
        def add_up(parts, dtype):
            ((values, _),) = parts
            posted[me] = values.clone()
            meeting.wait()
            values.copy_(torch.stack([*posted.values()]).sum(0, dtype=dtype))
            meeting.wait()

        shared = {other: bytes.fromhex(key) for other, key in pair_keys(keys[me], public, view)}
        values, tally = shares[me].clone(), tallies[me].clone()
        Masks(me, shared).sum([(values, CommonRange({}, slice(0, len(values))))], tally, 0, add_up)
        return values, tally

    return in_threads(site, range(len(keys)))


@given(
    st.integers(3, 6), st.sampled_from([1, 7, 70_000]), st.integers(-9, 6), st.booleans(), st.integers(0, 99)
)
def test_the_masks_cancel_and_the_total_never_wraps(sites, size, power, alike, seed):
    torch.manual_seed(seed)
    shares = (torch.ones(sites, size) if alike else torch.randn(sites, size)) * 10.0**power
    shares[:, 1::3] = 0
    tallies = torch.randint(256, (sites, 5)).float()
    (total, tally), *others = summed(shares, tallies)
    assert all(torch.equal(total, other) for other, _ in others) and torch.equal(tally, tallies.sum(0))
    bound = shares.abs().amax(1).sum().item() + sites * 2**-32
    torch.testing.assert_close(
        total.double(), shares.double().sum(0), rtol=2**-23, atol=sites * bound * 2**-30
    )
    assert not total[1::3].any()


def test_numbers_that_no_scale_holds_are_cut_or_left_out():
    shares = torch.tensor([[1e30, torch.nan, 2], [0, 1, -torch.inf], [0, 2, 4]])
    assert summed(shares, torch.zeros(3, 1))[0][0].tolist() == [LARGEST, 3, 6]


def test_masks_that_do_not_cancel_are_noticed_before_any_gradient_is_sent():
    keys = [KeyPair.new() for _ in range(3)]
    keys[2] = keys[2]._replace(secret=KeyPair.new().secret)
    with pytest.raises(Garbled):
        summed(torch.ones(3, 4), torch.zeros(3, 1), keys)


def words_of(site):
    return torch.arange(10) * 3 + 100 * site


def eavesdrop(files, saved=None, **settings):
    """Sites train an embedding, each on the same words at every step. Gives what each sent, and their states."""
    sent, post = defaultdict(list), SiteTransport.post

    def listening(transport, stamp, sends, receives):
        if stamp.phase == SUM:
            sent[transport.me.client] += [x[:SIZE].clone() for x in sends.values() if len(x) >= SIZE]
        return post(transport, stamp, sends, receives)

    def train(site):
        model = torch.nn.Embedding.from_pretrained(torch.ones(WORDS, WIDTH), freeze=False)
        with closing(site_world(files[site])) as world:
            optimizer = deca_ds.DECA(
                model, world=world, total_steps=STEPS, inner_steps=STEPS, epsilon="off", **settings
            )
            if saved:
                model.load_state_dict(saved[site][0])
                optimizer.load_state_dict(saved[site][1])
            while optimizer.steps < STEPS:
                if optimizer.steps == 2:
                    state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
                model(words_of(site)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        return *state, model.weight.detach()

    with patch.object(SiteTransport, "post", listening):
        return sent, in_threads(train, range(len(files)))


def read_words(message):
    """The rows that stand out, as a curious neighbour would find them."""
    sizes = message.view(WORDS, WIDTH).double().abs().mean(1)
    return set(torch.nonzero(sizes > 2 * sizes.median())[:, 0].tolist())


def test_a_partial_sum_gives_away_no_word_where_a_plain_one_gives_all(tmp_path):
    files = write_sites(tmp_path, nx.path_graph(3))
    with patch("deca_ds.optimizer.elastic.FEWEST_MASKED", 4):
        plain, expected = eavesdrop(files)
    assert [read_words(message) for message in plain[0]] == [set(words_of(0).tolist())] * STEPS
    masked, found = eavesdrop(files)
    assert [read_words(message) for message in masked[0] + masked[2]] == [set()] * 2 * STEPS
    assert masked[0][0].nbytes == plain[0][0].nbytes
    torch.testing.assert_close(found[0][2], expected[0][2])


def test_no_mask_comes_twice_though_steps_are_taken_again(tmp_path):
    """The gradient is the same every time, so a mask that came twice would give the same number twice."""
    files = write_sites(tmp_path, nx.path_graph(3))
    first, states = eavesdrop(files)
    resumed, results = eavesdrop(files, states)
    messages = torch.cat([*first[0], *first[2], *resumed[0], *eavesdrop(files)[0][0]])
    assert len(messages) == (3 * STEPS + 2) * SIZE
    assert len(messages.unique()) > len(messages) - 20
    assert torch.equal(results[0][2], states[0][2])


def test_every_view_and_every_life_has_keys_of_its_own():
    keys = [KeyPair.new() for _ in range(3)]
    views = [
        View(epoch=epoch, members=[0, 1, 2], voters=dict(enumerate(lives)))
        for epoch, lives in [(1, (5, 5, 5)), (2, (5, 5, 5)), (1, (6, 5, 5)), (1, (5, 6, 6))]
    ]
    assert len({key for view in views for _, key in pair_keys(keys[0], [k.public for k in keys], view)}) == 8


def test_a_site_that_lacks_a_key_stops_all_unless_they_gossip(tmp_path):
    files, models = write_sites(tmp_path, nx.path_graph(3), deadline=1), [toys.toy() for _ in range(3)]
    files[2].write_text(json.dumps(json.loads(files[2].read_text()) | {"further": []}))

    def train(site, **settings):
        with closing(site_world(files[site])) as world:
            return (
                toys.Client(models[site], "plain", world=world, total_steps=3, **settings)
                .train(3)
                .optimizer.steps
            )

    def refused(site):
        with pytest.raises(ConfigError, match=r"site-2 needs .* lacks that of site-0\. .*`deca-ds job`"):
            train(site)

    in_threads(refused, range(3))
    assert in_threads(lambda site: train(site, signal="tracking"), range(3)) == [3] * 3
