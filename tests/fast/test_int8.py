"""With `frozen_int8`, training comes close to the exact step, and nothing else changes."""

import deepspeed
import pytest
import torch
from torch.distributed.fsdp import fully_shard

import deca_ds
from deca_ds.errors import ConfigError
from deca_ds.fast import int8
from deca_ds.integrations.startup import prepare_deepspeed
from deca_ds.model_status import status_of
from deca_ds.world import join
from tests.fast.models import assert_same, blocks, build, draw, flat, outcome, stock_loss, train_only
from tests.ranks import run_ranks

pytestmark = pytest.mark.skipif(not torch.cpu._is_vnni_supported(), reason="needs AVX-512 VNNI")
EXAMPLES = draw((90, 3, 140, 17))


def rounded(name="llama"):
    model = build(name)
    deca_ds.fast_step(model, frozen_int8=True)
    train_only(model, next(block for block in blocks(model) if ".1." in block[0]))
    return model


def error(found, expected):
    ours, theirs = (
        torch.cat([each[name].flatten() for name in expected if name != "loss"]) for each in (found, expected)
    )
    return (ours - theirs).norm() / theirs.norm()


@pytest.mark.parametrize("name", ["llama", "llama-bias", "gpt2", "neox"])
def test_gradients_differ_from_the_stock_forward_s_by_a_few_percent(name):
    model = rounded(name)
    expected = outcome(model, stock_loss(model, EXAMPLES))
    assert 1e-3 < error(outcome(model, model(**flat(EXAMPLES)).loss), expected) < 0.05


@pytest.mark.parametrize("why", ["evaluation", "all is trained", "turned off"])
def test_the_step_stays_exact(why):
    model, examples = rounded(), EXAMPLES
    model.train(why != "evaluation")
    if why == "all is trained":
        model.requires_grad_(True)
    deca_ds.fast_step(model, frozen_int8=False if why == "turned off" else None)
    assert_same(outcome(model, model(**flat(examples)).loss), outcome(model, stock_loss(model, examples)))


def test_the_product_keeps_zero_rows_zero_and_scales_each_row_by_itself():
    torch.manual_seed(0)
    x, weight = torch.randn(130, 64) * torch.logspace(-12, 12, 130)[:, None], torch.randn(64, 64)
    x[5] = 0
    rounding = int8.Weight(kept=True)
    for found, expected in (
        (rounding.forward(x, weight), x @ weight.T),
        (rounding.backward(x, weight), x @ weight),
    ):
        assert ((found - expected).norm(dim=1) <= 0.03 * expected.norm(dim=1)).all()


def test_the_first_token_of_each_example_stays_exact():
    model, examples = rounded(), [(ids[:2], ids[:2]) for ids, _ in draw(shared=0)]
    torch.testing.assert_close(model(**flat(examples)).loss, stock_loss(model, examples))


@pytest.mark.parametrize("write", ["in place", "through data", "by loading"])
def test_the_kept_copy_follows_the_weights(write):
    model, fresh = rounded(), rounded()
    model(**flat(EXAMPLES))
    for each in (model, fresh):
        weight = each.model.layers[0].mlp.up_proj.weight
        if write == "in place":
            weight[3, 9] = 2
        elif write == "through data":
            weight.data.mul_(2)
        else:
            each.load_state_dict({"model.layers.0.mlp.up_proj.weight": -weight}, strict=False)
    assert torch.equal(model(**flat(EXAMPLES)).loss, fresh(**flat(EXAMPLES)).loss)


@pytest.mark.parametrize(
    ("width", "settings", "asked", "on"),
    [
        (512, {}, None, True),
        (512, {}, False, False),
        (256, {}, None, False),
        (512, {"preset": "paper"}, None, False),
    ],
)
def test_it_is_the_default_beside_adapters_in_a_wide_model(width, settings, asked, on):
    model = build(hidden_size=width)
    step = deca_ds.fast_step(model, frozen_int8=asked)
    assert not step.rounds_frozen_layers()
    optimizer = deca_ds.DECA(model, **settings)
    assert ((model(**flat(EXAMPLES)).loss - stock_loss(model, EXAMPLES)).abs() > 1e-4) == on
    optimizer.finish()
    assert not step.rounds_frozen_layers()


def test_a_model_without_the_fast_step_is_refused():
    with pytest.raises(ConfigError, match="Linear is not one of"):
        deca_ds.fast_step(torch.nn.Linear(2, 2), frozen_int8=True)


def every_sharding():
    join(clients=1)
    prepare_deepspeed()
    settings, found = {"lr": 1e-2, "eps": 3e-2, "inner_steps": 1, "layers_per_block": 1}, {}
    for sharding in ("exact", "none", "zero3", "fsdp2"):
        model = engine = build()
        deca_ds.fast_step(model, frozen_int8=sharding != "exact")
        if sharding == "zero3":
            config = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "DECA", "params": settings}}
            config["gradient_clipping"] = 0
            config["zero_optimization"] = {"stage": 3, "stage3_param_persistence_threshold": 0}
            engine = deepspeed.initialize(model=model, config=config)[0]
        else:
            for module in (*model.model.layers, model) if sharding == "fsdp2" else ():
                fully_shard(module)
            deca_ds.DECA(model, **settings)
        for _ in range(3):
            loss = engine(**flat(EXAMPLES)).loss
            engine.backward(loss) if sharding == "zero3" else loss.backward()
            (engine if sharding == "zero3" else status_of(model).optimizer).step()
        found[sharding] = loss.item(), status_of(model).optimizer.grad_norm.item()
    return found


def test_zero3_and_fsdp2_round_as_a_whole_model_does():
    for found in run_ranks(2, every_sharding):
        assert [found["zero3"], found["fsdp2"]] == [pytest.approx(found["none"], rel=1e-5)] * 2
        assert found["exact"] != pytest.approx(found["none"], rel=1e-5)
