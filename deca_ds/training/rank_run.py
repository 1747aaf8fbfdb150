"""One rank's run, from its data to its results."""

import logging
import math
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from deca_ds.checkpoint.base_model import BaseModelFiles
from deca_ds.checkpoint.export import export
from deca_ds.checkpoint.model_card import ModelCard
from deca_ds.checkpoint.resuming import Checkpoint, fingerprint, newest_common
from deca_ds.checkpoint.saving import Saver
from deca_ds.data.batches import Batches
from deca_ds.errors import CheckpointError
from deca_ds.fast import fast_step, int8
from deca_ds.optimizer import saving
from deca_ds.privacy.terms import Terms
from deca_ds.training import defaults, display
from deca_ds.training.client_data import load_data
from deca_ds.training.config import TrainConfig
from deca_ds.training.divergence import Divergence, has_sound_weights
from deca_ds.training.engines import Engine
from deca_ds.training.evaluation import Scores
from deca_ds.training.interrupts import Interrupts
from deca_ds.training.journal import Journal, Totals
from deca_ds.training.launch import start_time
from deca_ds.training.loop import Progress, train_steps
from deca_ds.training.output import Output
from deca_ds.training.preferences import objective_for
from deca_ds.training.pretrained import Pretrained, base_weights
from deca_ds.training.private_batches import PrivateBatches
from deca_ds.training.samples import Samples
from deca_ds.training.stored_settings import card_of, to_store
from deca_ds.training.validation import History, best_of, held_out_loss
from deca_ds.world import World
from deca_ds.world.agreement import digest, require_same

logger = logging.getLogger("deca_ds")

#: Hosts may be given different commands. These settings decide how long and how all clients learn.
_COMMON = ("passes", "rounds", "max_steps", "lr_schedule", "dtype", "weighting", "preference_beta")

#: With the values that a checkpoint which lacks them stands for.
_SINCE_FORMAT_1 = {"adapter_rank": 0, "adapter_depth": 1, "gradient_rank": 0}
#: The optimizer checks blocks and privacy itself. A graph goes by its fingerprint, the weighting by what it gives.
_FREE_ON_RESUME = (saving.FREE | {"weighting", "epsilon", *_SINCE_FORMAT_1}) - {"seed"}


