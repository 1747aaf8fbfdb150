"""Scores a model that all clients share: loss, and accuracy and macro-F1 for labelled text."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import nn

from deca_ds.data.batches import collate
from deca_ds.data.examples import Example, Examples
from deca_ds.training.scores import scores_of
from deca_ds.world import World

#: Tokens in a call, unless one example is longer. No activations are kept, so this costs less than a step.
CALL_TOKENS = 4096


class Scores(NamedTuple):
    overall: dict[str, float]
    #: On each client's examples, for the clients that have any.
    clients: list[dict[str, float]]


def evaluate(model: nn.Module, examples: Examples, world: World) -> Scores:
    """`examples` are this rank's. Collective across all clients.

    The loss is the mean over supervised tokens. The predicted label is the most probable whole answer.
    """
    choices, losses = (
        len(examples.choices.labels) if examples.choices else 1,
        example_losses(model, examples, world),
    )
    truth = np.maximum(examples.classes, 0)
    mine = {
        "loss": float(losses[np.arange(len(examples)), truth].sum()),
        "tokens": int(examples.targets.sum()),
        "pairs": list(Counter(zip(truth.tolist(), losses.argmin(1).tolist(), strict=True)).items()),
    }
    ranks = [(peer.client, rank) for peer, rank in sorted(world.gather(mine).items()) if rank["tokens"]]
    labels = choices if examples.choices else None
    return Scores(
        _scores([rank for _, rank in ranks], labels),
        [_scores([rank for _, rank in own], labels) for _, own in groupby(ranks, itemgetter(0))],
    )


def example_losses(model: nn.Module, examples: Examples, world: World) -> NDArray[np.float64]:
    """A row for each example, with the summed loss of its answer, of each label, or of each answer of a pair.

    Collective across all clients.
    """
    # By length, since a model that takes the plain step pads each call to its longest example.
    order = np.argsort(examples.lengths, kind="stable")
    examples = examples.select(order)
    width = (
        len(examples.choices.labels) if examples.choices else 1 + (examples.description["shape"] == "pairs")
    )
    each = examples.candidates if examples.choices else examples.parts
    losses = summed_losses(
        model, lambda: (part for index in range(len(examples)) for part in each(index)), world
    )
    return losses.reshape(len(examples), width)[np.argsort(order)]


def summed_losses(
    model: nn.Module, examples: Callable[[], Iterable[Example]], world: World
) -> NDArray[np.float64]:
    """Of each of this rank's `examples()`. Collective across all clients."""
    calls = sum(1 for _ in _calls(examples()))
    counts = [count for peer, count in world.gather(calls).items() if peer.client == world.client]
    model.eval()
    with torch.no_grad():
        parts = [model(**collate(call), per_example=True).loss for call in _calls(examples())]
        # Ranks that gather weights together must make the same number of calls.
        for _ in range(max(counts) - calls):
            filler = Example(np.zeros(2, np.int32), np.array([False, True]))
            model(**collate([filler]), per_example=True)
    model.train()
    return torch.cat(parts or [torch.zeros(0)]).cpu().double().numpy()


def joined(own: NDArray[Any], count: int, world: World) -> NDArray[np.float64]:
    """All `count` rows, of which the client's ranks hold every n-th."""
    whole = torch.zeros(count, *own.shape[1:], dtype=torch.float64)
    whole[world.shard :: world.shards] = torch.from_numpy(np.array(own, np.float64))
    if world.shards > 1:
        dist.all_reduce(whole)
    return whole.numpy()


def _calls(examples: Iterable[Example]) -> Iterator[list[Example]]:
    """A prompt's candidates stay together where they fit, since the fast step computes their prompt once."""
    call: list[Example] = []
    tokens = 0
    for example in examples:
        if call and tokens + len(example.ids) > CALL_TOKENS:
            yield call
            call, tokens = [], 0
        call.append(example)
        tokens += len(example.ids)
    if call:
        yield call


def _scores(ranks: Sequence[dict[str, Any]], labels: int | None) -> dict[str, float]:
    confusion = np.zeros((labels or 1, labels or 1), np.int64)
    for rank in ranks:
        for (truth, predicted), count in rank["pairs"]:
            confusion[truth, predicted] += count
    loss = sum(rank["loss"] for rank in ranks) / sum(rank["tokens"] for rank in ranks)
    return scores_of(loss, confusion if labels else None) | {"examples": int(confusion.sum())}
