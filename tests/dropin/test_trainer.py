import copy
import json
import os
import shutil

import datasets
import pytest
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as consolidated
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch.utils.data import IterableDataset
from transformers import (
    EarlyStoppingCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    get_linear_schedule_with_warmup,
)

import deca_ds
from deca_ds.errors import CheckpointError, ConfigError, DataError, DisagreementError
from tests.dropin.tiny import config, indices, make_data, make_model, record_batches, same, saved, unchanged
from tests.ranks import run_ranks

AUTO = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
}


def make_trainer(output, data, stage=2, model=None, extras=None, kind=Trainer, **options):
    options = {
        "per_device_train_batch_size": 2,
        "learning_rate": 1e-2,
        "save_strategy": "no",
        "num_train_epochs": 1,
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "deepspeed": config(stage, lr="auto") | AUTO,
    } | options
    args = TrainingArguments(str(output), **options)
    return kind(model or make_model(), args, train_dataset=data, **extras or {})


def resume_tenfold(folder, stage):
    world = deca_ds.init_distributed(2, timeout=120)
    data = make_data([80, 8][world.client], seed=world.client)
    steps = []
    for name, resume in (("whole", None), ("resumed", str(folder / "whole/checkpoint-12"))):
        options = {"gradient_accumulation_steps": 2, "num_train_epochs": 2, "warmup_steps": 2}
        saving = {"save_strategy": "steps", "save_steps": 12}
        trainer = make_trainer(
            folder / name, data, stage, make_model(attention_dropout=0.1), **options, **saving
        )
        batches = record_batches(trainer.model)
        trainer.train(resume)
        trainer.save_model()
        steps.append((trainer.state.global_step, len(batches)))
    return steps, trainer.deepspeed.optimizer.deca.schedule.at(12).inner


@pytest.mark.parametrize(
    "stage", [0, pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow), 3]
)
def test_clients_with_tenfold_data_stay_in_step_and_resume_inside_a_block_bit_exactly(tmp_path, stage):
    for steps, inner in run_ranks(4, resume_tenfold, tmp_path, stage):
        assert steps == [(20, 40), (20, 16)]
        assert inner > 0
    whole = saved(tmp_path / "whole")
    assert unchanged(whole) == []
    for other in ("whole/client-1", "resumed", "resumed/client-1"):
        assert same(whole, saved(tmp_path / other)), other
    assert same(saved(tmp_path / "whole/checkpoint-12"), saved(tmp_path / "whole/client-1/checkpoint-12"))


def adapters(folder):
    world = deca_ds.init_distributed(2, timeout=120)
    for stage in range(4):
        for name, resume in (("whole", None), ("resumed", str(folder / f"{stage}/whole/checkpoint-4"))):
            model = get_peft_model(make_model(), LoraConfig(r=2, target_modules=["q_proj", "up_proj"]))
            settings = config(stage, lr="auto", signal="tracking") | AUTO
            options = {"deepspeed": settings, "max_steps": 10, "save_strategy": "steps", "save_steps": 4}
            data = make_data(40, seed=world.client)
            trainer = make_trainer(folder / f"{stage}/{name}", data, model=model, **options)
            trainer.train(resume)
            trainer.save_model()
    return trainer.deepspeed.optimizer.deca.schedule.at(4).inner


def test_a_peft_model_saves_all_its_adapters_and_nothing_else_and_resumes_at_every_stage(tmp_path):
    assert min(run_ranks(4, adapters, tmp_path)) > 0
    for stage in sorted(tmp_path.iterdir()):
        runs = ("whole", "resumed", "resumed/client-1", "whole/checkpoint-4")
        whole, *others, early = (load_file(stage / run / "adapter_model.safetensors") for run in runs)
        assert len(whole) == 8 and all(weight.any() for weight in whole.values())
        assert all(same(whole, other) for other in others)
        kept = consolidated(stage / "whole/checkpoint-4")
        assert same(early, {name.replace(".default", ""): weight for name, weight in kept.items()})