class RankRun:
    """Every method is collective across all clients."""

    def __init__(
        self,
        config: TrainConfig,
        pretrained: Pretrained,
        world: World,
        make_engine: Callable[[dict[str, Any]], Engine],
        labels: list[str] | None = None,
    ) -> None:
        self.config, self.run, self.world, self.tokenizer = config, config.run, world, pretrained.tokenizer
        run = config.run
        remedy = "Give every host the same"
        require_same(world, "their checkpoints", run.model_dump(include={"save_every", "resume"}), remedy)
        common = {name: config.flat()[name] for name in _COMMON} | {
            "eval_every": run.eval_every or config.validates
        }
        require_same(world, "their runs", common, remedy, sites=True)
        self.data = load_data(config, pretrained, world, labels)
        self._copies = world.transport.gather_clients(self.data.copies)
        if any(self._copies) and world.is_leader:
            logger.warning(
                f"Up to {max(self._copies):,} of a client's evaluation examples have the input of one of its training "
                "examples, so the scores are too kind."
            )
        self.batches = Batches(
            self.data.training,
            run.batch_size,
            world.shard,
            world.shards,
            run.gradient_accumulation_steps,
            run.seed,
        )
        objective = objective_for(self.data.training, run.preference_beta, world)
        settings = defaults.optimizer_settings(config)
        self.engine = make_engine(settings | {"lr_scale": settings["lr_scale"] or objective.lr_scale})
        self.engine.objective = objective
        self.optimizer = self.engine.optimizer
        self.config = defaults.with_rates(config, self.optimizer)
        self.optimizer.check_weights()
        self._share = self.optimizer.weigh(self.data.sizes[world.client])
        if config.epsilon and self.data.units is not None:
            with world.together():
                terms = Terms.fit(config.optimizer, sum(self.data.sizes), self.data.unit)
            self.batches = PrivateBatches(
                self.data.training, self.data.units, terms, run.batch_size, self.engine
            )
        #: Seconds of this launch outside the training loop.
        self._phases = {"start-up": time.time() - start_time()}
        self.output, self._divergence = Output(run), Divergence(pretrained.vocabulary)

    def execute(self, interrupts: Interrupts) -> None:
        with self.output.claimed(self.world):
            summary = self._train(interrupts)
        if summary and self.output.writes:
            display.conclude(summary, self.output.home.model)

    @property
    def _checkpoints(self) -> Path:
        return self.output.folder.checkpoints_of(self.world.local_client)

    def _train(self, interrupts: Interrupts) -> dict[str, Any] | None:
        """Returns the summary, unless the run had finished before."""
        world, output = self.world, self.output
        identity = self._identity()
        saver = Saver(self._checkpoints, self.engine.model, self.optimizer, identity)
        progress = self._begin(saver, identity)
        run = self.run
        if run.resume and set(self._of_writers(output.folder.finished_steps())) == {progress.steps}:
            self._tell(f"{run.output} already holds this run, finished.")
            return None
        with world.together():
            base = self._prepare_saving() if output.writes else None
        if world.is_leader:
            held_out = None if run.eval_data else self.data.evaluated
            display.announce(run, self.optimizer, progress.steps, self.data.sizes, held_out)
            display.announce_privacy(self.config, self.optimizer)
            if title := self.engine.objective.title:
                logger.info(f"Loss     {title}")
        with world.together():
            output.write(output.folder.settings, to_store(self.config))
        if not progress.eval_before:
            progress.eval_before = self._evaluate().overall
            self._divergence.check_start(progress.eval_before["loss"])
            if run.eval_every:
                progress.held_out = [(0, held_out_loss(self.engine, self.data.validation))]
                self._divergence.check_start(math.nan if progress.held_out[0][1] is None else 0)
                progress.answers_before = self._answers()
            if run.save_every != 0 or run.eval_every:
                # Holds no weights yet. It tells a kill before the first real save from a folder that is lost.
                saver.save(asdict(progress), self.engine.objective.state_dict(), best=bool(run.eval_every))

        journal = Journal(self.optimizer, output, progress.totals, self._divergence.note_losses)
        train_steps(
            run, self.engine, self.batches, self.data.validation, progress, journal, saver, interrupts
        )
        saver.close()
        taken = self.optimizer.steps
        if progress.held_out and best_of(progress.held_out)[0] != taken:
            self._go_back(saver.best, progress.held_out)
        self.optimizer.finish()
        journal.count_last_bytes()
        scores, sound = self._evaluate(), all(world.gather(has_sound_weights(self.optimizer.shards)).values())
        self._divergence.check_end(sound, progress.eval_before["loss"], scores.overall["loss"])
        card = self._save_model(base, scores)
        interrupts.listening = False
        summary = self._summarize(progress, taken, card, scores, saver.seconds)
        if run.save_every == 0 and run.eval_every and world.shard == 0:
            saver.discard()
        return summary

    def _go_back(self, name: str | None, held_out: History) -> None:
        """To the best step. That would also hide a run that has diverged."""
        before, last = (math.inf if loss is None else loss for _, loss in (held_out[0], held_out[-1]))
        if best_of(held_out)[0] == 0:
            sound = all(self.world.gather(has_sound_weights(self.optimizer.shards)).values())
            self._divergence.check_end(sound, before, last)
        shards = self.optimizer.shards
        with self.world.together():
            best = Checkpoint(self._checkpoints / str(name), shards)
            untrained = [
                name for block in self.optimizer.blocks for name in block.names if name not in best.names
            ]
            base = base_weights(self.run) if untrained else {}
        for name in dict.fromkeys(untrained):
            shards.write({name: base[name].view(-1)[slice(*shards.span(name))].to(shards.device)})
        best.restore(self.optimizer)

    def _answers(self) -> list[str]:
        """Of the client that writes them."""
        with self._timed("evaluation"):
            samples, world = Samples(self.data.shown, self.tokenizer), self.world
            wanted = self.output.client_writes and len(self.data.shown)
            return samples.answers(self.engine.model, world.device, world.shards > 1) if wanted else []

    def _begin(self, saver: Saver, identity: dict[str, Any]) -> Progress:
        """Fix the run's length and schedule, and restore the checkpoint if there is one to resume."""
        run, world, optimizer = self.run, self.world, self.optimizer
        sizes = self.data.sizes
        # A private batch's size would tell of the examples in each unit.
        batches = sizes if self.config.epsilon else world.survey("their batches", self.batches.size)
        steps = defaults.run_length(self.config, len(optimizer.blocks), sizes, batches)
        progress = Progress(steps, run.length, self.data.training.description)
        progress.first_pass = defaults.steps_per_pass(self.config, sizes, batches)
        checkpoint = newest_common(self._checkpoints, optimizer.shards, world) if run.resume else None
        with world.together():
            if checkpoint is not None:
                checkpoint.check_identity(identity)
                progress = _continued(checkpoint.progress, progress)
                if bool(progress.held_out) != self.config.validates and progress.eval_before:
                    raise CheckpointError(
                        "a resume cannot turn 'eval_every' on or off; drop it from the command"
                    )
        every = defaults.eval_every(self.config, progress.steps, sizes, batches)
        self.run = run.model_copy(update={"eval_every": every})
        self.config = replace(self.config, run=self.run)
        if optimizer.config.total_steps != progress.steps:
            optimizer.fit(progress.steps)
        with world.together():
            defaults.follow_scheduler(self.config, optimizer, progress.steps)
            if run.frozen_int8:
                int8.require_support(world.device)
            fast_step(self.engine.model, frozen_int8=run.frozen_int8)
        if run.cache_bytes is None and not defaults.repeats_in_a_round(optimizer.schedule, self.batches):
            fast_step(self.engine.model, cache_bytes=0)
        # While the model is still the one that the run began with.
        objective, kept = self.engine.objective, checkpoint.cache() if checkpoint else {}
        with self._timed("reference scores") if objective.has_reference else nullcontext():
            objective.take_state(kept)
            objective.refer(self.engine.forward, self.data.evaluation, self.data.validation)
            objective.prepare(
                self.engine.forward,
                self.batches,
                progress.examples,
                progress.steps - (checkpoint.step if checkpoint else 0),
            )
        if checkpoint is not None:
            with world.together():
                checkpoint.restore(optimizer)
            self.engine.fast.load_cache(kept)
            self.engine.loss_scaling = progress.loss_scaling
            saver.continue_from(checkpoint.folder, checkpoint.names, progress.best)
        if run.resume:
            self._tell(
                f"Resuming from step {checkpoint.step}."
                if checkpoint
                else "No checkpoint yet: starting afresh."
            )
        return progress

    def _identity(self) -> dict[str, Any]:
        """What must not change between a checkpoint and its resume."""
        run, optimizer = self.run, self.optimizer
        return (
            run.model_dump(
                include={"clients", "dtype", "freeze", "freeze_embeddings", "frozen_int8", "privacy_unit"}
            )
            | optimizer.config.model_dump(mode="json", exclude=_FREE_ON_RESUME)
            | {"preference_beta": run.preference_beta if self.engine.objective.has_reference else None}
            | {
                name: None if (value := getattr(optimizer.config, name)) == usual else value
                for name, usual in _SINCE_FORMAT_1.items()
            }
            # A site's weight depends on which other sites there are, and that may change.
            | {"client_weight": 1.0 if run.site else self._share}
            | fingerprint(optimizer.shards)
            | {
                "the training data's fingerprint": self.data.training.fingerprint,
                "the topology's fingerprint": digest(run.model_dump(include={"topology"})),
            }
        )

    def _prepare_saving(self) -> BaseModelFiles:
        """Find now what would spoil the last save. On the rank that writes, and not collective."""
        base, shards = BaseModelFiles(self.run.model, self.engine.model), self.optimizer.shards
        trained = sum(math.prod(shape) * shards.read(name).itemsize for name, shape in shards.shapes.items())
        self.output.require_room(trained + sum(tensor.nbytes for tensor in base.dropped.values()))
        return base

    def _save_model(self, base: BaseModelFiles | None, scores: Scores) -> ModelCard:
        card = card_of(
            self.config.flat(),
            self.optimizer.steps,
            self.data.training.description,
            scores.overall,
            self.optimizer.privacy.spent() if self.world.shard == 0 else None,
        )
        card.job, card.attendance = record_of(self.config)["job"], self.optimizer.membership.attendance
        with self._timed("saving"), self.world.together():
            if self.output.client_writes:
                folder = self.output.folder
                export(
                    self.optimizer.shards, base, self.tokenizer, card, folder.model, self.output.held_a_model
                )
        return card

    def _summarize(
        self, progress: Progress, taken: int, card: ModelCard, scores: Scores, checkpoint_seconds: float
    ) -> dict[str, Any]:
        world, totals = self.world, progress.totals
        samples = Samples(self.data.shown, self.tokenizer).described(
            before=progress.answers_before, after=self._answers()
        )
        summary = {
            "steps": taken,
            "planned_steps": progress.steps,
            "saved_step": self.optimizer.steps,
            "held_out": progress.held_out,
            "samples": samples,
            "seconds": totals.seconds,
            "phase_seconds": self._phases,
            "checkpoint_seconds": checkpoint_seconds,
            "tokens": totals.tokens,
            "tokens_per_second": totals.tokens / totals.seconds if totals.seconds else 0.0,
            "peak_memory_bytes": max(world.gather(_peak_memory(world.device)).values()),
            "sent_bytes": totals.sent_bytes,
            "eval": scores.overall,
            "eval_clients": scores.clients if self.data.own_evaluation else None,
            "eval_before": progress.eval_before,
            "eval_copies": self._copies,
            "examples": world.transport.gather_clients(len(self.data.training)),
            "label_counts": self.data.label_counts,
            "passes": world.transport.gather_clients(progress.examples / len(self.data.training)),
            "blocks": [block.name for block in self.optimizer.blocks],
            "spectral_gap": self.optimizer.topology.spectral_gap,
            "prompt": self.data.training.description,
        }
        summary |= card.model_dump(include={"weights", "attendance", "privacy"}) | record_of(self.config)
        if world.site:
            summary |= {"site": world.site.roll.names[world.client], "links": world.site.roll.edges}
        with world.together():
            self.output.write(self.output.folder.summary, summary)
        return summary

    def _evaluate(self) -> Scores:
        with self._timed("evaluation"):
            scores = self.engine.objective.evaluate(self.engine.forward, self.data.evaluation, self.world)
        self.output.monitors.record(self.optimizer.steps, {"eval": scores.overall})
        return scores

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._phases[phase] = self._phases.get(phase, 0.0) + time.monotonic() - start

    def _of_writers(self, value: Any) -> list[Any]:
        return [value for writes, value in self.world.gather((self.output.writes, value)).values() if writes]

    def _tell(self, message: str) -> None:
        if self.world.is_leader:
            logger.info(message)


def record_of(config: TrainConfig) -> dict[str, Any]:
    """What a summary says of the command whose result it is."""
    return {"length": config.run.length, "job": config.job and config.job.hash}


def _continued(saved: dict[str, Any], planned: Progress) -> Progress:
    """A length that was fitted to the batch stays when the batch changes. The user may lengthen the run."""
    progress = replace(Progress(**saved), totals=Totals(**saved["totals"]))
    if progress.length != planned.length:
        if planned.steps < progress.steps:
            raise CheckpointError(
                f"this run was planned for {progress.steps} steps, and a resume cannot cut it to {planned.steps}"
            )
        progress.steps, progress.length = planned.steps, planned.length
    return progress


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
