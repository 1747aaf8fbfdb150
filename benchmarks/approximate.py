"""Times two ways of giving up exactness against the exact step, as time to equal held-out loss.

    python -m benchmarks.approximate alpaca.json

One client trains every layer for one round. A shorter exact run gives the price of a little loss in time.
"""

import argparse
import time
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.speed.models import PRETRAINED
from deca_ds import DECA, fast_step
from deca_ds.algorithm.blocks import find_layers
from deca_ds.data import Batches, DataConfig, Examples, Source
from deca_ds.data.partition import hold_out
from deca_ds.training import defaults
from deca_ds.training.config import TrainConfig
from deca_ds.training.evaluation import evaluate
from deca_ds.training.pretrained import Pretrained, load_weights
from deca_ds.training.resolve import resolve
from deca_ds.world import local_worlds


class Mode(NamedTuple):
    inner_steps: int
    int8: bool = False
    #: Visits in a row that get the same batches.
    reuse: int = 1


class Outcome(NamedTuple):
    seconds: float
    loss: float


MODES = {
    "exact": Mode(4),
    "exact, half the steps": Mode(2),
    "frozen layers in 8 bits": Mode(4, int8=True),
    "each batch serves three blocks": Mode(4, reuse=3),
}


def run(config: TrainConfig, mode: Mode, training: Examples, held_out: Examples, seed: int) -> Outcome:
    model, (world,) = load_weights(config.run.model, config.run.dtype or "float32").train(), local_worlds(1)
    layers = tuple(f"{layer}." for layer in find_layers(model))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.startswith(layers))
    fast_step(model, frozen_int8=mode.int8)
    settings = defaults.optimizer_settings(config) | {"inner_steps": mode.inner_steps}
    optimizer = DECA(model, world=world, adapter_rank=0, **settings)
    steps, batches = (
        len(optimizer.blocks) * mode.inner_steps,
        Batches(training, config.run.batch_size, seed=seed),
    )
    optimizer.fit(steps)
    model(**batches.at(0).micro_batches[0]).loss.backward()  # compiles
    optimizer.zero_grad()
    began = time.process_time()
    for position in map(optimizer.schedule.at, range(steps)):
        batch = batches.at(position.visit // mode.reuse * mode.inner_steps + position.inner)
        model(**batch.micro_batches[0]).loss.backward()
        optimizer.step()
    seconds = time.process_time() - began
    optimizer.finish()
    return Outcome(seconds, evaluate(model, held_out, world).overall["loss"])


def gain(outcome: Outcome, exact: Outcome, shorter: Outcome) -> float:
    """The exact step's time for the same loss, over the mode's. Loss is taken as linear in the time's logarithm."""
    slope = np.log(exact.seconds / shorter.seconds) / (exact.loss - shorter.loss)
    return float(exact.seconds * np.exp(slope * (outcome.loss - exact.loss)) / outcome.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=PRETRAINED)
    parser.add_argument("--seeds", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(1)
    pretrained, native = Pretrained.open(args.model), defaults.has_native_bfloat16(torch.device("cpu"))
    flags = {"model": args.model, "data": str(args.data), "output": ".", "clients": 1, "batch_size": 4}
    flags["dtype"] = "bfloat16" if native else "float32"
    config = defaults.fit_settings(resolve(flags), pretrained.hidden_size, native, shards=1)
    training, held_out = hold_out(
        Source.open(args.data, DataConfig(max_length=160)).encode(pretrained.tokenizer), 0
    )

    print("| step | CPU seconds | held-out loss | gain at equal loss |\n|---|---|---|---|")
    means = []
    for name, mode in MODES.items():
        outcomes = [run(config, mode, training, held_out, seed) for seed in range(args.seeds)]
        means.append(Outcome(*map(mean, zip(*outcomes, strict=True))))
        seconds = ", ".join(f"{outcome.seconds:.0f}" for outcome in outcomes)
        losses = ", ".join(f"{outcome.loss:.4f}" for outcome in outcomes)
        found = f"{gain(means[-1], means[0], means[1]):.2f}x" if len(means) > 2 else ""
        print(f"| {name} | {seconds} | {losses} | {found} |", flush=True)


if __name__ == "__main__":
    main()
