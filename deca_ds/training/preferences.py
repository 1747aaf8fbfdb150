"""DPO for pairs (Rafailov et al., 2023) and KTO for rated answers (Ethayarajh et al., 2024), as TRL defines them.

Both work on an answer's reward, r = beta * (log p(answer) - log p_reference(answer)). The reference is the model that
the run began with. Its scores are taken beforehand, so no second model is in memory.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from deca_ds.config import PREFERENCE_SCALE
from deca_ds.data.batches import Batches, MicroBatch, Step, collate
from deca_ds.data.examples import Example, Examples
from deca_ds.training.evaluation import Scores, example_losses, joined, summed_losses
from deca_ds.training.objective import Objective
from deca_ds.world import World

_KEY = "reference scores"
_INPUTS = ("input_ids", "labels", "position_ids")


class Preferences(Objective, ABC):
    lr_scale, has_reference = PREFERENCE_SCALE, True

    def __init__(self, beta: float, world: World) -> None:
        self._beta, self._world = beta, world
        #: The reference's losses: of the two sequences of each training example, NaN where not yet needed.
        self._training = torch.empty(0, 2)
        #: And of sets of held-out examples, by their fingerprints.
        self._held_out: dict[str, NDArray[np.float64]] = {}

    def refer(self, model: nn.Module, *held_out: Examples) -> None:
        for examples in held_out:
            losses = example_losses(model, examples, self._world)
            self._held_out.setdefault(examples.fingerprint, losses)

    def prepare(self, model: nn.Module, batches: Batches, drawn: int, steps: int) -> None:
        _without_dropout(model)
        examples, world, first = batches.examples, self._world, -(-drawn // batches.size)
        if len(self._training) != len(examples):
            self._training = torch.full((len(examples), 2), math.nan)
        needed = torch.arange(len(examples))
        if batches.repeatable and batches.passes(steps) < 2 and not world.site:  # a site may have to go back
            needed = torch.tensor(np.unique([batches.indices(first + step) for step in range(steps)])).long()
        needed = needed[self._training[needed, 0].isnan()]
        own = needed[world.shard :: world.shards].tolist()
        losses = summed_losses(
            model, lambda: (one for index in own for one in self._sequences(examples, index)), world
        )
        self._training[needed] = torch.from_numpy(joined(losses.reshape(-1, 2), len(needed), world)).float()

    def state_dict(self) -> dict[str, Tensor]:
        return {_KEY: self._training}

    def take_state(self, saved: dict[str, Tensor]) -> None:
        self._training = saved.pop(_KEY, self._training).clone()

    def evaluate(self, model: nn.Module, examples: Examples, world: World) -> Scores:
        losses, rewards, right = self._judged(model, examples, world)
        groups = [rewards[right], rewards[~right]]
        # The base model prefers neither, which counts as half.
        hits = (np.sign(np.where(right, rewards, -rewards)) + 1) / 2
        own = [
            len(losses),
            losses.sum(),
            hits.sum(),
            *(x for group in groups for x in (len(group), group.sum())),
        ]
        ranks = [
            (peer.client, sums) for peer, sums in sorted(world.gather([*map(float, own)]).items()) if sums[0]
        ]
        clients = [[sums for _, sums in alike] for _, alike in groupby(ranks, lambda rank: rank[0])]
        return Scores(_scores([sums for _, sums in ranks]), list(map(_scores, clients)))

    def scored(
        self, model: nn.Module, examples: Examples, world: World
    ) -> tuple[NDArray[np.float64], NDArray[Any]]:
        return self._judged(model, examples, world)[0][:, None], np.ones(len(examples))

    def _rewards(self, model: nn.Module, examples: Examples, world: World) -> NDArray[np.float64]:
        return self._beta * (self._held_out[examples.fingerprint] - example_losses(model, examples, world))

    def _own_rewards(self, model: nn.Module, batch: MicroBatch, reference: Tensor) -> Tensor:
        losses: Tensor = model(**{name: batch[name] for name in _INPUTS}, per_example=True).loss
        return self._beta * (reference.to(losses.device, non_blocking=True) - losses.view(reference.shape))

    def _step(self, batches: Batches, number: int, more: Callable[[list[int]], MicroBatch]) -> Step:
        """Its `supervised` counts examples."""
        step = batches.at(number)
        for micro_batch, hand in zip(step.micro_batches, batches.hands(number), strict=True):
            micro_batch |= {"reference": self._training[hand]} | more(hand)
        return step._replace(supervised=batches.size)

    @abstractmethod
    def _sequences(self, examples: Examples, index: int) -> list[Example]:
        """The two of a training example that the reference scores."""

    @abstractmethod
    def _judged(self, model: nn.Module, examples: Examples, world: World) -> tuple[NDArray[Any], ...]:
        """For each example: its loss, a reward, and whether that should be above zero."""


class Dpo(Preferences):
    """loss = -log sigmoid(r(chosen) - r(rejected)). The fast step computes their common prompt once."""

    title = "DPO: chosen answers over rejected ones"

    def batch(self, batches: Batches, number: int) -> Step:
        return self._step(batches, number, lambda hand: {})

    def losses(self, model: nn.Module, batch: Step) -> Iterator[Tensor]:
        for micro_batch in batch.micro_batches:
            chosen, rejected = self._own_rewards(model, micro_batch, micro_batch["reference"]).unbind(1)
            yield -F.logsigmoid(chosen - rejected).sum() / batch.supervised

    def _sequences(self, examples: Examples, index: int) -> list[Example]:
        return examples.parts(index)

    def _judged(self, model: nn.Module, examples: Examples, world: World) -> tuple[NDArray[Any], ...]:
        margins = np.subtract(*self._rewards(model, examples, world).T)
        return np.logaddexp(0, -margins), margins, np.ones(len(margins), bool)


class Kto(Preferences):
    """loss = sigmoid(z - r) for a good answer, and sigmoid(r - z) for a bad one.

    z is the mean reward, over the client's batch and at least zero, of each prompt with another's answer. It has no
    gradient. In evaluation and in a private step it is zero, so that no example depends on another.
    """

    title = "KTO: answers that are marked true over those marked false"

    def batch(self, batches: Batches, number: int) -> Step:
        def more(hand: list[int]) -> MicroBatch:
            crossed = collate([self._sequences(batches.examples, index)[1] for index in hand])
            good = torch.from_numpy(batches.examples.classes[hand] == 1)
            return {"good": good} | {f"crossed {name}": values for name, values in crossed.items()}

        return self._step(batches, number, more)

    def losses(self, model: nn.Module, batch: Step) -> Iterator[Tensor]:
        usual = 0 if batch.units else self._usual(model, batch)
        for each in batch.micro_batches:
            gains = self._own_rewards(model, each, each["reference"][:, 0]) - usual
            good = each["good"].to(gains.device, non_blocking=True)
            yield torch.where(good, -gains, gains).sigmoid().sum() / batch.supervised

    @torch.no_grad()
    def _usual(self, model: nn.Module, batch: Step) -> Tensor:
        rewards = [
            self._own_rewards(
                model, {name: each[f"crossed {name}"] for name in _INPUTS}, each["reference"][:, 1]
            )
            for each in batch.micro_batches
        ]
        total = torch.cat(rewards).sum()
        if self._world.shards > 1:
            dist.all_reduce(total)
        return (total / batch.supervised).clamp(min=0)

    def _sequences(self, examples: Examples, index: int) -> list[Example]:
        """The other answer is that of the example half the file away, since neighbours often share their prompt."""
        own, other = examples[index], examples[(index + max(1, len(examples) // 2)) % len(examples)]
        limit = examples.description["max_length"]
        ids, supervised = (
            np.concatenate([mine[: own.prompt_length], theirs[other.prompt_length :]])[:limit]
            for mine, theirs in zip(own, other, strict=True)
        )
        return [own, Example(ids, supervised)]

    def _judged(self, model: nn.Module, examples: Examples, world: World) -> tuple[NDArray[Any], ...]:
        rewards, good = self._rewards(model, examples, world)[:, 0], examples.classes == 1
        return np.exp(-np.logaddexp(0, np.where(good, rewards, -rewards))), rewards, good


def objective_for(examples: Examples, beta: float, world: World) -> Objective:
    kinds: dict[str, Callable[[float, World], Objective]] = {"pairs": Dpo, "rated": Kto}
    kind = kinds.get(examples.description["shape"])
    return kind(beta, world) if kind else Objective()


def _scores(ranks: list[list[float]]) -> dict[str, float]:
    count, loss, hits, good, good_rewards, bad, bad_rewards = np.sum(ranks, axis=0).tolist()
    margin = good_rewards / max(1, good) - bad_rewards / max(1, bad)
    return {
        "loss": loss / count,
        "preference_accuracy": hits / count,
        "margin": margin,
        "examples": int(count),
    }


def _without_dropout(model: nn.Module) -> None:
    """Its noise would pass for a reward."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        elif isinstance(vars(module).get("attention_dropout"), float):
            vars(module)["attention_dropout"] = 0.0
