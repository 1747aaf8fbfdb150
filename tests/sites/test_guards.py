"""What a site refuses: strangers, malformed messages, unsafe keys, and settings that cannot work."""

import json
import logging
import stat
from contextlib import closing, suppress
from unittest.mock import patch

import networkx as nx
import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.loopback_sites import write_sites
from deca_ds.cli.main import main
from deca_ds.errors import ConfigError, DisagreementError, LinkError
from deca_ds.sites import wire
from deca_ds.sites.channel import FRAGMENT, Channel
from deca_ds.sites.config import KeyPair, read_keys
from deca_ds.sites.job import read_site
from deca_ds.sites.links import MAX_FRAME_BYTES, Links
from deca_ds.sites.probe import examine_links
from deca_ds.transport.base import GOSSIP, SUM, Peer, Stamp
from tests import toys
from tests.sites.faults import STEPS, Story
from tests.sites.network import site_world
from tests.sites.test_faults import assert_one_trained_model
from tests.threads import in_thread, in_threads


def test_keys_are_private_and_never_replaced(tmp_path, capsys):
    assert main(["keys", str(tmp_path / "a"), "--name", "a", "--address", "192.0.2.7:7400"]) == 0
    entry = json.loads(capsys.readouterr().out.splitlines()[-1])
    secret = (tmp_path / "a/secret.key").read_text()
    assert stat.S_IMODE((tmp_path / "a/secret.key").stat().st_mode) == 0o600
    assert entry.keys() == {"name", "public_key", "address"} and entry["public_key"] not in secret
    assert main(["keys", str(tmp_path / "a"), "--name", "a"]) == 1
    assert "never replaced" in capsys.readouterr().err and (tmp_path / "a/secret.key").read_text() == secret


OTHER = {"name": "b", "public_key": "ab" * 32}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"neighbours": []}, "'neighbours' is empty"),
        ({"neighbors": []}, "did you mean 'neighbours'"),
        ({"neighbours": [{"name": "b", "address": "b:1"}]}, "public_key' is required"),
        ({"neighbours": [OTHER | {"public_key": "none"}]}, "64 hexadecimal digits"),
        ({"neighbours": [OTHER, OTHER]}, "the same key"),
        ({"neighbours": [OTHER], "listen": None}, "nobody can dial"),
        ({"listen": "7400"}, "write HOST:PORT"),
        ({"listen": "192.0.2.1:7400"}, "cannot listen on 192.0.2.1:7400"),
        ({"secret_key": "absent"}, "cannot read .*absent"),
        ({"secret_key": "site.json"}, "does not hold a key"),
    ],
)
def test_a_faulty_site_file_is_refused_with_the_cause(tmp_path, change, message):
    file = write_sites(tmp_path, nx.path_graph(2))[0]
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ConfigError, match=message):
        site_world(file)


def test_a_key_that_others_can_read_is_refused(tmp_path):
    file = write_sites(tmp_path, nx.path_graph(2))[0]
    file.with_name("secret.key").chmod(0o644)
    with pytest.raises(ConfigError, match="chmod 600"):
        site_world(file)


def test_a_site_that_never_comes_is_named(tmp_path):
    with pytest.raises(LinkError, match="for site-1 to come up"):
        site_world(write_sites(tmp_path, nx.path_graph(2))[0], timeout=0.2)


@pytest.mark.parametrize(
    ("own", "error", "message"),
    [
        (
            lambda site: {"lr": 0.1 * site},
            DisagreementError,
            r"sites site-0 and site-1 differ .*: lr \(0.0 against",
        ),
        (
            lambda site: {"shift": site == 2},
            DisagreementError,
            "site-0 and site-2 differ in their starting weights",
        ),
        (lambda site: {"total_steps": None}, ConfigError, "set 'total_steps'"),
        (lambda site: {"preset": "paper"}, ConfigError, "turn 'closing_average' on"),
        (lambda site: {"topology": "star"}, ConfigError, "drop 'topology'"),
    ],
)
def test_settings_that_cannot_work_stop_every_site(tmp_path, own, error, message):
    files, models = write_sites(tmp_path, nx.path_graph(3), deadline=1), [toys.toy() for _ in range(3)]

    def start(site):
        chosen = {"total_steps": 9} | own(site)
        models[site].out.weight.data += chosen.pop("shift", 0)
        with closing(site_world(files[site])) as world, pytest.raises(error, match=message):
            toys.Client(models[site], "plain", world=world, **chosen).train(1)

    in_threads(start, range(3))


def test_strangers_get_nothing_and_disturb_nothing(tmp_path, caplog):
    story = Story(tmp_path, nx.path_graph(2), deadline=2)
    target, stranger = read_site(story.files[0]), KeyPair.new()
    with (
        closing(Links(stranger, {read_keys(target).public: target.listen}, 0.2)) as links,
        zmq.Context() as plain,
    ):
        unencrypted = plain.socket(zmq.DEALER)
        unencrypted.connect(f"tcp://{target.listen}")
        run, heard = in_thread(story.run), []
        while not run.done():
            links.greet()
            links.probe(read_keys(target).public, b"")
            with suppress(zmq.Again):
                unencrypted.send_multipart([b"P", b""], zmq.NOBLOCK)
            heard += links.receive(0.05)
        assert not heard and not links.echoes(read_keys(target).public) and not unencrypted.poll(0)
        unencrypted.close(linger=0)
    assert_one_trained_model(run.result())
    assert f"its key {stranger.public} is not a neighbour's" in caplog.text


