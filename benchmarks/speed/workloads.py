"""The examples that each contender gets: from the data folder, or random tokens where there is none."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.speed.models import PRETRAINED
from deca_ds.data import DataConfig, Example, Source

WINDOW = 2048
Batch = list[Example]


class Workload(NamedTuple):
    file: str
    batch_size: int
    #: Of the random stand-in: median length, spread of its logarithm, and share of the tokens with labels.
    stand_in: tuple[int, float, float]


WORKLOADS = {
    "short": Workload("tfns_train.csv", 16, (30, 0.4, 0.09)),
    "alpaca": Workload("alpaca.json", 4, (130, 0.8, 0.85)),
    "long": Workload("sharegpt_tools.json", 1, (WINDOW, 0.0, 0.5)),
}


class Feed(NamedTuple):
    """One client's batches, in order. The first of each list is for warming up."""

    #: No example comes twice.
    fresh: list[Batch]
    #: The batches of the first visit again at every visit.
    repeating: list[Batch]
    #: As `fresh`, but each batch holds examples of nearly one length: length grouping at its best.
    grouped: list[Batch]


def load(name: str, folder: Path | None) -> list[Example]:
    workload = WORKLOADS[name]
    if folder is None:
        return _random(workload)
    from transformers import AutoTokenizer

    source = Source.open(folder / workload.file, DataConfig())
    encoded = source.encode(AutoTokenizer.from_pretrained(PRETRAINED), source.labels, context=WINDOW)
    examples = [encoded[index] for index in range(len(encoded))]
    if name != "long":
        return examples
    # Conversations end to end, cut into full windows that attend throughout.
    ids, supervised = (np.concatenate(part) for part in zip(*examples, strict=True))
    starts = range(0, len(ids) - WINDOW + 1, WINDOW)
    return [
        Example(ids[at : at + WINDOW], supervised[at : at + WINDOW] & (np.arange(WINDOW) > 0))
        for at in starts
    ]


def _random(workload: Workload) -> list[Example]:
    median, spread, labelled = workload.stand_in
    random = np.random.default_rng(0)
    lengths = np.clip(np.rint(random.lognormal(np.log(median), spread, 4000)), 8, WINDOW).astype(int)
    return [
        Example(
            random.integers(49152, size=length, dtype=np.int32), np.arange(length) >= (1 - labelled) * length
        )
        for length in lengths
    ]


def feeds(
    examples: list[Example], batch_size: int, inner_steps: int, visits: int, clients: int
) -> list[Feed]:
    """Every visit of every client gets examples of the same lengths, so that a few steps compare fairly."""
    lengths = np.array([len(example.ids) for example in examples])
    count = batch_size * inner_steps
    if count * (visits + 1) * clients > len(examples):
        raise SystemExit(
            f"{len(examples)} examples are too few not to repeat; lower --blocks or --inner-steps"
        )
    quantiles = np.quantile(lengths, (np.arange(count) + 0.5) / count)
    visit = np.random.default_rng(0).permutation(quantiles).reshape(inner_steps, batch_size)

    def deal(shapes: np.ndarray) -> list[list[Batch]]:
        unused = lengths.astype(float)

        def nearest(length: float) -> Example:
            index = int(np.abs(unused - length).argmin())
            unused[index] = np.inf
            return examples[index]

        steps = [
            [[nearest(x) for x in shape] for _ in range(clients)]
            for shape in (shapes[0], *[*shapes] * visits)
        ]
        return [list(own) for own in zip(*steps, strict=True)]

    even = visit.mean(1, keepdims=True).repeat(batch_size, 1)
    return [
        Feed(fresh, fresh[:1] + fresh[1 : 1 + inner_steps] * visits, grouped)
        for fresh, grouped in zip(deal(visit), deal(even), strict=True)
    ]
