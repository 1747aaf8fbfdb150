"""What a curious site can tell from the totals, on real links."""

import json
import math
from contextlib import closing
from unittest.mock import patch

import networkx as nx
import numpy as np
import pytest
import torch
from scipy import stats

import deca_ds
from benchmarks.loopback_sites import write_sites
from deca_ds.errors import ConfigError
from deca_ds.privacy import noise
from deca_ds.privacy.accounting import epsilon_of
from deca_ds.privacy.clipping import Book
from deca_ds.privacy.terms import Terms
from deca_ds.rules.exact import Exact
from deca_ds.sites.transport import SiteTransport
from deca_ds.transport.base import SUM
from tests import toys
from tests.privacy.steps import begin
from tests.sites.faults import Fault, Story
from tests.sites.network import site_world
from tests.sites.test_masks import WIDTH, WORDS, read_words, words_of
from tests.threads import in_threads


def totals(folder, sites, loss_of, steps, leaves_at=None, **settings):
    """Sites train an embedding on one unit each. Gives the first site's mechanism, and for each step its members, the
    total, and the noise that it added itself."""
    files, found, real = write_sites(folder, nx.cycle_graph(sites), deadline=1), [], noise.Noised.sum

    def watched(exchange, values, tally=None):
        inner, before = exchange.inner, values.clone()

        def noting(noisy, tally):
            own.append(noisy - before)
            type(inner).sum(inner, noisy, tally)

        own = []
        with patch.object(inner, "sum", noting):
            real(exchange, values, tally)
        if inner._site.me.client == 0:
            found.append((exchange.clients, values * sites, own[0]))

    def train(site):
        model = torch.nn.Embedding.from_pretrained(torch.ones(WORDS, WIDTH), freeze=False)
        with closing(site_world(files[site])) as world:
            optimizer = deca_ds.DECA(
                model, world=world, total_steps=steps, inner_steps=steps, clip_norm=1, **settings
            )
            optimizer.privacy.sampler(Terms(sites, 1.0, 1e-5, "row"), np.arange(1), np.ones(1, int))
            while optimizer.steps < (leaves_at if leaves_at and site == sites - 1 else steps):
                optimizer.privacy.clip([0], lambda: loss_of(model, site), torch.Tensor.backward, mixed=False)
                optimizer.step()
        return optimizer.privacy.mechanism

    with patch.object(noise.Noised, "sum", watched):
        return in_threads(train, range(sites))[0], found


def test_the_total_gives_away_no_word(tmp_path):
    def loss_of(model, site):
        return model(words_of(site)).sum()

    _, found = totals(tmp_path / "private", 3, loss_of, 4)
    everyone = {word for site in range(3) for word in words_of(site).tolist()}
    assert len(read_words(sum(total for _, total, _ in found)) & everyone) <= 1
    with patch("deca_ds.optimizer.private.share_of", lambda *_: 1e-4):
        _, found = totals(tmp_path / "bare", 3, loss_of, 4)
    assert read_words(found[0][1]) >= everyone


@pytest.mark.parametrize("sites", [2, 4])
def test_the_noise_is_whole_without_one_site_s_share_and_after_a_drop_out(tmp_path, sites):
    mechanism, found = totals(tmp_path, sites, lambda model, _: 0 * model.weight.sum(), 6, 3 * (sites > 2))
    assert [members for members, *_ in found] == ([4, 4, 4, 3, 3] if sites > 2 else [2] * 6)
    for _, total, own in found:
        assert (total - own).std() == pytest.approx(mechanism.noise, rel=0.05)
    assert abs(torch.corrcoef(torch.stack([found[0][1], found[1][1]]))[0, 1]) < 0.07