def unequal_clients(folder):
    world = deca_ds.init_distributed(2, shards=[1, 2], timeout=120)
    ungathered = config(3) | AUTO | {"zero_optimization": {"stage": 3}, "bf16": {"enabled": "auto"}}
    rhythm = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 4, "save_steps": 4}
    options = {
        "load_best_model_at_end": True,
        "activation_checkpointing": True,
        "bf16": True,
        "use_cpu": True,
    }
    extras = {"eval_dataset": make_data(4 + world.client)}
    trainer = make_trainer(
        folder / "a", make_data(28), extras=extras, deepspeed=ungathered, **rhythm, **options
    )
    steps = trainer.train().global_step
    trainer.save_model()
    trainer = make_trainer(folder / "b", Stream(make_data(40)), max_steps=5, use_cpu=True)
    batches = record_batches(trainer.model)
    trainer.train()
    return steps, {index for batch in indices(batches) for index in batch}


@pytest.mark.slow
def test_clients_of_different_sizes_in_bfloat16_without_gathering_and_on_a_stream(tmp_path):
    steps, drawn = zip(*run_ranks(3, unequal_clients, tmp_path), strict=True)
    assert steps == (14, 14, 14)
    assert same(consolidated(tmp_path / "a"), consolidated(tmp_path / "a/client-1"))
    assert len(set.union(*drawn)) == 30


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            control.should_training_stop = control.should_save = True


