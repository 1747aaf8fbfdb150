"""DECA as a torch optimizer, with clients as threads."""

import copy
import io
import logging
from functools import partial

import pytest
import torch
from torch import nn

import deca_ds
from deca_ds.errors import CheckpointError, ConfigError, DecaError
from deca_ds.transport.base import GOSSIP, SUM, TRACK
from tests import reference, toys
from tests.reference import distance


def weights(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def simulated(clients, steps, loss_scale=lambda step: 1, **settings):
    def run(model, world):
        return toys.Client(model, "plain", world=world, **settings).train(steps, loss_scale).weights()

    return deca_ds.simulate(toys.toy(), clients, run)


def test_a_lone_client_with_one_block_is_adamw():
    ours, theirs = toys.toy(), toys.toy()
    optimizers = (
        deca_ds.DECA(ours, toys.groups(ours, 1e-2), blocks=[["*"]], inner_steps=20, betas=(0.9, 0.999)),
        torch.optim.AdamW(toys.groups(theirs, 1e-2)),
    )
    for model, optimizer in zip((ours, theirs), optimizers, strict=True):
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 3))
        for step in range(10):
            optimizer.zero_grad()
            toys.loss_of(model, 0, step).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            scheduler.step()
    assert distance(weights(ours), weights(theirs)) < 1e-6


def test_the_default_learns_alike_when_the_loss_is_scaled_down_and_the_paper_does_not():
    def gain(preset, scale):
        trained = simulated(4, 48, lambda step: scale, preset=preset, inner_steps=12, eps=1e-8)
        model = toys.toy()
        before = model(torch.arange(toys.SEEN))
        model.load_state_dict(reference.average(trained))
        return (before - model(torch.arange(toys.SEEN))).item()

    assert gain("default", 1e-3) == pytest.approx(gain("default", 1), rel=0.01)
    assert gain("default", 1) > 0.5
    assert gain("paper", 1e-3) < 0.8 * gain("paper", 1)


def test_a_zero_learning_rate_changes_nothing():
    assert distance(simulated(4, 14, lr=0.0)[0], weights(toys.toy())) == 0


def test_a_small_learning_rate_moves_bf16_weights_as_far_as_fp32_ones():
    def movement(dtype):
        torch.manual_seed(0)
        model = nn.Linear(1024, 1024, bias=False).bfloat16().to(dtype)
        start, direction = model.weight.detach().float().clone(), torch.randn(1024, 1024).sign()
        optimizer = deca_ds.DECA(model, lr=1e-6, inner_steps=8)
        for _ in range(16):
            (model.weight * direction.to(dtype)).sum().backward()
            optimizer.step()
        return ((start - model.weight.float()) * direction).mean().item()

    assert movement(torch.float32) == pytest.approx(16e-6, rel=0.01)
    assert movement(torch.bfloat16) == pytest.approx(movement(torch.float32), rel=0.05)


def test_what_the_user_froze_stays_frozen_and_the_rest_thaws_at_the_end():
    model = toys.toy()
    model.body[1].requires_grad_(False)
    client = toys.Client(model, "plain", weight_decay=0.1).train(4)
    # Neither a copy nor a second optimizer mistakes the blocks that are waiting for frozen ones.
    assert deca_ds.DECA(copy.deepcopy(model)).blocks == client.optimizer.blocks
    toys.Client(model, "plain", weight_decay=0.1).train(12).optimizer.finish()
    for (name, parameter), start in zip(model.named_parameters(), toys.toy().parameters(), strict=True):
        assert torch.equal(parameter, start) == name.startswith("body.1") != parameter.requires_grad


def test_weights_loaded_in_the_middle_of_a_block_are_kept():
    client = toys.Client(toys.toy(), "plain").train(1)
    client.model.load_state_dict({name: value + 1 for name, value in client.model.state_dict().items()})
    assert (client.train(1).model.table.weight - toys.toy().table.weight).min() > 0.9


