"""Programs that use only what the user docs show, and set as little as they can, so that defaults matter.

Each runs in the fixtures' folder. The released version runs it whole, saving in the middle of a block, and a
later version runs it again with `resume`.
"""

import os
from pathlib import Path

import torch
from safetensors.torch import save_file

import deca_ds
from tests import toys
from tests.dropin import tiny
from tests.ranks import run_ranks
from tests.threads import in_threads
from tests.training.runs import command, flags

PRESETS = ("default", "paper", "wan")
SCHEDULERS = ("relative", "absolute")
CLIENTS, SITES = 4, 3
SAVED_AT, STEPS = 13, 24


def _settings(preset):
    return {"preset": preset, "layers_per_block": 1} | ({"inner_steps": 6} if preset == "paper" else {})


def _train(folder, settings):
    os.chdir(folder)
    common = {
        "model": "base",
        "data": "train.csv",
        "max_steps": STEPS,
        "save_every": SAVED_AT,
    }
    outcome = command(flags(**common | settings))
    assert outcome.code == 0, outcome.text
    return outcome.text


def train(folder, preset, resume=False):
    settings = {"clients": CLIENTS, "dirichlet": 1, "output": f"train-{preset}", "resume": resume or None}
    return run_ranks(CLIENTS, _train, folder, _settings(preset) | settings)[0]


def sites(folder, resume=False):
    def site(index):
        own = {"site": f"site-{index}/site.json", "data": f"site-{index}.csv", "output": f"sites-{index}"}
        return run_ranks(1, _train, folder, _settings("default") | own | {"resume": resume or None})[0]

    return in_threads(site, range(SITES))


def state_dict(folder, preset, resume=False):
    home = Path(folder, f"state-{preset}")
    home.mkdir(exist_ok=True)

    def client(model, world):
        optimizer = deca_ds.DECA(model, world=world, total_steps=STEPS, **_settings(preset))
        file = home / f"client-{world.client}.pt"
        if resume:
            weights, state = torch.load(file)
            model.load_state_dict(weights)
            optimizer.load_state_dict(state)
        while optimizer.steps < STEPS:
            toys.loss_of(model, world.client, optimizer.steps).backward()
            optimizer.step()
            if optimizer.steps == SAVED_AT:
                torch.save((model.state_dict(), optimizer.state_dict()), file)
        optimizer.finish()
        return {name: value.clone() for name, value in model.state_dict().items()}

    save_file(deca_ds.simulate(toys.toy(), CLIENTS, client)[0], home / "model.safetensors")


def scheduled(folder, kind, resume=False):
    """A lone client with the default rate, and a scheduler that begins from that rate or from one of its own."""
    model, home = tiny.make_model(hidden_size=8), Path(folder, f"scheduled-{kind}")
    home.mkdir(exist_ok=True)
    optimizer = deca_ds.DECA(model, total_steps=STEPS)
    if kind == "relative":
        optimizer.follow(torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 3 * (1 - step / STEPS)))
    else:
        optimizer.follow(torch.optim.lr_scheduler.OneCycleLR(optimizer, 8.8e-4, STEPS, cycle_momentum=False))
    if resume:
        weights, state = torch.load(home / "saved.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    while optimizer.steps < STEPS:
        row = tiny.make_data(1, optimizer.steps)[0]["input_ids"][None]
        model(row, labels=row).loss.backward()
        optimizer.step()
        if optimizer.steps == SAVED_AT:
            torch.save((model.state_dict(), optimizer.state_dict()), home / "saved.pt")
    save_file(model.state_dict(), home / "model.safetensors")


def _deepspeed(folder, preset, resume):
    import deepspeed

    os.chdir(folder)
    world, model, home = deca_ds.init_distributed(CLIENTS), toys.toy(), f"deepspeed-{preset}"
    config = tiny.config(2, total_steps=STEPS, **_settings(preset))
    engine = deepspeed.initialize(model=model, config=config)[0]
    if resume:
        engine.load_checkpoint(home)
    while engine.global_steps < STEPS:
        engine.backward(10 * engine(toys.batch(world.client, engine.global_steps)))  # so that clipping bites
        engine.step()
        if engine.global_steps == SAVED_AT:
            engine.save_checkpoint(home)
    engine.optimizer.deca.finish()
    if world.is_leader:
        save_file(model.state_dict(), Path(home, "model.safetensors"))


def deepspeed(folder, preset, resume=False):
    run_ranks(CLIENTS, _deepspeed, folder, preset, resume)


def _trainer(folder, preset, resume):
    from transformers import Trainer, TrainingArguments

    os.chdir(folder)
    world, home = deca_ds.init_distributed(CLIENTS), f"trainer-{preset}"
    config = tiny.config(2, **_settings(preset)) | {"gradient_clipping": "auto"}
    rhythm = {"max_steps": STEPS, "save_steps": SAVED_AT, "per_device_train_batch_size": 2}
    args = TrainingArguments(home, deepspeed=config, disable_tqdm=True, dataloader_pin_memory=False, **rhythm)
    data = tiny.make_data(8 + 8 * world.client, seed=world.client)
    trainer = Trainer(tiny.make_model(hidden_size=8, initializer_range=0.5), args, train_dataset=data)
    trainer.train(f"{home}/checkpoint-{SAVED_AT}" if resume else None)
    trainer.save_model()


def trainer(folder, preset, resume=False):
    run_ranks(CLIENTS, _trainer, folder, preset, resume)
