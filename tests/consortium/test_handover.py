"""A model between two sites, when the link or the server is at fault."""

import random
import time
from contextlib import contextmanager
from threading import Event

import networkx as nx
import pytest

from benchmarks.loopback_sites import write_sites
from deca_ds.checkpoint.base_model import weights_hash
from deca_ds.checkpoint.model_card import ModelCard
from deca_ds.errors import CheckpointError, LinkError
from deca_ds.sites import handover
from deca_ds.sites.job import read_site
from deca_ds.sites.links import Links
from deca_ds.training.model_sharing import Offer, fetch_model
from tests.threads import in_thread
from tests.training.runs import write_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), hidden_size=256, intermediate_size=1024)


@contextmanager
def served(folder, model, renamed=None, weights=None):
    """By a site that only dials out. Yields the other."""
    server, asker = map(read_site, write_sites(folder, nx.path_graph(2), dial_only=[0]))
    files = {(renamed or {}).get(path.name, path.name): path for path in sorted(model.iterdir())}
    card = ModelCard(base_model="base", base_on_hub=False, steps=1, prompt={}, data={}, settings={})
    card.weights = weights or weights_hash(model)
    offer = Offer(card=card, files={name: path.stat().st_size for name, path in files.items()})
    stop = Event()
    serving = in_thread(
        handover.serve, server, "", offer.model_dump_json().encode(), list(files.values()), stop.is_set
    )
    try:
        yield asker
    finally:
        stop.set()
        serving.result(10)


def test_lost_messages_are_asked_for_again(tmp_path, model, monkeypatch):
    # By chance: a fixed period can fall on the same request in every retry.
    send, chance = Links._send, random.Random(0)
    monkeypatch.setattr(handover, "_PATIENCE", 1.5)  # or the server would dial anew between its announcements
    monkeypatch.setattr(Links, "_send", lambda *args: chance.random() > 1 / 7 and send(*args))
    with served(tmp_path, model) as site:
        fetch_model(tmp_path / "got", site, None, 30, base=False)
    assert all((tmp_path / "got" / path.name).read_bytes() == path.read_bytes() for path in model.iterdir())


@pytest.mark.parametrize(
    "name",
    ["../config.json", "additional_chat_templates/../../x.jinja", "modeling_x.py", "pytorch_model.bin"],
)
def test_only_a_model_s_own_files_are_taken(tmp_path, model, name):
    with (
        served(tmp_path, model, {"tokenizer.json": name}) as site,
        pytest.raises(CheckpointError, match="no file of"),
    ):
        fetch_model(tmp_path / "got", site, None, 30, base=False)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["site-0", "site-1"]


def test_weights_without_their_hash_are_not_kept(tmp_path, model):
    with (
        served(tmp_path, model, weights="0" * 64) as site,
        pytest.raises(CheckpointError, match="their hash"),
    ):
        fetch_model(tmp_path / "got", site, None, 30, base=False)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["site-0", "site-1"]


def test_with_nobody_serving_it_says_whom_to_ask(tmp_path):
    site, began = read_site(write_sites(tmp_path, nx.path_graph(2))[0]), time.monotonic()
    with pytest.raises(LinkError, match="one of site-1 to serve"):
        fetch_model(tmp_path / "got", site, None, 1, base=False)
    assert time.monotonic() - began >= 1