@pytest.mark.parametrize("stop", [0, 3, 5])
def test_state_survives_torch_save(stop):
    first, file = toys.Client(toys.toy(dtype=torch.bfloat16), "plain").train(stop), io.BytesIO()
    torch.save((first.model.state_dict(), first.optimizer.state_dict()), file)
    model, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    second = toys.Client(toys.toy(dtype=torch.bfloat16), "plain")
    second.optimizer.load_state_dict(state)
    second.model.load_state_dict(model)
    assert distance(first.train(9).weights(), second.train(9).weights()) == 0
    with pytest.raises(CheckpointError, match="other blocks"):
        toys.Client(toys.toy(), "plain", layers_per_block=1).optimizer.load_state_dict(state)


def test_overlapped_gossip_lands_before_anything_reads_the_weights():
    def run(model, world):
        client = toys.Client(model, "plain", world=world, overlap=True).train(5)
        return {name: value.clone() for name, value in model.state_dict().items()}, client

    assert distance(deca_ds.simulate(toys.toy(), 4, run)[1][0], simulated(4, 5)[1]) == 0


def test_clients_count_by_their_weights():
    def run(model, world):
        client = toys.Client(model, "plain", world=world, gossip_every=9, client_weight=1 + 2 * world.client)
        own = client.train(2).weights()["table.weight"]
        first_ranks = client.optimizer.agreed_state_dict(model.state_dict())["table.weight"]
        client.optimizer.finish()
        return own, first_ranks

    (light, first_ranks), (heavy, _) = deca_ds.simulate(model := toys.toy(), 2, run)
    assert not torch.allclose(light, heavy)
    torch.testing.assert_close(model.table.weight.detach(), 0.25 * light + 0.75 * heavy)
    torch.testing.assert_close(first_ranks, 0.25 * light + 0.75 * heavy)


@pytest.mark.parametrize(("signal", "tolerance"), [("exact", 1e-6), ("tracking", 0.03)])
def test_a_gradient_that_is_not_finite_never_spreads(caplog, signal, tolerance):
    def run(model, world, spoilt):
        client = toys.Client(model, "plain", world=world, signal=signal)
        scaler = torch.amp.GradScaler("cpu")
        for step in range(6):
            loss = toys.loss_of(model, world.client, step) * (spoilt if world.client == step else 1)
            scaler.scale(loss).backward()
            scaler.step(client.optimizer)
            scaler.update()
        return client.weights(), client.optimizer.metrics()

    left_out = deca_ds.simulate(toys.toy(), 4, partial(run, spoilt=0))[0][0]
    for trained, metrics in deca_ds.simulate(toys.toy(), 4, partial(run, spoilt=torch.nan)):
        assert distance(trained, left_out) < tolerance
        assert metrics["skipped"] == 1 and metrics["grad_norm"] < 10
    assert "client 2 left out 1 steps" in caplog.text


def test_gradients_that_stay_infinite_stop_the_run():
    with pytest.raises(DecaError, match="no finite gradient"):
        simulated(2, 70, lambda step: torch.inf)


@pytest.mark.parametrize("phase", [GOSSIP, TRACK, SUM])
def test_messages_that_stay_infinite_stop_the_run(monkeypatch, phase):
    def run(model, world):
        post = world.transport.post

        def spoiling(stamp, sends, receives):
            bad = world.client == 1 and stamp.phase == phase
            sends = {
                peer: data * torch.nan if bad and data.is_floating_point() else data
                for peer, data in sends.items()
            }
            return post(stamp, sends, receives)

        monkeypatch.setattr(world.transport, "post", spoiling)
        toys.Client(
            model, "plain", world=world, inner_steps=33, signal="exact" if phase == SUM else "tracking"
        ).train(140)

    with pytest.raises(DecaError, match=r"has been sent values that are not finite in 6\d exchanges"):
        deca_ds.simulate(toys.toy(), 2, run)


