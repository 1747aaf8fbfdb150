from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deca_ds.data import Batches, hold_out, split
from deca_ds.errors import DataError
from tests.data.samples import chat, encoded, tiny_tokenizer

RECORDS = [{"text": f"{i}{'.' * (i % 17)}", "label": "abcd"[i % 4] * (1 + i % 4)} for i in range(400)]
SEEDS = st.integers(0, 2**32 - 1)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    return encoded(tmp_path_factory.mktemp("batches"), RECORDS)


def unflattened(batch):
    starts = np.flatnonzero(batch["position_ids"][0].numpy() == 0)
    return [tuple(ids) for ids in np.split(batch["input_ids"][0].numpy(), starts[1:])]


@given(st.integers(1, 9), st.integers(0, 40), st.sampled_from([None, 1e-4, 0.25, 50.0]), SEEDS)
def test_a_split_gives_each_example_to_one_client_and_each_client_some(
    examples, clients, more, dirichlet, seed
):
    some = examples.select(slice(clients + more))
    parts = split(some, clients, dirichlet, seed)
    assert len(parts) == clients and min(map(len, parts)) >= (1 if dirichlet else len(some) // clients)
    assert sorted(np.concatenate([part.lines for part in parts])) == some.lines.tolist()
    assert [part.fingerprint for part in parts] == [
        part.fingerprint for part in split(some, clients, dirichlet, seed)
    ]


@pytest.mark.parametrize("dirichlet", [0.05, 0.25, 5.0])
def test_label_shares_have_the_variance_of_the_dirichlet_distribution(examples, dirichlet):
    shares = [
        count / 100
        for seed in range(100)
        for part in split(examples, 4, dirichlet, seed)
        for count in part.label_counts.values()
    ]
    assert np.var(shares) == pytest.approx(0.25 * 0.75 / (4 * dirichlet + 1), rel=0.15)


def test_what_cannot_be_split_is_refused(examples, tmp_path):
    with pytest.raises(DataError, match="among 4 clients"):
        split(examples.select(slice(3)), 4, None, 0)
    with pytest.raises(DataError, match="has none"):
        split(encoded(tmp_path, [{"prompt": "p", "completion": "c"}] * 2), 2, 0.25, 0)
    with pytest.raises(DataError, match="--eval-data"):
        hold_out(examples.select(slice(1)), 0)


def test_a_held_out_conversation_gives_no_turn_to_training(tmp_path):
    rewriting = tiny_tokenizer(
        "{{ messages | length // 2 }}{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    examples = encoded(tmp_path, [{"messages": chat(str(i), *"bcdef")} for i in range(40)], rewriting)
    training, held = hold_out(examples, 0)
    assert (len(training), len(held)) == (38 * 3, 2 * 3)
    assert not set(training.lines) & set(held.lines)


@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3), st.integers(0, 10**6), SEEDS)
def test_a_clients_batch_is_the_same_for_any_number_of_ranks(
    examples, size, shards, accumulation, step, seed
):
    examples = examples.select(slice(11))
    (whole,), *counts = Batches(examples, size * shards * accumulation, seed=seed).at(step)[:3]
    steps = [Batches(examples, size, shard, shards, accumulation, seed).at(step) for shard in range(shards)]
    parts = [unflattened(batch) for taken in steps for batch in taken.micro_batches]
    assert [len(part) for part in parts] == [size] * (shards * accumulation)
    assert sorted(ids for part in parts for ids in part) == sorted(unflattened(whole))
    assert counts == [(whole["labels"] != -100).sum(), whole["input_ids"].numel()]
    assert all([taken.supervised, taken.tokens] == counts for taken in steps)


def test_each_pass_takes_every_example_once_in_a_new_order(examples):
    batches = Batches(examples.select(slice(30)), 4)
    first, second = np.concatenate([batches.indices(step) for step in range(15)]).reshape(2, 30).tolist()
    assert Counter(first) == Counter(second) == Counter(range(30)) and first != second
    assert batches.passes(15) == 2
    assert (
        batches.indices(1).tolist() == first[4:8] != Batches(batches.examples, 4, seed=1).indices(1).tolist()
    )


def test_the_fingerprint_follows_the_content_and_not_the_format(examples, tmp_path):
    table = "Label;Text\r\n" + "".join(f"{record['label']};{record['text']}\r\n" for record in RECORDS)
    assert encoded(tmp_path, table).fingerprint == examples.fingerprint
    assert encoded(tmp_path, table.replace("399", "398")).fingerprint != examples.fingerprint
