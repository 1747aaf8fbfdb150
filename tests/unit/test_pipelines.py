"""What scripts do around the optimizer: scale losses, freeze parameters, and say late how long a run is."""

import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import deca_ds
from deca_ds.errors import ConfigError
from tests import toys
from tests.dropin import tiny
from tests.ranks import run_ranks
from tests.reference import distance


@pytest.mark.parametrize("unscaled_first", [False, True])
@pytest.mark.parametrize("last_is_moved", [False, True])
def test_accumulate_beside_a_grad_scaler_is_refused_before_any_weight_moves(unscaled_first, last_is_moved):
    client, scaler = toys.Client(toys.toy(), "plain"), torch.amp.GradScaler("cpu")
    for moved in (True, last_is_moved):
        scaler.scale(toys.loss_of(client.model, 0, 0)).backward()
        if moved:
            client.optimizer.accumulate()
    if unscaled_first:
        scaler.unscale_(client.optimizer)
    with pytest.raises(ConfigError, match=r"accumulate\(\).*GradScaler"):
        scaler.step(client.optimizer)
    assert distance(client.weights(), toys.toy().state_dict()) == 0


@pytest.mark.parametrize("unscaled_first", [False, True])
def test_micro_batches_that_add_up_in_grad_are_unscaled(unscaled_first):
    client, scaler = toys.Client(toys.toy(), "plain", eps=0.1), torch.amp.GradScaler("cpu")
    for step in range(6):
        for tokens in toys.batch(0, step).chunk(2):
            scaler.scale(client.model(tokens) / 2).backward()
        if unscaled_first:
            scaler.unscale_(client.optimizer)
        scaler.step(client.optimizer)
        scaler.update()
    assert distance(client.weights(), toys.Client(toys.toy(), "plain", eps=0.1).train(6).weights()) < 1e-6


CHANGES = {
    "table.weight was frozen": lambda model: model.table.requires_grad_(False),
    "out.weight was frozen": lambda model: setattr(model.out.weight, "requires_grad", False),
    "body.0.gain was frozen": lambda model: model.body[0].requires_grad_(False),
    "body.2.gain was unfrozen": lambda model: model.requires_grad_(True),
}


def _changed(sharding, words):
    model = toys.toy()
    model.body[2].requires_grad_(False)
    client = toys.Client(model, sharding).train(1)
    CHANGES[words](model)
    with pytest.raises(ConfigError, match=f"{words}.*finish"):
        client.train(1)
    return client


@pytest.mark.parametrize("words", CHANGES)
def test_freezing_or_unfreezing_in_a_run_is_refused_by_name_and_holds_for_the_next_optimizer(words):
    client, name = _changed("plain", words), words.split()[0]
    client.optimizer.finish()
    before = client.weights()[name]
    after = toys.Client(client.model, "plain").train(12).weights()[name]
    assert torch.equal(before, after) == words.endswith(" frozen")


def _changed_when_sharded():
    toys.start(clients=1)
    return [_changed(sharding, words).optimizer.steps for sharding in (2, 3, "fsdp2") for words in CHANGES]


def test_and_under_every_sharding():
    assert run_ranks(2, _changed_when_sharded) == [[1] * 12] * 2


def test_a_model_under_deca_can_still_be_compiled_copied_and_saved():
    client = toys.Client(toys.toy(), "plain").train(1)
    copy.deepcopy(client.model).requires_grad_(False)
    torch.save(client.model, io.BytesIO())
    client.model = torch.compile(client.model, backend="eager")
    assert distance(client.train(5).weights(), toys.Client(toys.toy(), "plain").train(6).weights()) < 1e-6


def stack(layers):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(5, 5) for _ in range(layers)))


def train(model, optimizer, steps):
    while optimizer.steps < steps:
        model(torch.ones(5)).sum().backward()
        optimizer.step()


def test_a_length_that_is_set_late_plans_the_blocks_so_that_all_are_trained():
    model = stack(24)
    optimizer = deca_ds.DECA(model, lr=0.01)
    optimizer.fit(8)
    assert optimizer.blocks == deca_ds.DECA(stack(24), total_steps=8).blocks
    train(model, optimizer, 8)
    assert not any(torch.equal(new.bias, old.bias) for new, old in zip(model, stack(24), strict=True))


@given(st.integers(1, 12), st.integers(2, 30), st.integers(6, 400), st.integers(6, 400))
def test_a_state_brings_its_blocks_to_a_longer_run_on_another_device(layers, steps, before, after):
    def make(model, total_steps, capacity):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("deca_ds.optimizer.deca.block_capacity", lambda *_: capacity)
            return deca_ds.DECA(model, total_steps=total_steps)

    first = make(model := stack(layers), steps, before)
    train(model, first, steps - 1)
    saved, second = first.state_dict(), make(model, 10 * steps, after)
    second.load_state_dict(saved)
    assert second.blocks == first.blocks and second.schedule.at(steps - 1) == first.schedule.at(steps - 1)


def test_the_default_rate_follows_the_width_and_has_a_schedule_that_gives_way_to_the_users():
    def rates(scheduled=False, **given_settings):
        model = tiny.make_model()
        optimizer, found = deca_ds.DECA(model, blocks=[["*"]], total_steps=20, **given_settings), []
        scheduler = scheduled and torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
        for _ in range(20):
            model(**{name: row[None] for name, row in tiny.make_data(1)[0].items()}).loss.backward()
            optimizer.step()
            found.append(optimizer.lr)
            if scheduler:
                scheduler.step()
        return found

    peak, shape = 6.5e-4, [0.5, 1, *(1 - step / 18 for step in range(18))]
    assert rates() == pytest.approx([peak * factor for factor in shape])
    assert rates(lr=0.1) == [0.1] * 20
    assert rates(lr=0.1, lr_schedule="linear") == pytest.approx([0.1 * factor for factor in shape])
    assert rates(scheduled=True) == pytest.approx([peak / (1 + step) for step in range(20)])
