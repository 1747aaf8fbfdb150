"""Hand-written loops: DeepSpeed, accelerate and plain PyTorch."""

import atexit
import copy

import deepspeed
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from accelerate.utils import DeepSpeedPlugin, DummyOptim, DummyScheduler
from torch.utils.data import DataLoader, DistributedSampler

import deca_ds
from deca_ds.errors import ConfigError, DataError
from tests.dropin.tiny import config, indices, make_data, make_model, record_batches, same, saved, unchanged
from tests.ranks import run_ranks


def train(model, optimizer, batches):
    for batch in batches:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def stock_optimizers(folder, world):
    """First, because a process that has a DECA may step other optimizers beside it."""
    model = make_model()
    batches = DataLoader(make_data(4), 2)
    with pytest.raises(ConfigError, match="AdamW does not gossip"):
        train(model, torch.optim.AdamW(model.parameters()), batches)
    with pytest.raises(ConfigError, match="no `optimizer`"):
        deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config())


def training_data(folder, world):
    model = make_model()
    batches = record_batches(model)
    monitor = {"enabled": True, "output_path": str(folder), "job_name": "logs"}
    settings = config(lr=1e-2) | {"gradient_accumulation_steps": 2, "csv_monitor": monitor}
    data = make_data([80, 8][world.client], seed=world.client)
    engine, _, loader, _ = deepspeed.initialize(model=model, training_data=data, config=settings)
    for batch in loader:
        engine.backward(engine(**batch).loss)
        engine.step()
    if dist.get_rank() == 0:
        model.save_pretrained(folder)
    return len(loader), len(batches), engine.global_steps


def own_loaders(folder, world):
    """For each kind: the batches of two epochs, and those of an evaluation loader read on one client only."""
    kinds = {
        "shuffled": lambda data: DataLoader(data, 2, shuffle=True),
        "distributed": lambda data: DataLoader(data, 2, sampler=DistributedSampler(data)),
        "fixed": lambda data: DataLoader(data, 2),
        "workers": lambda data: DataLoader(data, 2, shuffle=True, num_workers=1, persistent_workers=True),
    }
    drawn = {}
    for kind, make_loader in kinds.items():
        for sizes in ((16, 16), (30, 8)):
            model = make_model()
            optimizer, batches = deca_ds.DECA(model), record_batches(model)
            data, held_out = make_data(sizes[world.client]), []
            loader = make_loader(data)
            for _ in range(2):
                if world.client == 1:
                    # With its own generator, so that both clients go on shuffling alike.
                    evaluation = DataLoader(make_data(4), 2, generator=torch.Generator())
                    held_out += indices(batch["input_ids"] for batch in evaluation)
                train(model, optimizer, make_loader(data) if kind == "distributed" else loader)
            drawn[kind, sizes] = indices(batches), held_out
    return drawn


def tiny_loader(folder, world):
    for kept in (False, True):
        model = make_model()
        optimizer = deca_ds.DECA(model)
        loader = DataLoader(make_data([20, 2][world.client]), 2, num_workers=1)
        if kept:
            train(model, optimizer, deca_ds.keep_in_step(loader))
        else:
            with pytest.raises(DataError, match="keep_in_step"):
                train(model, optimizer, loader)
    return optimizer.steps


def saves_inside_a_block(folder, world):
    model = make_model(tie_word_embeddings=True)
    optimizer = deca_ds.DECA(model, lr=1e-2, inner_steps=8, gossip_every=100, signal="tracking")
    train(model, optimizer, DataLoader(make_data(6, seed=world.client), 2))
    own = copy.deepcopy(model.state_dict())
    model.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "weights.pt")
    torch.save(
        {name: torch.full_like(value, world.client) for name, value in own.items()}, folder / "other.pt"
    )
    dcp.save({"client": torch.tensor(world.client)}, checkpoint_id=folder / "sharded")
    world.gather(None)
    dcp.load(back := {"client": torch.tensor(-1)}, checkpoint_id=folder / "sharded")
    assert back["client"] == world.client
    assert all((value == world.client).all() for value in torch.load(folder / "other.pt").values())
    assert same(own, model.state_dict())
    return own


