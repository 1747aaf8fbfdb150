"""One run: simulated clients, set up as `deca-ds train` would set them up."""

import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deca_ds import DECA, fast_step, simulate
from deca_ds.data import Batches, Examples, split
from deca_ds.optimizer.rates import Scale
from deca_ds.privacy.terms import Terms
from deca_ds.training import defaults
from deca_ds.training.config import Dtype, TrainConfig
from deca_ds.training.engines import TorchEngine
from deca_ds.training.evaluation import evaluate
from deca_ds.training.journal import Journal, Totals
from deca_ds.training.output import Output
from deca_ds.training.private_batches import PrivateBatches
from deca_ds.training.resolve import resolve
from deca_ds.world import World, local_worlds
from experiments.adapters import mix_products
from experiments.methods import METHODS, NEVER, Method
from experiments.tasks import TASKS, Workload

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Trial:
    task: str = "ag_news"
    method: str = "default"
    model: str = "EleutherAI/pythia-14m"
    dtype: Dtype = "float32"
    clients: int = 8
    steps: int = 72
    dirichlet: float | None = 0.25
    seed: int = 0
    #: Doublings of the learning rate: of the default ones beside adapters, else of 0.0025 / sqrt(hidden size).
    doublings: int = 0
    #: Further flags of `deca-ds train`.
    flags: dict[str, Any] = field(default_factory=dict)
    #: Shrink gradients until their elements have the size of the learning rate, as those of an 8B model do.
    small_gradients: bool = False

    def config(self, scale: Scale, output: Path) -> TrainConfig:
        method, task = METHODS[self.method], TASKS[self.task]
        flags = {
            "model": self.model,
            "data": task.train,
            "output": output,
            "dtype": self.dtype,
            "transport": "local",
            "clients": self.clients,
            "dirichlet": self.dirichlet if task.test else None,
            "batch_size": task.batch_size,
            "max_steps": self.steps,
            "seed": self.seed,
        }
        flags |= method.flags | self.flags
        if flags.get("inner_steps") == NEVER:
            flags["inner_steps"] = self.steps
        if method.central:
            flags |= {"clients": 1, "dirichlet": None, "weighting": "equal"}
            flags |= {"batch_size": self.clients * flags["batch_size"]}
        assert scale.width
        usual = scale.fill(resolve(flags).optimizer, 1 if method.one_site else flags["clients"])
        rates = {"lr": usual.lr, "adapter_lr": usual.adapter_lr}
        rates = rates if usual.rank else {"lr": float(f"{0.0025 / math.sqrt(scale.width):.1e}")}
        flags = {name: (rate or 0) * 2**self.doublings for name, rate in rates.items()} | flags
        return defaults.fit_settings(resolve(flags), scale.width, native_bfloat16=False, shards=1)


class Outcome(NamedTuple):
    #: The trained parameters, averaged over the clients.
    agreed: Weights
    #: Each client's own, just before the last average.
    own: list[Weights]
    totals: Totals
    #: Of all clients together, in the training loop.
    cpu_seconds: float


def build(trial: Trial, workload: Workload) -> nn.Module:
    model = workload.model()
    torch.manual_seed(trial.seed)
    if adapt := METHODS[trial.method].adapt:
        adapt(model)
    return model


def train(trial: Trial, workload: Workload, config: TrainConfig) -> Outcome:
    method, run, model = METHODS[trial.method], config.run, build(trial, workload)
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    parts = split(workload.training, run.clients, run.dirichlet, run.seed)
    parts = [max(parts, key=len)] if method.one_site else parts
    # Threads that interleave their small operations spend more time on the interpreter's lock than on them.
    turn = Lock()

    def client(model: nn.Module, world: World) -> Outcome:
        def weights() -> Weights:
            return {name: model.get_parameter(name).detach().clone() for name in names}

        settings = defaults.optimizer_settings(config) | {"rule": method.rule}
        if method.rule:
            del settings["signal"]
        engine, own_part = TorchEngine(model, settings, world, 0), parts[world.client]
        optimizer = engine.optimizer
        optimizer.weigh(len(own_part))
        if trial.small_gradients:
            optimizer.fit(trial.steps, max_grad_norm=optimizer.lr * math.sqrt(optimizer.blocks[0].size))
        batches = Batches(own_part, run.batch_size, seed=run.seed)
        if config.epsilon:
            terms = Terms.fit(config.optimizer, sum(map(len, parts)))
            batches = PrivateBatches(own_part, own_part.rows, terms, run.batch_size, engine)
        output, totals = Output(run), Totals()
        output.writes = world.is_leader
        journal, began = Journal(optimizer, output, totals), time.process_time()
        for step in range(1, trial.steps + 1):
            last, batch = step == trial.steps, batches.at(step - 1)
            optimizer.settle()
            if last:
                own = weights()
            with turn:
                loss = engine.gradient(batch)
            if last and method.products:
                _mix(method, model, optimizer, exact=True)
            optimizer.step(accumulated=True)
            if not last:
                _mix(method, model, optimizer, step % (method.average_every or math.inf) == 0)
            journal.record(optimizer.steps, loss.detach(), batch.tokens)
            if journal.due or last:
                journal.roll_call(stop=False, save=False)
        optimizer.finish()
        journal.count_last_bytes()
        return Outcome(weights(), [own], totals, time.process_time() - began)

    outcomes = simulate(model, len(parts), client)
    return outcomes[0]._replace(own=[outcome.own[0] for outcome in outcomes])


def _mix(method: Method, model: nn.Module, optimizer: DECA, exact: bool) -> None:
    """The exchanges that the optimizer does not make itself."""
    world = optimizer.world
    if method.products:
        optimizer.settle()
        row = [1 / world.clients] * world.clients if exact else optimizer.topology.matrix()[world.client]
        shares = {client: float(share) for client, share in enumerate(row) if share}
        model.load_state_dict(mix_products(model, world, shares, optimizer.steps), strict=False)
    elif exact:
        with optimizer.agreed():
            mean = {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}
        model.load_state_dict(mean, strict=False)


def score(trial: Trial, workload: Workload, weights: Weights, examples: Examples) -> dict[str, float]:
    model, (world,) = build(trial, workload), local_worlds(1)
    model.load_state_dict(weights, strict=False)
    fast_step(model, cache_bytes=0)
    try:
        return evaluate(model, examples, world).overall
    finally:
        world.close()