def test_a_run_too_short_for_its_blocks_says_so_at_the_start(caplog):
    with caplog.at_level(logging.WARNING):
        deca_ds.DECA(toys.toy(), inner_steps=48, layers_per_block=2, total_steps=100)
    assert "reach only 3 of 4 blocks" in caplog.text


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda model: deca_ds.DECA(model, iner_steps=3), "did you mean 'inner_steps'"),
        (lambda model: deca_ds.DECA(model, lr=-1), "'lr' = -1"),
        (lambda model: deca_ds.DECA(model, preset="paper", compression="int8"), "closing_average"),
        (lambda model: deca_ds.DECA(model.parameters()), r"DECA\(model\)"),
        (lambda model: deca_ds.DECA(model, toys.toy().parameters()), "not the model's"),
        (lambda model: deca_ds.DECA(model, [{"params": model.parameters(), "amsgrad": True}]), "amsgrad"),
        (lambda model: deca_ds.DECA(model.requires_grad_(False)), "no trainable"),
    ],
)
def test_bad_settings_are_named(make, words):
    with pytest.raises(ConfigError, match=words):
        make(toys.toy())


@pytest.mark.parametrize(("signal", "buffers"), [("exact", 4), ("tracking", 5)])
def test_bytes_and_memory_of_a_client_stay_flat_from_4_to_64_clients(signal, buffers):
    def per_client(clients):
        def run(model, world):
            settings = {"inner_steps": 4, "layers_per_block": 1, "adapter_rank": 0}
            optimizer = deca_ds.DECA(model, world=world, signal=signal, **settings)
            for _ in range(6):
                model(torch.full((64,), 1.0 + world.client)).sum().backward()
                optimizer.step()
            world.gather(None)
            held = toys.tensor_bytes() if world.is_leader else 0
            world.gather(None)
            return world.transport.sent_bytes, held

        model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(16)))
        before = toys.tensor_bytes()
        sent, held = zip(*deca_ds.simulate(model, clients, run), strict=True)
        return max(sent), (held[0] - before) / clients

    (few_sent, few_held), (many_sent, many_held) = per_client(4), per_client(64)
    assert many_sent == few_sent
    # Its own copy of the active layer and the buffers: the other fifteen layers are stored once.
    assert few_held == pytest.approx((1 + buffers) * 4 * 64 * 64, rel=0.02)
    assert many_held == pytest.approx(few_held, rel=0.02)


@pytest.mark.parametrize("compression", ["none", "int8"])
def test_staggered_gossip_mixes_each_comb_of_elements_in_one_step_late(compression):
    slopes = torch.randn(4, 1, 301, generator=torch.Generator().manual_seed(0)).sign()

    def run(model, world):
        settings = toys.THRIFTY | {"gossip_every": 3, "compression": compression}
        optimizer = deca_ds.DECA(model, world=world, lr=0.01, **settings)
        for _ in range(8):
            (model.weight * slopes[world.client]).sum().backward()
            optimizer.step()
        optimizer.settle()
        return model.weight.detach().clone()

    model = nn.Linear(301, 1, bias=False)
    x, pull = model.weight.detach().repeat(4, 1), 0
    for step in range(8):
        # Under a constant gradient, each of Adam's steps is lr.
        x = x + pull - 0.01 * slopes[:, 0]
        pull = (torch.tensor(reference.ring(4)) @ x - x) * (torch.arange(301) % 3 == step % 3)
    found = torch.cat(deca_ds.simulate(model, 4, run))
    assert (found - x).abs().max() < {"none": 1e-6, "int8": 1e-3}[compression]
    assert (found.mean(0) - x.mean(0)).abs().max() < 1e-6


def test_update_norm_is_the_length_of_adams_step():
    def run(model, world):
        optimizer, weights = deca_ds.DECA(model, world=world, lr=0.01), []
        for _ in range(10):
            model(torch.randn(3, 20)).square().sum().backward()
            optimizer.step()
            weights.append(model.weight.detach().clone())
        return optimizer.metrics()["update_norm"], float((weights[8] - weights[7]).norm())

    ((reported, moved),) = deca_ds.simulate(nn.Linear(20, 5, bias=False), 1, run)
    assert reported == pytest.approx(moved, rel=1e-4)
