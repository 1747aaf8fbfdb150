"""What to change in a run that does not fit. Every suggestion has been planned, and fits."""

from collections.abc import Callable, Iterator
from itertools import accumulate, chain
from operator import or_
from typing import Any, NamedTuple

from deca_ds.errors import ConfigError
from deca_ds.planning.plan import Plan

Change = dict[str, Any]
_MOST_SHARDS = 64
_MOST_HALVINGS_OF_A_BLOCK = 3


class Remedy(NamedTuple):
    change: Change
    plan: Plan


def find_remedies(plan: Plan, replan: Callable[[Change], Plan]) -> list[Remedy]:
    """The mildest fitting form of each single change; if only more devices help, a combination too."""

    def first_fitting(changes: list[Change]) -> list[Remedy]:
        # Memory falls from each change to the next, so if the last does not fit, none does.
        if not changes or not attempt(changes[-1]):
            return []
        return next(found for change in changes if (found := attempt(change)))

    def attempt(change: Change) -> list[Remedy]:
        try:
            changed = replan(change)
        except ConfigError:  # the change contradicts another setting
            return []
        return [Remedy(change, changed)] if changed.fits else []

    ladders = [list(ladder(plan)) for ladder in _LADDERS]
    combined = list(_combinations(ladders))
    remedies = [remedy for ladder in ladders for remedy in first_fitting(ladder)] or first_fitting(combined)
    more = list(_more_shards(plan))
    sharded = first_fitting(more)
    if not sharded and not remedies and combined:
        enough = first_fitting([change | combined[-1] for change in more])
        sharded = enough and first_fitting(
            [{"shards": enough[0].change["shards"]} | step for step in combined]
        )
    return remedies + sharded


def _combinations(ladders: list[list[Change]]) -> Iterator[Change]:
    """Each adds to the one before."""
    return accumulate(chain.from_iterable(ladders), or_)


def _half_precision(plan: Plan) -> Iterator[Change]:
    if plan.run.dtype == "float32" and plan.machine.native_bfloat16:
        yield {"dtype": "bfloat16"}


def _checkpointing(plan: Plan) -> Iterator[Change]:
    able = plan.groups[0].footprint.anatomy.model.supports_gradient_checkpointing
    if able and not plan.run.activation_checkpointing:
        yield {"activation_checkpointing": True}


def _micro_batches(plan: Plan) -> Iterator[Change]:
    """The client's batch stays the same, and so does the result."""
    size, count = plan.run.batch_size, plan.run.gradient_accumulation_steps
    for factor in range(2, size + 1):
        if size % factor == 0:
            yield {"batch_size": size // factor, "gradient_accumulation_steps": count * factor}


def _smaller_blocks(plan: Plan) -> Iterator[Change]:
    largest = max(block.size for block in plan.blocks)
    for halvings in range(1, _MOST_HALVINGS_OF_A_BLOCK + 1):
        yield {"max_block_size": -(-largest // 2**halvings)}


#: In the order in which they are combined. Smaller blocks come last, since they alone lengthen a round.
_LADDERS = (_half_precision, _checkpointing, _micro_batches, _smaller_blocks)


def _more_shards(plan: Plan) -> Iterator[Change]:
    """Only where more devices can be had: on this machine's own, further ranks would share them."""
    count = 2 * max(ranks.count for ranks in plan.ranks)
    while plan.machine.gpus is None and count <= _MOST_SHARDS:
        yield {"shards": count}
        count *= 2
