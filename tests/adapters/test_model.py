"""Whatever a script does with a model that has adapters, it meets the current model."""

import copy
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import deca_ds
from deca_ds.adapters.adapter import Adapter, adapters_in
from deca_ds.errors import CheckpointError, ConfigError
from deca_ds.optimizer.rates import Scale
from deca_ds.rules import Exact
from tests import toys
from tests.dropin import tiny
from tests.fast import models
from tests.ranks import run_ranks
from tests.reference import distance

SETTINGS = {"lr": 1e-3, "adapter_rank": 2, "adapter_lr": 2e-2, "inner_steps": 3, "eps": 1e-4}
IDS = models.draw()[0][0][None]


def train(model, optimizer, until):
    while optimizer.steps < until:
        model(**models.flat(models.draw(seed=optimizer.steps))).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def started(name="llama", steps=4, dtype=torch.float32, **changes):
    model = models.build(name).to(dtype)
    deca_ds.fast_step(model)
    optimizer = deca_ds.DECA(model, **SETTINGS | changes)
    return train(model, optimizer, steps), optimizer


def plain(weights, name="llama"):
    model = models.build(name)
    model.load_state_dict(weights)
    return model


@pytest.mark.parametrize("name", ["llama-bias", "qwen3", "phi", "gpt2", "neox"])
def test_the_fast_step_gives_the_plain_steps_model(name):
    stock = models.build(name)
    optimizer = deca_ds.DECA(stock, **SETTINGS)
    for step in range(7):
        models.stock_loss(stock, models.draw(seed=step)).backward()
        optimizer.step()
    fast, _ = started(name, 7)
    assert distance(fast.state_dict(), stock.state_dict()) < 2e-5
    torch.testing.assert_close(
        plain(fast.state_dict(), name)(IDS).logits, fast(IDS).logits, atol=1e-5, rtol=0
    )


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_stays_the_model_of_its_moment_and_can_be_trained_anew(duplicate):
    model = toys.toy()
    client = toys.Client(model, "plain", **SETTINGS).train(4)
    twin, then = duplicate(model), copy.deepcopy(model.state_dict())
    client.train(2)
    assert distance(twin.state_dict(), then) == 0 < distance(model.state_dict(), then)
    deca_ds.DECA(twin, adapter_rank=0)
    assert not adapters_in(twin) and distance(dict(twin.named_parameters()), then) == 0


def test_finish_leaves_plain_weights_and_no_adapter(tmp_path):
    model, optimizer = started()
    names, logits = [name for name, _ in models.build().named_parameters()], model(IDS).logits
    assert [name for name, _ in model.named_parameters()] == names
    model.save_pretrained(tmp_path)
    optimizer.finish()
    assert not adapters_in(model) and len(optimizer.param_groups[0]["params"]) == len(names)
    assert distance(dict(model.named_parameters()), tiny.saved(tmp_path)) == 0
    torch.testing.assert_close(model(IDS).logits, logits, atol=1e-5, rtol=0)


def test_loaded_weights_replace_what_the_adapters_had_learnt():
    model, optimizer = started(adapter_lr=0.1)
    model.load_state_dict(earlier := models.build().state_dict())
    assert distance(model.state_dict(), earlier) == 0
    optimizer.param_groups[0]["lr"] = 0
    assert distance(train(model, optimizer, 5).state_dict(), earlier) == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("step", [0, 3, 4])
def test_saving_changes_nothing_and_a_resume_gives_the_same_bits(dtype, step):
    whole, _ = started(steps=8, dtype=dtype)
    model, optimizer = started(steps=step, dtype=dtype)
    with optimizer.agreed():
        weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    for saved in ((weights, state), copy.deepcopy((model.state_dict(), optimizer.state_dict()))):
        resumed, fresh = started(steps=0, dtype=dtype, adapter_rank=None)
        resumed.load_state_dict(saved[0])
        fresh.load_state_dict(saved[1])
        assert distance(train(resumed, fresh, 8).state_dict(), whole.state_dict()) == 0
    assert distance(train(model, optimizer, 8).state_dict(), whole.state_dict()) == 0
    with pytest.raises(CheckpointError, match="'adapter_rank' = 2, not 3"):
        started(steps=0, dtype=dtype, adapter_rank=3)[1].load_state_dict(state)