def with_accelerate(folder, world):
    settings = config(lr="auto") | {
        "gradient_accumulation_steps": 1,
        "scheduler": {"type": "WarmupCosineLR", "params": {"total_num_steps": "auto", "warmup_num_steps": 2}},
    }
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=settings))
    model = make_model()
    with pytest.raises(ValueError, match="optimizer in the config file and in the code"):
        accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    loader = DataLoader(make_data([40, 4][world.client], seed=world.client), 2, shuffle=True)
    optimizer = DummyOptim(model.parameters(), lr=1e-2)
    things = model, optimizer, DataLoader(make_data(2 + 2 * world.client), 2), loader
    model, optimizer, held_out, loader, _ = accelerator.prepare(
        *things, DummyScheduler(optimizer, len(loader))
    )
    lengths = len(loader), len(held_out)
    for step, batch in enumerate(loader):
        accelerator.backward(model(**batch).loss)
        if step == 6:
            accelerator.save_state(folder / "state")
            accelerator.save_model(model, folder / "early")
    accelerator.save_model(model, folder)
    accelerator.load_state(folder / "state")
    return lengths, model.optimizer.deca.steps


def first_local_rank_saves(folder, world):
    """Last, because the other client leaves."""
    model = make_model()
    optimizer = deca_ds.DECA(model, lr=1e-2, inner_steps=8, gossip_every=100, signal="tracking")
    train(model, optimizer, DataLoader(make_data(6, seed=world.client), 2))
    if world.is_leader:
        model.save_pretrained(folder)
    atexit._run_exitfuncs()
    return model.state_dict()


CASES = [
    stock_optimizers,
    training_data,
    own_loaders,
    tiny_loader,
    saves_inside_a_block,
    with_accelerate,
    first_local_rank_saves,
]


def all_cases(folder):
    world = deca_ds.init_distributed(2, timeout=120)
    return {case.__name__: case(folder / case.__name__, world) for case in CASES}


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loops")
    ranks = run_ranks(2, all_cases, folder)
    return lambda case: (folder / case.__name__, [rank[case.__name__] for rank in ranks])


def test_one_epoch_of_training_data_keeps_clients_in_step_and_reaches_every_block(outcome):
    folder, results = outcome(training_data)
    assert results == [(40, 40, 20)] * 2
    assert unchanged(saved(folder)) == []
    assert same(saved(folder), saved(folder / "client-1"))


def test_each_client_has_its_own_monitor_files(outcome):
    folder, _ = outcome(training_data)
    first, second = (
        (own / "Train_Samples_lr.csv").read_text() for own in (folder / "logs", folder / "logs/client-1")
    )
    assert len(first.splitlines()) == len(second.splitlines()) == 21


@pytest.mark.parametrize("kind", ["shuffled", "distributed", "fixed", "workers"])
def test_own_loaders_draw_different_batches_and_equally_many(outcome, kind):
    clients = outcome(own_loaders)[1]
    first, second = (client[kind, (16, 16)][0] for client in clients)
    alike = [step for step, (a, b) in enumerate(zip(first, second, strict=True)) if set(a) & set(b)]
    # A loader that does not shuffle is left alone until a step has shown that it is the training loader.
    assert alike == ([0] if kind == "fixed" else [])
    assert sorted(index for batch in second for index in batch) == sorted([*range(16)] * 2)
    assert [len(client[kind, (30, 8)][0]) for client in clients] == [30, 30]
    assert clients[1][kind, (30, 8)][1] == [[0, 1], [2, 3]] * 2


def test_a_loader_too_short_to_be_found_out_in_time_is_refused_and_the_remedy_works(outcome):
    assert outcome(tiny_loader)[1] == [10, 10]


def mean_of(first, second):
    assert not same(first, second)
    return {name: (first[name] + second[name]) / 2 for name in first}


def test_saving_inside_a_block_writes_the_average_to_each_clients_own_place(outcome):
    folder, owns = outcome(saves_inside_a_block)
    mean = mean_of(*owns)
    for own in (folder, folder / "client-1"):
        torch.testing.assert_close(torch.load(own / "weights.pt"), mean, atol=1e-7, rtol=0)
        torch.testing.assert_close(saved(own), {name: mean[name] for name in saved(own)}, atol=1e-7, rtol=0)


def test_a_last_save_by_one_process_alone_gets_the_average_too(outcome):
    folder, owns = outcome(first_local_rank_saves)
    torch.testing.assert_close(saved(folder), mean_of(*owns), atol=1e-7, rtol=0)


def test_accelerate_lengthens_the_training_loader_and_its_schedule_only(outcome):
    folder, results = outcome(with_accelerate)
    assert results == [((20, 1), 7), ((20, 2), 7)]
    assert unchanged(saved(folder)) == []
    assert same(saved(folder / "early"), saved(folder / "early/client-1"))
