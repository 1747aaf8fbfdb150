"""Sites as real processes, each a launch of its own."""

import os
import signal
import time

import networkx as nx
import psutil
import pytest
import torch

import deca_ds
from benchmarks.loopback_sites import Wires, write_sites
from deca_ds.optimizer.catching_up import Holdings
from deca_ds.training.engines import Engine
from tests import toys
from tests.dropin import tiny
from tests.ranks import run_ranks
from tests.threads import in_thread
from tests.training.runs import TOPICS, command, distance, flags, metrics, summary, write_model, write_topics

EARLY, LATE, STEPS = 11, 40, 80
DEADLINE = 3


def _outside_ports():
    listening = psutil.Process().net_connections("tcp")
    return [one.laddr.port for one in listening if one.status == "LISTEN" and one.laddr.ip == "127.0.0.2"]


def _own_script(kind, file, folder):
    from transformers import Trainer, TrainingArguments

    world = deca_ds.init_distributed(site=file, timeout=120)
    model, data, ports = (
        tiny.make_model(),
        tiny.make_data(8 + 8 * world.client, world.client),
        _outside_ports(),
    )
    settings = {"lr": 1e-2, "layers_per_block": 1, "total_steps": 14, "inner_steps": 3, "epsilon": "off"}
    if kind == "trainer":
        options = {"max_steps": 14, "learning_rate": 1e-2, "per_device_train_batch_size": 2, "save_steps": 4}
        config = tiny.config(3, inner_steps=3, epsilon="off") | {"gradient_clipping": "auto"}
        arguments = TrainingArguments(
            str(folder), deepspeed=config, report_to=[], dataloader_pin_memory=False, **options
        )
        trainer = Trainer(model=model, args=arguments, train_dataset=data)
        trainer.train()
        trainer.save_model(str(folder))
        return ports
    if kind == "deepspeed":
        engine = toys.engine(model, 2, settings)
    else:
        optimizer = deca_ds.DECA(toys.shard(model, model.model.layers), **settings)
    for _ in range(4):  # more steps than the run has
        for batch in torch.utils.data.DataLoader(data, batch_size=2):
            if kind == "deepspeed":
                engine.backward(engine(**batch).loss)
                engine.step()
            else:
                model(**batch).loss.backward()
                optimizer.step()
    weights = {k: v.full_tensor() if kind == "fsdp2" else v for k, v in model.state_dict().items()}
    if world.shard == 0:
        model.save_pretrained(folder, state_dict=weights)
    return ports


def test_sites_of_three_sizes_and_interfaces_train_one_model_through_one_port_each(tmp_path):
    files = write_sites(tmp_path, nx.path_graph(3), dial_only=[2], host="127.0.0.2")
    kinds = {"trainer": 2, "deepspeed": 1, "fsdp2": 3}
    sites = [
        in_thread(run_ranks, ranks, _own_script, kind, file, tmp_path / kind)
        for (kind, ranks), file in zip(kinds.items(), files, strict=True)
    ]
    assert [sum(map(len, site.result())) for site in sites] == [1, 1, 0]
    first, *others = (tiny.saved(tmp_path / kind) for kind in kinds)
    assert all(tiny.same(first, other) for other in others) and not tiny.unchanged(first)


def _train(run, hold):
    """Pauses at the steps in `hold` until the test lets it go on, and says when it begins to catch up."""
    step, catch_up, output = Engine.step, Holdings.catch_up, run["output"]

    def stepping(engine, batch):
        if (steps := engine.optimizer.steps) in hold:
            (output / f"at-{steps}").write_text(str(os.getpid()))
            _until((output.parent / f"go-{steps}").exists)
        time.sleep(0.1 * (steps >= LATE))
        return step(engine, batch)

    def catching_up(*args, **options):
        (output / "catching-up").touch()
        return catch_up(*args, **options)

    Engine.step, Holdings.catch_up = stepping, catching_up
    return command(flags(**run))


def _until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def start(run, hold=(), ranks=1):
    return in_thread(run_ranks, ranks, _train, run, hold)


