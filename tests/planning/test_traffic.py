"""The plan's steps, blocks, data and bytes against real runs."""

from typing import get_args
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from deca_ds import DECA, simulate
from deca_ds.adapters.factors import adaptable
from deca_ds.config import ClosingCompression, Compression, GraphName
from deca_ds.exchange import mixer, summing
from deca_ds.planning.traffic import count_traffic
from tests.planning.plans import plan
from tests.toys import THRIFTY
from tests.training.runs import summary, train


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        (
            1,
            [
                {"transport": "local", "clients": 3, "dirichlet": 0.3, "eval_data": None},
                {"transport": "local", "preset": "paper", "max_steps": 7, "inner_steps": 3},
                {"transport": "local", "preset": "wan", "rounds": 1, "freeze_embeddings": True},
                {"transport": "local", "epsilon": 8, "passes": 1, "eval_data": None},
                {"transport": "local", "epsilon": 8, "max_steps": 3, "preset": "wan"},
            ],
        ),
        (
            5,
            [
                {"shards": [2, 3], "sharding": ["zero", "fsdp2"], "max_steps": 12, "preset": "wan"},
                {"shards": [2, 3], "passes": 0.5, "max_block_size": 5000, "batch_size": 2},
            ],
        ),
    ],
    ids=["threads", "sharded"],
)
def test_a_run_does_what_its_plan_said(inputs, tmp_path, ranks, cases):
    runs = [inputs | case | {"output": tmp_path / str(index)} for index, case in enumerate(cases)]
    train(ranks, *runs)
    for run in runs:
        planned, real = plan(**run), summary(run["output"])
        assert real["sent_bytes"] > 0
        for key in ("steps", "blocks", "examples", "label_counts", "spectral_gap", "sent_bytes"):
            assert planned[key] == real[key], key


@given(
    clients=st.integers(1, 6),
    steps=st.integers(1, 14),
    settings=st.fixed_dictionaries(
        {
            "topology": st.sampled_from(get_args(GraphName)),
            "gossip_every": st.integers(1, 3),
            "inner_steps": st.none() | st.integers(1, 5),
        }
    ),
    coding=st.just({"closing_average": False})
    | st.fixed_dictionaries(
        {
            "compression": st.sampled_from(get_args(Compression)),
            "closing_compression": st.sampled_from(get_args(ClosingCompression)),
        },
        optional={"signal": st.just("paper")},
    )
    | st.sampled_from([THRIFTY | {"gossip_every": 10}, {"stagger": True}, {}]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
@pytest.mark.parametrize("sums", [False, True])
def test_bytes_are_exact_on_any_graph_and_schedule(sums, clients, steps, settings, coding, dtype):
    if sums:
        settings, coding = (
            settings | {"gossip_every": 1, "topology": settings["topology"].removeprefix("one-peer-")},
            {"adapter_rank": steps % 4, "gradient_rank": clients % 3},
        )

    def client(model, world):
        optimizer = DECA(model, world=world, total_steps=steps, layers_per_block=1, **settings | coding)
        for _ in range(steps):
            model(torch.ones(20, dtype=dtype)).sum().backward()
            optimizer.step()
        optimizer.finish()
        return optimizer, world.transport.sent_bytes

    # Small enough to cut these blocks into several messages.
    with patch.object(mixer, "CHUNK_BUDGET", 512), patch.object(summing, "SMALLEST_CHUNK", 32):
        model = nn.Sequential(nn.Linear(20, 30), nn.Linear(30, 7), nn.Linear(7, 3)).to(dtype)
        optimizers, sent = zip(*simulate(model, clients, client), strict=True)
        own = optimizers[0]
        adapted = adaptable(model, own.shards.shapes, own.config.rank)
        layouts = [own.shards.layout] * clients
        planned = count_traffic(
            own.rule, own.blocks, own.schedule, own.topology, layouts, dtype.itemsize, adapted
        )
    assert (planned.total, planned.busiest_client) == (sum(sent), max(sent))