def test_a_batch_that_the_loop_drops_leaves_no_gradient():
    model, optimizer = started()
    (model(**models.flat(models.draw(seed=99))).loss * torch.inf).backward()
    model.zero_grad()
    assert distance(train(model, optimizer, 6).state_dict(), started(steps=6)[0].state_dict()) == 0


@pytest.mark.parametrize("unscale", [False, True])
def test_a_grad_scaler_unscales_the_adapters_too(unscale):
    (model, optimizer), scaler = started(steps=0), torch.amp.GradScaler("cpu", init_scale=2**10)
    for step in range(4):
        scaler.scale(model(**models.flat(models.draw(seed=step))).loss).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert distance(model.state_dict(), started()[0].state_dict()) < 1e-6


def test_simulated_clients_add_the_adapters_once_to_the_weights_that_they_share():
    def run(model, world):
        client = toys.Client(model, "plain", world=world, **SETTINGS).train(4)
        with client.optimizer.agreed():
            pass
        before = copy.deepcopy(client.train(4).model.state_dict())
        client.optimizer.finish()
        return before

    results = deca_ds.simulate(model := toys.toy(), 3, run)
    assert all(distance(model.state_dict(), before) == 0 for before in results)


def _save(folder):
    deca_ds.init_distributed(2)
    model, _ = started()
    parts = {"named": dict(model.named_parameters()), "state": model.state_dict()}
    for name, thing in (parts | {"copy": copy.deepcopy(model)}).items():
        torch.save(thing, folder / name)
    loaded = {name: torch.load(folder / name) for name in parts}
    return loaded | {"copy": torch.load(folder / "copy", weights_only=False).state_dict()}, model.state_dict()


def test_however_a_script_of_several_clients_packs_the_weights_the_adapters_count_once(tmp_path):
    for saved, expected in run_ranks(2, _save, tmp_path):
        assert {name: distance(weights, expected) for name, weights in saved.items()} == dict.fromkeys(
            saved, 0
        )


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 9), st.floats(0, 1), st.booleans())
def test_slices_merge_to_the_bits_of_the_whole(inputs, outputs, rank, cut, narrow):
    torch.manual_seed(inputs)
    layer = nn.Linear(inputs, outputs, dtype=torch.bfloat16 if narrow else torch.float32)
    adapter = Adapter(layer, "weight", torch.randn(rank, inputs), torch.randn(rank, outputs))
    flat, at = layer.weight.detach().view(-1), int(cut * inputs * outputs)
    whole = adapter.added_to(flat)
    assert whole.equal(torch.cat([adapter.added_to(flat[:at]), adapter.added_to(flat[at:], at)]))
    wanted = flat + (adapter.b.t() @ adapter.a).view(-1)
    torch.testing.assert_close(whole.float(), wanted, atol=1e-5, rtol=2**-7 * narrow)


def test_a_change_far_below_a_bfloat16_step_is_kept_in_the_mean():
    layer = nn.Linear(300, 300)
    adapter = Adapter(layer, "weight", torch.full((1, 300), 1e-2), torch.full((1, 300), 1e-2))
    merged = adapter.added_to(torch.ones(90_000, dtype=torch.bfloat16))
    assert merged.double().mean() - 1 == pytest.approx(1e-4, rel=0.1)


@pytest.mark.parametrize(
    "given",
    [{"signal": "tracking"}, {"preset": "paper"}, {"gossip_every": 2}, {"rule": Exact}],
)
def test_only_exact_agreement_has_adapters(given):
    model = tiny.make_model(hidden_size=64, intermediate_size=64)
    assert deca_ds.DECA(model).config.rank == 16 and len(adapters_in(model)) == 14
    assert deca_ds.DECA(model, **given).config.rank == 0 and not adapters_in(model)
    with pytest.raises(ConfigError, match="adapters need"):
        deca_ds.DECA(model, **given, adapter_rank=4)


def test_the_adapters_rate_follows_an_explicit_rate_down_and_not_up():
    model = tiny.make_model(hidden_size=64, intermediate_size=64)
    default = deca_ds.DECA(model).config
    assert deca_ds.DECA(model, lr=default.lr / 4).config.adapter_lr == default.adapter_lr / 4
    assert deca_ds.DECA(model, lr=default.lr * 4).config.adapter_lr == default.adapter_lr
    assert Scale.of(model) == (pytest.approx(0.02, rel=0.05), 64)
