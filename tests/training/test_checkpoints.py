"""A resumed run ends where the uninterrupted one does, and damage is named."""

import errno
import json
import os
import random
import shutil
import signal
import threading
from contextlib import suppress
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deca_ds.checkpoint.manifest import DamagedError, Manifest
from tests.ranks import run_ranks
from tests.toys import THRIFTY
from tests.training.runs import (
    attempt,
    command,
    distance,
    flags,
    metrics,
    summary,
    train,
    write_model,
    write_topics,
)

# Four blocks of six steps; the checkpoints kept, at steps 15 and 20, are both in the middle of a block.
LENGTH = {"max_steps": 24, "layers_per_block": 1, "save_every": 5}


def unfinished(run, copy):
    shutil.copytree(run, copy)
    shutil.rmtree(copy / "model")
    (copy / "summary.json").unlink()
    return copy


def checkpoint(run, client, step):
    (folder,) = run.glob(f"checkpoints/client-{client}/step-{step:08d}-*")
    return folder


@pytest.fixture(scope="module")
def whole(inputs, tmp_path_factory):
    run = inputs | LENGTH | {"transport": "local", "eps": 1e-5, "output": tmp_path_factory.mktemp("whole")}
    train(1, run)
    return run


def _save_and_resume(runs):
    from deca_ds.world import current_world

    for run in runs:
        outcome = command(flags(**run))
        assert outcome.code == 0, outcome.text
        if current_world().is_leader:
            unfinished(run["output"], run["output"].with_suffix(".resumed"))
        current_world().gather(None)
        outcome = command(flags(**run | {"output": run["output"].with_suffix(".resumed"), "resume": True}))
        assert outcome.code == 0, outcome.text
        assert "Resuming from step 20" in outcome.text or not current_world().is_leader


def test_a_resume_within_a_block_is_bit_exact(inputs, tmp_path):
    stage0 = tmp_path / "zero0.json"
    stage0.write_text('{"zero_optimization": {"stage": 0}}')
    dropping = write_model(tmp_path / "dropping", attention_dropout=0.2, tie_word_embeddings=True)
    variants = {
        "stage3": {"dtype": "bfloat16", "compression": "int4", "closing_compression": "int8"},
        "wan": {"preset": "wan"},
        "thrifty": THRIFTY,
        "stage0": {"deepspeed_config": stage0, "model": dropping, "max_block_size": 5000},
        "fsdp2": {"sharding": "fsdp2", "preset": "paper", "inner_steps": 3},
    }
    common = inputs | LENGTH | {"shards": [2, 1], "batch_size": 2}
    runs = [common | extra | {"output": tmp_path / name} for name, extra in variants.items()]
    run_ranks(3, _save_and_resume, runs)
    for name in variants:
        first, second = tmp_path / name, tmp_path / f"{name}.resumed"
        assert distance(first, second) == 0
        assert [row["client_loss"] for row in metrics(first)] == [
            row["client_loss"] for row in metrics(second)
        ]
        for key in ("tokens", "sent_bytes", "passes", "eval", "eval_before"):
            assert summary(first)[key] == summary(second)[key]


def test_a_resume_may_change_the_rank_count_and_the_sharding(whole, tmp_path):
    sharded = whole | {"transport": "torch", "batch_size": 4, "resume": True, "save_every": 1}
    output = unfinished(whole["output"], tmp_path / "sharded")
    (text,) = train(4, sharded | {"sharding": ["zero", "fsdp2"], "output": output})
    assert "Resuming from step 20" in text
    assert distance(output, whole["output"]) < 1e-5

    back = unfinished(output, tmp_path / "back")
    shutil.rmtree(checkpoint(back, 0, 24))
    (text,) = train(1, whole | {"output": back, "resume": True})
    assert "Resuming from step 23" in text
    assert distance(back, whole["output"]) < 1e-5


def test_only_two_checkpoints_stay_and_they_share_unchanged_blocks(whole):
    assert len(list(whole["output"].glob("checkpoints/client-1/*"))) == 2
    older, newer = (
        {
            path.name.split(".")[1]: path.stat().st_ino
            for path in checkpoint(whole["output"], 1, step).glob("*block*")
        }
        for step in (15, 20)
    )
    assert [older.get(f"block-{index}") == newer[f"block-{index}"] for index in range(4)] == [1, 1, 0, 0]