def against_plain_loop(folder, world):
    """The trainer's weights, and those of a loop written out by hand over the batches that it drew."""
    model = make_model()
    deca_ds.fast_step(model)
    batches = record_batches(model)
    make_trainer(folder, make_data(24), model=model, weight_decay=0.5, max_grad_norm=0.1).train()
    plain = make_model()
    groups = [
        {"params": [p for p in plain.parameters() if p.ndim > 1], "weight_decay": 0.5},
        {"params": [p for p in plain.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = deca_ds.DECA(plain, groups, lr=1e-2, layers_per_block=1, max_grad_norm=0.1, total_steps=12)
    scheduler = get_linear_schedule_with_warmup(optimizer, 0, 12)
    optimizer.follow(scheduler)
    for batch in batches:
        plain(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    optimizer.finish()
    return indices(batches), copy.deepcopy(model.state_dict()), plain.state_dict()


def one_client_stops(folder, world):
    callbacks = [StopAt(4)] if world.client == 1 else []
    trainer = make_trainer(folder, make_data(24), extras={"callbacks": callbacks})
    trainer.train()
    trainer.save_model(folder / "final")
    return trainer.state.global_step, trainer.deepspeed.optimizer.deca.schedule.at(4).inner


def best_model(folder, world):
    """Alone, client 0 would find every evaluation the best so far, and client 1 the first."""
    scores = iter([[1, 2, 3, 4, 5, 6], [4, 4, 0, -4, -8, -12]][world.client])
    extras = {
        "eval_dataset": make_data(2 + 4 * world.client),
        "compute_metrics": lambda _: {"score": next(scores)},
        "callbacks": [EarlyStoppingCallback(2)],
    }
    rhythm = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "save_total_limit": 2}
    trainer = make_trainer(folder, make_data(24), extras=extras, **rhythm, **best)
    trainer.train()
    trainer.save_model()
    return trainer.state.global_step, trainer.state.best_global_step, trainer.state.best_metric


def newest_common_checkpoint(folder, world):
    options = {"save_strategy": "steps", "save_steps": 4, "eval_strategy": "steps", "eval_steps": 4}
    counts = []
    for resume in (None, True):
        trainer = make_trainer(folder, make_data(24), extras={"eval_dataset": make_data(4, 9)}, **options)
        batches = record_batches(trainer.model)
        trainer.train(resume)
        counts.append(len(batches))
        if world.client == 1 and not resume:
            shutil.rmtree(folder / "client-1/checkpoint-12")
            (folder / "client-1/checkpoint-8/trainer_state.json").unlink()
    return counts


def streams(folder, world):
    drawn = []
    for data in (make_data(24), make_data([24, 3][world.client], seed=world.client)):
        trainer = make_trainer(folder, Stream(data), max_steps=6)
        batches = record_batches(trainer.model)
        trainer.train()
        drawn.append([index for batch in indices(batches) for index in batch])
    return drawn


def own_step_limits(folder, world):
    trainer = make_trainer(folder, make_data(8), max_steps=[4, 6][world.client])
    return trainer.train().global_step


def optimizer_object(folder, world):
    del os.environ["ACCELERATE_USE_DEEPSPEED"]  # left by the earlier trainers
    model = make_model()
    extras = {"optimizers": (deca_ds.DECA(model, lr=1e-2, layers_per_block=1), None)}
    trainer = make_trainer(
        folder, make_data([24, 4][world.client]), model=model, extras=extras, deepspeed=None
    )
    trainer.train()
    trainer.save_model()


def neftune(folder, world):
    weights = []
    for fast, alpha in ((True, 5.0), (False, 5.0), (False, None)):
        model = make_model()
        if fast:
            deca_ds.fast_step(model)
        make_trainer(folder, make_data(24), model=model, neftune_noise_alpha=alpha).train()
        weights.append(model.state_dict())
    return weights


def own_subclass(folder, world):
    class Mine(Trainer):
        def train(self):
            return "mine", super().train().global_step

    trainer = make_trainer(folder, make_data([24, 4][world.client]), kind=Mine)
    return type(trainer).__name__, *trainer.train()


def named_like_a_client(folder, world):
    def train(output, resume=None):
        data = make_data(24, seed=world.client)
        trainer = make_trainer(output, data, save_strategy="steps", save_steps=7)
        batches = record_batches(trainer.model)
        trainer.train(resume)
        return len(batches), trainer.model.state_dict()

    results = [train(folder / "client-1/out")]
    # Where format 1 put the checkpoints of a client 1 that had a disk of its own.
    for resume in ("newest", "named"):
        older = folder / f"{resume}/disk-{world.client}/client-1/out"
        shutil.copytree(world.own_path(folder / "client-1/out") / "checkpoint-7", older / "checkpoint-7")
        results.append(train(older, resume == "newest" or str(older / "checkpoint-7")))
    return results


def tokens_beyond_the_embedding(folder, world):
    good, bad = (
        make_data(8),
        [*make_data(7), {"input_ids": torch.full([6], 300), "labels": torch.ones(6).long()}],
    )
    mine, steps = bad if world.client else good, []
    cases = [
        (mine, None),
        (good, {"held_out": datasets.Dataset.from_list(mine)}),
        (Stream(bad[-1:] * 4), None),
    ]
    for data, held_out in cases:
        trainer = make_trainer(folder, data, extras={"eval_dataset": held_out}, max_steps=4)
        with pytest.raises(DataError, match="token id 300 is outside the model's 256"):
            trainer.train()
        steps.append(trainer.state.global_step)
    return steps


def refusals(folder, world):
    data = make_data(8)
    with pytest.raises(DisagreementError, match="save_strategy is 'no' on client 0 but 'epoch' on client 1"):
        make_trainer(folder, data, save_strategy=["no", "epoch"][world.client]).train()
    with pytest.raises(DisagreementError, match="num_train_epochs"):
        make_trainer(folder, data, num_train_epochs=1 + world.client).train()
    with pytest.raises(ConfigError, match="auto_find_batch_size"):
        make_trainer(folder, data, auto_find_batch_size=world.client == 1).train()
    model = make_model()
    with pytest.raises(ConfigError, match="discards an optimizer object"):
        extras = {"optimizers": (deca_ds.DECA(model), None)}
        make_trainer(
            folder, data, model=model, extras=extras, deepspeed=AUTO | {"zero_optimization": {}}
        ).train()
    with pytest.raises(CheckpointError, match="no checkpoint that every client has"):
        make_trainer(folder, data).train(True)
    if world.client == 0:
        (folder / "checkpoint-2").mkdir()
        (folder / "checkpoint-2/trainer_state.json").write_text("{}")
    with pytest.raises(CheckpointError, match="client-1/checkpoint-2 is not a complete"):
        make_trainer(folder, data).train(str(folder / "checkpoint-2"))


CASES = [
    against_plain_loop,
    one_client_stops,
    best_model,
    newest_common_checkpoint,
    streams,
    own_step_limits,
    neftune,
    own_subclass,
    named_like_a_client,
    tokens_beyond_the_embedding,
    refusals,
    optimizer_object,
]


def all_cases(folder):
    world = deca_ds.init_distributed(2, timeout=120)
    return {case.__name__: case(folder / case.__name__, world) for case in CASES}


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """For a case: its folder, and each client's result. They share one launch, which costs more than they do."""
    folder = tmp_path_factory.mktemp("trainer")
    ranks = run_ranks(2, all_cases, folder)
    return lambda case: (folder / case.__name__, [rank[case.__name__] for rank in ranks])


def test_trainer_with_the_fast_step_equals_a_plain_loop_with_its_schedule_decay_and_clipping(outcome):
    for _, weights, plain in outcome(against_plain_loop)[1]:
        torch.testing.assert_close(weights, plain, atol=1e-4, rtol=0)


def test_clients_with_the_same_data_and_seed_draw_different_batches(outcome):
    first, second = (result[0] for result in outcome(against_plain_loop)[1])
    assert all(set(a).isdisjoint(b) for a, b in zip(first, second, strict=True))
    assert sorted(index for batch in second for index in batch) == list(range(24))


def test_a_stop_that_one_client_asks_for_inside_a_block_stops_all_with_the_agreed_model(outcome):
    folder, results = outcome(one_client_stops)
    assert all(step == 4 and inner > 0 for step, inner in results)
    for other in ("final/client-1", "checkpoint-4", "client-1/checkpoint-4"):
        assert same(saved(folder / "final"), saved(folder / other)), other


def test_the_best_model_and_early_stopping_follow_the_mean_over_clients(outcome):
    folder, results = outcome(best_model)
    assert results == [(8, 4, 3.0)] * 2
    for own in (folder, folder / "client-1"):
        assert sorted(path.name for path in own.glob("checkpoint-*")) == ["checkpoint-4", "checkpoint-8"]
        assert same(saved(own), saved(folder / "checkpoint-4"))


def test_resuming_picks_the_newest_checkpoint_that_every_client_finished(outcome):
    assert outcome(newest_common_checkpoint)[1] == [[12, 8]] * 2


def test_evaluation_inside_a_block_scores_the_model_that_is_saved(outcome):
    folder, _ = outcome(newest_common_checkpoint)
    model = make_model().eval()
    model.load_state_dict(saved(folder / "checkpoint-4"))
    ids = torch.stack([row["input_ids"] for row in make_data(4, 9)])
    for own in (folder, folder / "client-1"):
        history = json.loads((own / "checkpoint-4/trainer_state.json").read_text())["log_history"]
        assert history[-1]["eval_loss"] == pytest.approx(model(ids, labels=ids).loss.item(), abs=2e-6)


def test_a_shared_stream_is_divided_and_a_short_one_repeats(outcome):
    first, second = outcome(streams)[1]
    assert first == [list(range(0, 24, 2)), list(range(12))]
    assert second == [list(range(1, 24, 2)), [0, 1, 2] * 4]


def test_step_limits_that_differ_become_the_largest(outcome):
    assert outcome(own_step_limits)[1] == [6, 6]


def test_an_optimizer_object_works_without_deepspeed(outcome):
    folder, _ = outcome(optimizer_object)
    assert unchanged(saved(folder)) == []
    assert same(saved(folder), saved(folder / "client-1"))


def test_neftune_adds_the_same_noise_with_the_fast_step(outcome):
    for fast, plain, without in outcome(neftune)[1]:
        assert same(fast, plain) and not same(plain, without)


def test_a_scripts_subclass_keeps_its_name_and_its_methods(outcome):
    assert outcome(own_subclass)[1] == [("Mine", "mine", 12)] * 2


def test_a_folder_named_like_a_client_is_divided_once_and_format_1_checkpoints_in_it_resume(outcome):
    folder, results = outcome(named_like_a_client)
    found = [
        str(path.parents[1].relative_to(folder)) for path in folder.glob("client-1/**/checkpoint-7/latest")
    ]
    assert sorted(found) == ["client-1/out", "client-1/out/client-1"]
    for (_, whole), *resumed in results:
        assert all(steps == 5 and same(whole, weights) for steps, weights in resumed)


def test_tokens_beyond_the_embedding_stop_every_client_before_the_first_step(outcome):
    assert outcome(tokens_beyond_the_embedding)[1] == [[0, 0, 0]] * 2
