"""The clients' data, and the heaviest micro-batches that a run draws from it."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from deca_ds.algorithm.schedule import Schedule
from deca_ds.data.batches import Batches, MicroBatch, collate
from deca_ds.data.config import DEFAULT_LENGTH
from deca_ds.data.examples import Example, Examples
from deca_ds.data.labels import all_labels
from deca_ds.data.partition import set_aside
from deca_ds.data.source import Source
from deca_ds.training.client_data import divided, units_of
from deca_ds.training.config import RunConfig, TrainConfig, of_client
from deca_ds.training.defaults import repeats_in_a_round
from deca_ds.training.evaluation import CALL_TOKENS
from deca_ds.training.pretrained import Pretrained

#: Most batches that are looked at, of all clients together.
_SCANNED = 20_000


class Load(NamedTuple):
    """What one rank has to compute."""

    heaviest: MicroBatch
    #: For each block that the run reaches, its heaviest micro-batch as a share of that one.
    shares: dict[int, float]
    #: The tokens that the prefix cache is offered in a round, and the rows of a scoring call.
    cached_tokens: int
    evaluated_rows: int


@dataclass(frozen=True)
class RealData:
    training: list[Examples]
    evaluation: list[Examples]
    #: How many privacy units each client has, if rows are kept apart.
    units: list[int]

    @classmethod
    def open(cls, config: TrainConfig) -> Self:
        run = config.run
        sources = {file: Source.open(file, config.data) for file in (*run.data, *(run.eval_data or ()))}
        labels = all_labels(source.labels for source in sources.values())
        model = Pretrained.open(run.model, needs_weights=False)
        whole = {file: model.encode(source, labels, bool(config.unit)) for file, source in sources.items()}
        parts = [
            set_aside(
                whole[file],
                whole[run.eval_data[0]] if run.eval_data else None,
                run.seed,
                config.validates,
                run.hold_out,
                bool(config.unit),
            )
            for file in run.data
        ]
        training = [part[0] for part in parts]
        evaluation = [whole[file] for file in run.eval_data or ()] or [part[1] for part in parts]
        if len(training) == 1:
            training = divided(training[0], units_of(sources[run.data[0]], training[0], config.unit), run)
        units = (
            units_of(sources[of_client(run.data, at)], part, config.unit) for at, part in enumerate(training)
        )
        return cls(training, evaluation, [len(np.unique(own)) for own in units if own is not None])

    @property
    def mean_example(self) -> tuple[float, float]:
        """Its tokens, and those with a label."""
        return float(self.training[0].lengths.mean()), float(self.training[0].targets.mean())

    def load(
        self, run: RunConfig, clients: list[int], shards: int, schedule: Schedule, private: bool
    ) -> Load:
        """Of the worst rank of these clients, which all have `shards` ranks."""
        steps = schedule.total_steps or 0
        sharers = shards * (run.clients if len(self.evaluation) == 1 else 1)
        evaluated = max(_evaluated_rows(of_client(self.evaluation, client), sharers) for client in clients)
        if private:  # the draw is secret, and puts the longest examples together
            own = max((self.training[client] for client in clients), key=lambda part: part.lengths.max())
            longest = [
                one for index in np.argsort(own.lengths)[-run.batch_size :] for one in own.parts(int(index))
            ]
            return Load(collate(longest), dict.fromkeys(range(schedule.reached(steps)), 1.0), 0, evaluated)
        scanned = min(steps, max(1, _SCANNED // len(clients)))
        active = [schedule.at(step).block for step in range(scanned)]

        def batches(client: int, shard: int = 0) -> Batches:
            accumulation = run.gradient_accumulation_steps
            return Batches(self.training[client], run.batch_size, shard, shards, accumulation, run.seed)

        tokens = np.array([_heaviest_hands(batches(client), run.batch_size, scanned) for client in clients])
        index, step = np.unravel_index(tokens.argmax(), tokens.shape)
        hands = [
            h for shard in range(shards) for h in batches(clients[index], shard).at(int(step)).micro_batches
        ]
        shares = dict.fromkeys(range(schedule.reached(steps)), 1.0)
        if scanned == steps:
            shares = {block: tokens[:, np.equal(active, block)].max() / tokens.max() for block in shares}

        drawn = min(steps, schedule.at(0).length * schedule.blocks) * batches(clients[0]).size // shards
        cached = (c for c in clients if run.cache_bytes or repeats_in_a_round(schedule, batches(c)))
        parts = [self.training[client] for client in cached]
        return Load(
            max(hands, key=lambda hand: hand["input_ids"].numel()),
            shares,
            int(max(min(drawn, len(part)) * part.lengths.mean() for part in parts) if parts else 0),
            evaluated,
        )

    @property
    def skew(self) -> float | None:
        """The share of its examples that the mean client would have to relabel to get the overall mix."""
        if self.training[0].choices is None:
            return None
        counts = np.array([list((part.label_counts or {}).values()) for part in self.training])
        mixes, overall = counts / counts.sum(1, keepdims=True), counts.sum(0) / counts.sum()
        return float(np.abs(mixes - overall).sum(1).mean() / 2)


@dataclass(frozen=True)
class LongestData:
    """In place of data: no end of examples, each of the greatest length and supervised throughout."""

    length: int

    @classmethod
    def of(cls, config: TrainConfig, context: int | None) -> Self:
        return cls(min(config.data.max_length or DEFAULT_LENGTH, context or np.iinfo(np.int32).max))

    @property
    def mean_example(self) -> tuple[float, float]:
        return self.length, self.length

    def load(
        self, run: RunConfig, clients: list[int], shards: int, schedule: Schedule, private: bool
    ) -> Load:
        steps = schedule.total_steps or 0
        # Different first tokens, or the fast step would compute them as one example.
        examples = [
            Example(np.eye(1, self.length, dtype=np.int32)[0] * index, np.arange(self.length) > 0)
            for index in range(run.batch_size)
        ]
        return Load(
            collate(examples),
            dict.fromkeys(range(schedule.reached(steps)), 1.0),
            steps * run.batch_size * run.gradient_accumulation_steps * self.length,
            max(CALL_TOKENS, self.length),
        )


def _heaviest_hands(batches: Batches, batch_size: int, steps: int) -> list[float]:
    """Tokens in each step's heaviest micro-batch: the longest example, beside others of the mean length."""
    others = (batch_size - 1) / max(1, batches.size - 1)
    drawn = (batches.examples.lengths[batches.indices(step)] for step in range(steps))
    return [lengths.max() + others * (lengths.sum() - lengths.max()) for lengths in drawn]


def _evaluated_rows(examples: Examples, sharers: int) -> int:
    """A prompt comes once for each label in a call, and is computed once."""
    per_call = CALL_TOKENS // (len(examples.choices.labels) if examples.choices else 1)
    return max(int(examples.lengths.max()), min(per_call, int(examples.lengths.sum()) // sharers))