def flip(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


def test_a_damaged_or_partial_checkpoint_gives_way_to_the_newest_that_all_have(whole, tmp_path):
    harms = {
        "rank-0.block-3.safetensors": flip,
        "rank-0.optimizer.safetensors": lambda path: path.write_bytes(path.read_bytes()[:100]),
        "rank-0.json": lambda path: path.unlink(),
    }
    runs = []
    for name, harm in harms.items():
        runs.append(whole | {"output": unfinished(whole["output"], tmp_path / name), "resume": True})
        harm(checkpoint(tmp_path / name, 1, 20) / name)
    for name, text in zip(harms, train(1, *runs), strict=True):
        assert f"/{name} is" in text and "Resuming from step 15" in text
        assert distance(tmp_path / name, whole["output"]) == 0


def test_a_resume_that_does_not_fit_is_refused_and_harms_nothing(whole, tmp_path):
    run = whole | {"output": unfinished(whole["output"], tmp_path / "run"), "resume": True}
    lost = unfinished(whole["output"], tmp_path / "lost")
    shutil.rmtree(lost / "checkpoints" / "client-1")
    cases = {
        "the model's fingerprint": run | {"model": write_model(tmp_path / "other", seed=1)},
        "the training data's fingerprint": run | {"data": write_topics(tmp_path / "other.csv", 96, seed=5)},
        "lr was": run | {"lr": 0.5},
        "cannot cut it to 22": run | {"max_steps": 22},
        "no checkpoint is whole on every client": run | {"output": lost},
    }
    *refusals, resumed = attempt(1, *cases.values(), run)
    for message, outcome in zip(cases, refusals, strict=True):
        assert outcome.code == 1 and message in outcome.text, outcome.text
    assert resumed.code == 0 and distance(run["output"], whole["output"]) == 0
    assert checkpoint(lost, 0, 20).exists()


def test_a_lengthened_run_is_bit_exact_while_the_prefix_cache_hits(inputs, tmp_path):
    run = inputs | {"transport": "local", "layers_per_block": 1, "inner_steps": 12, "lr_schedule": "constant"}
    run |= {"save_every": 10, "max_steps": 48, "output": tmp_path / "resumed", "adapter_rank": 0}
    train(1, run | {"output": tmp_path / "whole"}, run | {"max_steps": 30}, run | {"resume": True})
    assert (checkpoint(tmp_path / "resumed", 0, 30) / "rank-0.cache.safetensors").stat().st_size > 10_000
    assert distance(tmp_path / "whole", tmp_path / "resumed") == 0


def _until_killed(run, victim, syncs, delay):
    """Dies `delay` seconds after its `syncs`-th flush to disk: within a save, or in the steps after one."""
    from deca_ds.checkpoint import disk

    def sync(path, real=disk.sync, calls=count(1)):  # noqa: B008
        if next(calls) == syncs:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        real(path)

    if int(os.environ["RANK"]) == victim:
        disk.sync = sync
    command(flags(**run))
    threading.Event().wait()


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 50))]
)
def test_a_run_killed_at_a_random_moment_resumes_to_the_same_bits(whole, tmp_path, seed):
    chance, run = random.Random(seed), whole | {"output": tmp_path, "transport": "torch"}
    victim = chance.randrange(2)
    moment = chance.randint(1, 32 if victim else 40), chance.choice([0, chance.uniform(0, 0.05)])
    with suppress(EOFError):
        run_ranks(2, _until_killed, run, victim, *moment, timeout=120)
    train(2, run | {"resume": True})
    assert distance(tmp_path, whole["output"]) == 0
    assert [row["loss"] for row in metrics(tmp_path)] == [row["loss"] for row in metrics(whole["output"])]


def _fill_the_disk(run):
    from deca_ds.checkpoint import saving

    def save_file(tensors, path, real=saving.save_file):
        real(tensors, path)
        if "client-1/step-00000015" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")

    saving.save_file = save_file
    return command(flags(**run))


def test_a_full_disk_stops_the_run_and_leaves_the_last_checkpoint_usable(whole, tmp_path):
    run = whole | {"output": tmp_path}
    (outcome,) = run_ranks(1, _fill_the_disk, run)
    assert outcome.code == 1 and "No space left" in outcome.text and "Traceback" not in outcome.text
    assert not list(checkpoint(tmp_path, 1, 15).iterdir())
    (text,) = train(1, run | {"resume": True})
    assert "Resuming from step 10" in text and distance(tmp_path, whole["output"]) == 0


@given(st.data())
def test_an_altered_manifest_is_refused_or_means_the_same(whole, tmp_path_factory, data):
    source = checkpoint(whole["output"], 0, 20) / "rank-0.json"
    content, path = source.read_bytes(), tmp_path_factory.mktemp("manifest") / source.name
    start = data.draw(st.integers(0, len(content)))
    stop = data.draw(st.sampled_from([start, start + 1, len(content)]))
    spliced = (
        content[:start]
        + data.draw(st.binary(max_size=2) | st.sampled_from([b"7", b"[", b'"']))
        + content[stop:]
    )
    other = json.dumps(
        data.draw(st.lists(st.none()) | st.dictionaries(st.just("version"), st.integers(0, 2)))
    )
    for altered in (spliced, other.encode()):
        path.write_bytes(altered)
        try:
            assert Manifest.read(path) == Manifest.read(source)
        except DamagedError as error:
            assert str(path) in str(error)


def test_a_short_run_is_lengthened_with_the_blocks_that_it_began_with(inputs, tmp_path):
    run = inputs | {"model": write_model(tmp_path / "deep", num_hidden_layers=12), "transport": "local"}
    run |= {"save_every": 5, "output": tmp_path / "run"}
    train(1, run | {"max_steps": 30, "output": tmp_path / "long"}, run | {"max_steps": 10})
    blocks = summary(tmp_path / "run")["blocks"]
    assert blocks != summary(tmp_path / "long")["blocks"]
    (text,) = train(1, run | {"max_steps": 30, "resume": True})
    assert "Resuming from step 10" in text and summary(tmp_path / "run")["blocks"] == blocks
    assert [row["step"] for row in metrics(tmp_path / "run")] == list(range(1, 31))
