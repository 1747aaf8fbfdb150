"""Gradient tracking makes clients with unlike data train as one."""

import pytest
import torch
from torch import nn

import deca_ds

CLIENTS, STEPS = 6, 120


def miss(dtype=torch.float32, shares=(1.0,) * CLIENTS, **settings):
    """How far from the optimum of the summed loss the clients end, with unlike curvatures and optima."""
    generator = torch.Generator().manual_seed(0)
    curvatures = torch.randn(CLIENTS, 256, generator=generator).exp()
    optima = torch.randn(CLIENTS, 256, generator=generator)

    def run(model, world):
        own = {"client_weight": shares[world.client], "inner_steps": STEPS, "betas": (0.5, 0.999)}
        optimizer = deca_ds.DECA(model, world=world, **own, **settings)
        for step in range(STEPS):
            optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / STEPS)
            (curvatures[world.client] * (model.weight - optima[world.client]).square()).sum().backward()
            optimizer.step()
        optimizer.finish()

    model = nn.Linear(256, 1, bias=False, dtype=dtype)
    nn.init.zeros_(model.weight)
    deca_ds.simulate(model, CLIENTS, run)
    pulls = curvatures * torch.tensor(shares)[:, None]
    best = (pulls * optima).sum(0) / pulls.sum(0)
    return ((model.weight[0] - best).norm() / best.norm()).item()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dtype": torch.bfloat16},
        {"topology": "one-peer-exponential"},
        {"compression": "int8"},
        {"compression": "int4"},
        {"compression": "int2"},
        {"gossip_every": 3},
        {"shares": (1.0, 2.0, 1.0, 3.0, 2.0, 2.0), "gossip_every": 2},
        {"shares": (0.001, 2.0, 0.001, 3.0, 0.001, 1.0)},
    ],
    ids=str,
)
def test_clients_come_much_nearer_to_their_common_optimum_than_by_gossip_alone(settings):
    tracked, untracked = miss(**settings, signal="tracking"), miss(**settings, signal="none")
    assert tracked < 0.15 and tracked < untracked / 3


def test_what_a_lost_neighbour_leaves_in_the_corrections_fades():
    def run(model, world):
        optimizer = deca_ds.DECA(model, world=world, signal="tracking", inner_steps=50)
        for step in range(49):
            (0 * model.weight).sum().backward()
            optimizer.step()
            (correction,) = (
                values for key, values in optimizer.state_dict()["slices"].items() if key[:2] == "c/"
            )
            if not step:
                correction.fill_(1)
        return correction

    for correction in deca_ds.simulate(nn.Linear(5, 1, bias=False), 2, run):
        torch.testing.assert_close(correction, torch.full((5,), 0.95**48))


def test_a_bf16_model_sends_no_more_than_under_the_paper_s_rule():
    def sent(**settings):
        def run(model, world):
            optimizer = deca_ds.DECA(model, world=world, **settings)
            for _ in range(48):
                model.weight.sum().backward()
                optimizer.step()
            optimizer.finish()
            return world.transport.sent_bytes

        return sum(deca_ds.simulate(nn.Linear(100, 100, bias=False).bfloat16(), 4, run))

    assert sent(signal="tracking") <= sent(preset="paper")