def empirical_epsilon(folder, steps=2):
    """Each of many canaries has the gradient of one element. Another site takes its own noise off the totals.

    Gives a lower bound, at 99.99%, on the epsilon that tells elements with a canary from those without, and the stated
    one. This is the one-shot estimate of Andrew et al. (2023).
    """
    canaries, size, real = 4000, WORDS * WIDTH, Book.clipped

    def planted(book, shapes, limit):
        """The clipping is that of the first canary. The others are copies of it, in other places."""
        sums = real(book, shapes, limit)
        for values in sums.values():
            values.view(-1)[1:canaries] = values[0, 0]
        return sums

    with patch.object(Book, "clipped", planted):
        mechanism, found = totals(
            folder, 3, lambda model, site: (site == 1) * 50 * model.weight[0, 0], steps, epsilon=3
        )
    seen = sum(total - own for _, total, own in found)
    shift = (seen[:canaries].mean() - seen[canaries:].mean()) / seen[canaries:].std()
    mu = float(shift) - stats.norm.ppf(0.9999) * math.sqrt(1 / canaries + 1 / (size - canaries))
    return epsilon_of({mechanism._replace(noise=1 / mu): 1}, 1e-5), epsilon_of({mechanism: steps}, 1e-5)


def test_canaries_give_an_epsilon_below_the_stated_one_unless_the_noise_is_halved(tmp_path):
    found, stated = empirical_epsilon(tmp_path / "whole")
    assert 0.4 * stated < found < stated
    with patch("deca_ds.optimizer.private.share_of", lambda *given: noise.share_of(*given) / 2):
        found, stated = empirical_epsilon(tmp_path / "halved")
    assert found > stated


def test_sampling_follows_no_seed():
    def first_draw():
        torch.manual_seed(0)
        np.random.seed(0)
        return begin(deca_ds.DECA(toys.toy(), epsilon=8, seed=0), 200, 0.5).draw(8, 1, mixed=True)

    assert first_draw() != first_draw()


def test_each_step_is_in_the_ledger_before_it_is_sent(tmp_path):
    post, lines = SiteTransport.post, {}

    def checking(transport, stamp, sends, receives):
        if stamp.phase == SUM and sends:
            lines.setdefault(
                (transport.me.client, stamp.step), len(transport.ledger.read_bytes().splitlines())
            )
        return post(transport, stamp, sends, receives)

    with patch.object(SiteTransport, "post", checking):
        totals(tmp_path, 3, lambda model, _: model.weight.sum(), 3)
    assert all(lines[site, step] == step + 1 for site in range(3) for step in range(3))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "draws its own batches"),
        ({"signal": "tracking"}, "gossip"),
        ({"rule": Exact}, "a rule of your own"),
    ],
)
def test_what_has_no_guarantee_is_refused_before_anything_is_sent(tmp_path, settings, cause):
    files, models = write_sites(tmp_path, nx.path_graph(2)), [toys.toy() for _ in range(2)]

    def refused(site):
        with (
            closing(site_world(files[site])) as world,
            pytest.raises(ConfigError, match=f'{cause}.*epsilon="off"'),
        ):
            toys.Client(models[site], "plain", world=world, total_steps=3, epsilon=None, **settings).train(1)
        return world.transport.sent_bytes

    assert in_threads(refused, range(2)) == [0, 0]


@pytest.mark.parametrize("preset", ["default", pytest.param("wan", marks=pytest.mark.slow)])
def test_private_sites_end_on_one_model_after_faults_and_pay_for_failed_steps(tmp_path, preset):
    faults = [Fault("kill", 1, 14, 1.0), Fault("cut", 2, 40, 1.0, (2,))]
    story = Story(tmp_path, nx.complete_graph(4), faults, epsilon=8, preset=preset, pause=0.05)
    first, *others = story.run()
    story.assert_sums_were_whole()
    assert all(torch.equal(first[name], other[name]) for other in others for name in first)
    for site, file in enumerate(story.files):
        charged = list(map(json.loads, (file.parent / "ledger.jsonl").read_bytes().splitlines()))
        assert len(charged) == sum(site in sites for sites in story.sums.values())
    assert min(map(len, story.sums.values())) < 4
