"""Parties on loopback, each with its key and data, and a job among them."""

import json

from tests.ranks import free_port, run_ranks
from tests.threads import in_thread
from tests.training.runs import TOPICS, command, typed, write_model, write_topics

NAMES = ("bank", "clinic", "lab")


def keys(folder, name, dials_out=False):
    address = [] if dials_out else ["--address", f"127.0.0.1:{free_port()}"]
    return ["keys", folder / name, "--name", name, *address]


def make_job(folder, names=NAMES, *settings, dials_out=(), epsilon="off"):
    """No party has all of the labels."""
    labels = list(TOPICS)
    write_model(folder / "base")
    for number, name in enumerate(names):
        write_topics(
            folder / f"{name}.csv", 40 + number, number, [labels[number % 3], labels[number % 3 - 1]]
        )
    make = ["job", "make", folder / "job.json", "--sites", *(folder / name / "public.json" for name in names)]
    make += ["--model", folder / "base", "--data", write_topics(folder / "all.csv", 60, 9), "--deadline", 3]
    make += ["--epsilon", epsilon] if epsilon else []
    outcomes = typed(*(keys(folder, name, name in dials_out) for name in names), [*make, *settings])
    assert not any(outcome.code for outcome in outcomes), outcomes
    return outcomes[-1].text


def part(folder, name, **changes):
    own = {"config": folder / "job.json", "site": folder / name / "site.json", "model": folder / "base"}
    return own | {"data": folder / f"{name}.csv", "output": folder / f"out-{name}", "timeout": 100} | changes


def in_background(*words):
    return in_thread(lambda: run_ranks(1, command, list(map(str, words)))[0])


def edit(file, change):
    content = json.loads(file.read_bytes())
    change(content)
    file.write_text(json.dumps(content))
