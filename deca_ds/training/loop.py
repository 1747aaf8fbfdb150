"""The training loop."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from deca_ds.checkpoint.saving import Saver
from deca_ds.data.batches import Batches
from deca_ds.data.examples import Examples
from deca_ds.errors import DecaError
from deca_ds.optimizer.membership import Need
from deca_ds.training.config import RunConfig
from deca_ds.training.display import progress_bar
from deca_ds.training.engines import Engine
from deca_ds.training.interrupts import Interrupts
from deca_ds.training.journal import Journal, Totals
from deca_ds.training.validation import History, best_of, has_stalled, held_out_loss
from deca_ds.world import World


@dataclass
class Progress:
    """What a checkpoint keeps beside the weights and the optimizer."""

    #: The length of the run, and the settings that chose it.
    steps: int
    length: list[float | None]
    #: How to prompt the model, for whoever exports it.
    prompt: dict[str, Any]
    eval_before: dict[str, float] = field(default_factory=dict)
    #: Examples that this client has trained on. Not a step count, so that a resume may change the batch.
    examples: int = 0
    loss_scaling: dict[str, float] = field(default_factory=dict)
    totals: Totals = field(default_factory=Totals)
    #: In steps.
    first_pass: float = 0.0
    held_out: History = field(default_factory=list)
    #: The name of the checkpoint with the lowest of those losses, which the saver fills in.
    best: str | None = None
    privacy: dict[str, Any] | None = None
    answers_before: list[str] = field(default_factory=list)


def train_steps(
    run: RunConfig,
    engine: Engine,
    batches: Batches,
    validation: Examples,
    progress: Progress,
    journal: Journal,
    saver: Saver,
    interrupts: Interrupts,
) -> None:
    optimizer, world, loss = engine.optimizer, engine.optimizer.world, math.nan

    def stalled() -> bool:
        return run.may_stop and has_stalled(progress.held_out, progress.first_pass)

    def save(*, stop: bool = False, best: bool = False) -> None:
        progress.loss_scaling = engine.loss_scaling
        progress.privacy = optimizer.privacy.spent(tight=False) if world.shard == 0 else None
        saver.save(
            asdict(progress), engine.fast.cache.state_dict() | engine.objective.state_dict(), best=best
        )
        if stop:
            saver.close()
            with world.together():  # so that one rank says it
                raise DecaError(f"interrupted, and saved at step {optimizer.steps}. Add --resume to continue")

    def while_waiting(need: Need) -> None:
        interrupts.listening = True
        wanted = need == "now" or (need == "when due" and saver.due)
        requests = world.gather((interrupts.requested, wanted and run.save_every != 0))
        stop, due = map(any, zip(*requests.values(), strict=True))
        if stop or due:
            journal.flush()
            save(stop=stop)
            if need == "now":
                saver.commit()

    optimizer.membership.while_waiting = while_waiting
    optimizer.meet()
    interrupts.listening = True
    with progress_bar(optimizer.steps, progress.steps, world) as show:
        while (step := optimizer.steps + 1) <= progress.steps and not stalled():
            block = optimizer.blocks[optimizer.schedule.at(step - 1).block]
            _seed_dropout(run.seed, world, step)
            batch = engine.objective.batch(batches, -(-progress.examples // batches.size))
            progress.examples += batches.size  # first, since a site that waits saves within the step
            journal.record(step, engine.step(batch), batch.tokens)

            last, best, scored = optimizer.steps == progress.steps, False, {}
            if run.eval_every and (last or step % run.eval_every == 0):
                scored = {"held_out_loss": held_out_loss(engine, validation)}
                progress.held_out.append((step, scored["held_out_loss"]))
                last, best = last or stalled(), best_of(progress.held_out)[0] == step
            scheduled = bool(run.save_every and step % run.save_every == 0)
            if world.site and run.save_every != 0:
                # The other sites will not be there to train again for a site that fails after the last step.
                scheduled |= last or optimizer.steps != step
            if journal.due or scheduled or last or scored:
                news = journal.roll_call(interrupts.requested, run.save_every is None and saver.due, scored)
                loss, stop = news.loss, news.stop and not last
                if scheduled or stop or ((news.save or best) and not last):
                    save(stop=stop, best=best)
            show(optimizer.steps, block.name, loss)


def _seed_dropout(seed: int, world: World, step: int) -> None:
    """Randomness is a function of the step, so a checkpoint has no generator state to keep."""
    state = int(np.random.SeedSequence([seed, world.client, world.shard, step]).generate_state(1)[0])
    torch.default_generator.manual_seed(state)
    if world.device.type == "cuda":
        torch.cuda.manual_seed(state)