def site_runs(folder, graph, wires=None):
    files, labels = write_sites(folder, graph, dial_only=[1], deadline=DEADLINE, wires=wires), list(TOPICS)
    common = {"model": write_model(folder / "model"), "max_steps": STEPS, "inner_steps": 5, "lr": 0.01}
    common |= {"eval_data": write_topics(folder / "test.csv", 60, 9), "layers_per_block": 1, "save_every": 4}
    common["epsilon"] = "off"
    return [
        common
        | {"site": file, "output": folder / f"out-{site}", "timeout": 120}
        # No site has all of the labels.
        | {
            "data": write_topics(
                folder / f"{site}.csv", 40 + site, site, [labels[site % 3], labels[site % 3 - 1]]
            )
        }
        for site, file in enumerate(files)
    ]


def finish(runs, sites):
    outcomes = [site.result(120)[0] for site in sites]
    for run, outcome in zip(runs, outcomes, strict=True):
        assert outcome.code == 0, outcome.text
        assert distance(run["output"], runs[0]["output"]) == 0
        assert summary(run["output"])["eval"]["accuracy"] == 1
    return [outcome.text for outcome in outcomes]


@pytest.mark.parametrize(
    ("mishap", "victim"),
    [
        pytest.param(mishap, victim, marks=[pytest.mark.slow] * ((mishap, victim) != ("killed", 0)))
        for mishap in ("killed", "stopped", "cut off")
        for victim in range(4)
    ],
)
def test_of_four_sites_one_fails_and_rejoins(tmp_path, mishap, victim):
    wires = Wires()
    runs = site_runs(tmp_path, nx.cycle_graph(4), wires)
    ranks = [2 if site == 0 and mishap == "killed" else 1 for site in range(4)]
    sites = [start(run, [EARLY] if site == victim else [LATE], ranks[site]) for site, run in enumerate(runs)]
    own, other = runs[victim]["output"], runs[victim - 1]["output"]
    _until(lambda: (own / f"at-{EARLY}").exists() and (own / f"at-{EARLY}").read_text())
    process = psutil.Process(int((own / f"at-{EARLY}").read_text()))
    {"killed": process.kill, "stopped": process.suspend, "cut off": lambda: wires.cut.add(victim)}[mishap]()
    (tmp_path / f"go-{EARLY}").touch()
    (own / "catching-up").unlink()

    _until((other / f"at-{LATE}").exists)
    if mishap == "killed":
        sites[victim].exception(60)
        sites[victim] = start(runs[victim] | {"resume": True}, ranks=ranks[victim])
    elif mishap == "stopped":
        process.resume()
    wires.cut.clear()
    _until((own / "catching-up").exists)
    (tmp_path / f"go-{LATE}").touch()

    texts = finish(runs, sites)
    assert f"Lost site-{victim}" in texts[victim - 1] and f"site-{victim} joined" in texts[victim - 1]
    steps = [row["step"] for row in metrics(own)]
    assert steps[-1] == STEPS and LATE not in steps and len(metrics(other)) == STEPS


def test_the_last_site_saves_and_waits_and_all_start_again_from_the_furthest_checkpoint(tmp_path):
    runs = site_runs(tmp_path, nx.path_graph(2))
    sites = [start(runs[0], [EARLY - 2]), start(runs[1], [EARLY])]
    pids = []
    for run, step in zip(runs, (EARLY - 2, EARLY), strict=True):
        mark = run["output"] / f"at-{step}"
        _until(lambda mark=mark: mark.exists() and mark.read_text())
        pids.append(int(mark.read_text()))
        if step != EARLY:
            (tmp_path / f"go-{step}").touch()
    os.kill(pids[1], signal.SIGKILL)
    _until(lambda: list(runs[0]["output"].glob("checkpoints/client-0/step-00000012-*/rank-0.json")))
    os.kill(pids[0], signal.SIGTERM)
    (outcome,) = sites[0].result(60)
    assert outcome.code == 1 and "Waiting for site-1" in outcome.text and "saved at step 12" in outcome.text

    texts = finish(runs, [start(run | {"resume": True}) for run in runs])
    assert "Resuming from step 12" in texts[0] and "Caught up" in texts[1]