@pytest.mark.parametrize("harm", ["truncated", "oversized", "stale", "garbled", "forged", "not finite"])
@pytest.mark.parametrize(("signal", "phase"), [("exact", SUM), ("tracking", GOSSIP)])
def test_a_neighbours_bad_messages_are_refused_while_training_goes_on(tmp_path, caplog, harm, signal, phase):
    story, send, sent = Story(tmp_path, nx.cycle_graph(3), deadline=1, signal=signal), Links.send, []
    faulty = read_keys(read_site(story.files[2])).public

    def harmful(links, key, head, body=b""):
        if (
            links.keys.public == faulty
            and b'"kind":"data"' in head
            and wire.parse(head).content.header[3] == phase
        ):
            sent.append((key, head, bytes(body)))
            if len(sent) in (5, 15):
                parcel = wire.parse(head)
                match harm:
                    case "truncated":
                        body = body[:-4]
                    case "not finite":
                        body = b"\xff" * len(body)
                    case "oversized":
                        send(links, key, head, bytes(MAX_FRAME_BYTES + 1))
                    case "stale":
                        for earlier in sent[:-3]:
                            send(links, *earlier[:2], b"\x7f" * len(earlier[2]))
                    case "garbled":
                        send(links, key, head[:-9], body)
                    case "forged":
                        other = 1 - parcel.target[0]
                        send(links, key, wire.encode(parcel.model_copy(update={"source": (other, 0)})), body)
        send(links, key, head, body)

    with patch.object(Links, "send", harmful), caplog.at_level(logging.WARNING):
        assert_one_trained_model(story.run())
    assert len(sent) > 15
    assert ("Refusing malformed messages" in caplog.text) == (harm in ("garbled", "forged"))
    assert (" was not finite" in caplog.text) == (harm == "not finite")
    if harm != "oversized" and (signal, harm) != ("exact", "truncated"):  # a sum is then abandoned
        assert all(taken == list(range(STEPS)) for taken in story.taken)


SAMPLES = [
    wire.Note(
        site="ab" * 32, version=3, entry=wire.Vote(life=5, accepted=((1, 0, 5), wire.View(members=[0])))
    ),
    wire.Note(site="ab" * 32, version=3, entry=wire.Facts(name="a", shards=1, deadline=1, neighbours={})),
    wire.Have(versions={"a": 1}),
    wire.Parcel(
        source=(0, 0), target=(1, 0), content=wire.Data(transfer=(0, 0), header=(0, 0, 0, 0, 4), fragment=0)
    ),
]


@settings(max_examples=300)
@given(st.sampled_from(SAMPLES), st.data())
def test_the_parser_gives_a_valid_message_or_a_value_error(sample, data):
    head = wire.encode(sample)
    assert wire.parse(head) == sample
    start = data.draw(st.integers(0, len(head)))
    patches = st.binary(max_size=4) | st.sampled_from(
        [b"-1", b"9" * 30, b"[" * 5000, b"NaN", b"null", b"1e9"]
    )
    altered = head[:start] + data.draw(patches) + head[start + data.draw(st.integers(0, 3)) :]
    with suppress(ValueError):
        message = wire.parse(altered)
        assert wire.encode(wire.parse(wire.encode(message))) == wire.encode(message)


NUMBERS = st.sampled_from([0, 1, 2, FRAGMENT + 8, 2**62])
IDS = st.tuples(st.integers(-1, 2), st.integers(0, 1))
CONTENTS = st.one_of(
    st.builds(
        wire.Want, transfer=IDS, stamp=st.tuples(*[NUMBERS] * 4), fragments=st.lists(NUMBERS, max_size=3)
    ),
    st.builds(wire.Data, transfer=IDS, header=st.tuples(*[st.just(1)] * 4, NUMBERS), fragment=NUMBERS),
    st.builds(wire.Ask, serial=NUMBERS, sending=st.lists(IDS), receiving=st.lists(IDS)),
    st.builds(wire.Answer, serial=NUMBERS, offered=st.lists(IDS), floor=st.integers(0, 1)),
)


@settings(max_examples=200)
@given(st.lists(st.tuples(CONTENTS, st.sampled_from([0, 8, FRAGMENT, FRAGMENT + 1])), max_size=12))
def test_no_sequence_of_messages_writes_outside_a_transfer_or_completes_a_partial_one(script):
    memory, replies = bytearray(FRAGMENT + 24), []
    channel = Channel(Peer(1, 0), lambda content, body: replies.append(len(body)), lambda peer, stamp: None)
    done = channel.receive(Stamp(1, 1, 1, 1), memoryview(memory)[8:-8])
    channel.send(Stamp(1, 1, 1, 1), memoryview(bytes(8)))
    for content, size in script:
        channel.handle(content, b"\x01" * size, work=0)
    assert not any(memory[:8] + memory[-8:]) and max(replies) <= 8
    assert not done.done() or done.exception() or 0 not in memory[8:-8]


def test_the_doctor_measures_links_and_names_a_silent_neighbour(tmp_path):
    first, second, _ = map(read_site, write_sites(tmp_path, nx.path_graph(3), dial_only=[0]))
    with patch("deca_ds.sites.probe._SECONDS_TIMED", 0.2):
        lines = in_threads(lambda site: list(examine_links(site, wait=2)), [first, second])
    states = [[(state, name) for state, name, _ in own] for own in lines]
    assert states == [[("ok", "site-1")], [("ok", "site-0"), ("PROBLEM", "site-2")]]
    assert "Mbit/s" in lines[0][0][2] and read_keys(second).public in lines[1][1][2]
