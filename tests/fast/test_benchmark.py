"""The speed benchmark feeds its contenders fairly, and runs."""

import json
import subprocess
import sys

import pytest

from benchmarks.speed import models, workloads


def test_fresh_data_never_repeats_and_every_feed_has_about_the_same_tokens():
    feeds = workloads.feeds(workloads.load("alpaca", None), batch_size=4, inner_steps=2, visits=5, clients=2)
    fresh = [id(example) for feed in feeds for batch in feed.fresh for example in batch]
    assert len(set(fresh)) == len(fresh) == 2 * 11 * 4
    assert len({id(example) for batch in feeds[0].repeating[1:] for example in batch}) == 8
    tokens = [
        sum(len(example.ids) for batch in batches for example in batch) for feed in feeds for batches in feed
    ]
    assert max(tokens) < 1.02 * min(tokens)


def test_sampled_blocks_have_the_mean_depth_of_all_blocks():
    assert [block.depth for block in models.blocks_of("smollm2-135m", 5)] == [2, 8, 14, 20, 26]


@pytest.mark.slow
def test_every_contender_runs_and_a_second_run_repeats_nothing(tmp_path):
    options = "--models tiny --workloads short --batch-size 2 --blocks 0 --rounds 1"
    command = [
        sys.executable,
        "-m",
        "benchmarks.speed",
        *options.split(),
        "--results",
        tmp_path / "rows.jsonl",
    ]
    first, second = (
        subprocess.run(command, capture_output=True, text=True, check=True).stdout for _ in range(2)
    )
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert len(rows) == 10
    assert all(f"| short | {row['contender']} |" in first for row in rows)
    assert first[first.index("###") :] == second[second.index("###") :]
