"""The benchmark of time to a given loss tunes its peers, and reads the time off correctly."""

import math

import pytest

from benchmarks.time_to_loss.methods import PEERS
from benchmarks.time_to_loss.search import match, time_to, tune
from benchmarks.time_to_loss.trial import Result, Trial, Trials
from tests.ranks import run_ranks
from tests.training.runs import write_model, write_topics


class Lawful(Trials):
    """The loss falls by one at each doubling of the examples, and DECA needs a third of the peer's."""

    def _measure(self, trial, to_beat):
        loss = -math.log2(trial.examples * (3 if trial.method == "deca" else 1))
        if trial.method != "deca":
            loss += abs(math.log2(trial.settings["lr"] / PEERS["lora"].rate / 8)) + (trial.batch_size != 2)
        return Result(trial.examples, loss, loss + 1 if loss < to_beat else None)


def test_a_peer_gets_its_best_rate_and_batch_and_the_ratio_is_of_equal_losses(tmp_path):
    trials, start = Lawful(tmp_path, tmp_path / "trials.jsonl"), Trial("lora", "text", 256)
    assert len({trial.settings["lr"] for trial, _ in tune(trials, start)}) >= 4
    found = match(trials, start, 256)
    assert (found.trial.batch_size, found.trial.settings["lr"], found.bound) == (
        2,
        8 * PEERS["lora"].rate,
        "",
    )
    assert found.peer.seconds / found.seconds == pytest.approx(3)
    assert time_to(trials, Trial("deca", "text", 256), "test", -99) == (2048, ">")


def _losses(folder):
    trials, start = (
        Trials(folder, folder / "trials.jsonl"),
        Trial("deca", "ag_news", 0, model=str(folder / "model")),
    )
    found = {
        name: start._replace(method=name, examples=96, settings={"lr": 1e-2}) for name in ("deca", *PEERS)
    }
    return trials.run(start).test, {name: trials.run(trial).test for name, trial in found.items()}


def test_every_method_learns(tmp_path):
    write_model(tmp_path / "model", num_hidden_layers=4)
    write_topics(tmp_path / "ag_news_train.csv", 360, seed=0)
    ((before, after),) = run_ranks(1, _losses, tmp_path)
    assert all(loss < before - 0.05 for loss in after.values()), after
