"""The optimizer's own part of its `state_dict`: plain values under "deca", tensors under "slices"."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from deca_ds.algorithm.blocks import Block
from deca_ds.algorithm.schedule import Schedule
from deca_ds.errors import CheckpointError
from deca_ds.sharding.state import BlockState, FlatBlock
from deca_ds.world.agreement import digest

VERSION = 1


def describe(
    steps: int,
    schedule: Schedule,
    blocks: Sequence[Block],
    state: BlockState | None,
    own: Mapping[FlatBlock, Tensor],
) -> dict[str, Any]:
    """`own` holds this client's values of blocks that the model, for the moment, holds averaged."""
    slices: dict[str, Tensor] = {}
    for flat, values in own.items():
        slices |= flat.export("weights", values)
    if state:
        for kind, values in state.lasting().items():
            slices |= state.flat.export(kind, values)
    facts = {
        "version": VERSION,
        "steps": steps,
        "pace": [schedule.steps, schedule.visits],
        "blocks": plan(blocks),
        "taken": int(state.taken) if state else None,
        "own_blocks": [blocks.index(flat.block) for flat in own],
    }
    return {"deca": facts, "slices": slices}


def position(saved: Mapping[str, Any], schedule: Schedule, blocks: Sequence[Block]) -> tuple[int, Schedule]:
    """The step to go on from. The saved pace holds, so a run can be extended without losing its place."""
    if "deca" not in saved:
        raise CheckpointError("this state is another optimizer's; load the model's weights without it")
    facts = saved["deca"]
    if facts["version"] != VERSION:
        raise CheckpointError(
            f"the optimizer state has format {facts['version']}; upgrade deca-ds to read it"
        )
    if facts["blocks"] != plan(blocks):
        then, now = facts["blocks"], plan(blocks)
        raise CheckpointError(
            f"the state was saved with other blocks: {then['count']} of up to {then['largest']} elements, where "
            f"this run has {now['count']} of up to {now['largest']}. Use the same model and frozen parameters, "
            "and set 'layers_per_block' and 'max_block_size' to give the saved blocks"
        )
    steps, visits = facts["pace"]
    return facts["steps"], replace(schedule, steps=steps, visits=visits)


def own_weights(saved: Mapping[str, Any], flats: Sequence[FlatBlock]) -> Iterator[tuple[FlatBlock, Tensor]]:
    for index in saved["deca"]["own_blocks"]:
        yield flats[index], flats[index].restore("weights", flats[index].zeros(), saved["slices"])


def restore(saved: Mapping[str, Any], state: BlockState) -> None:
    state.taken.fill_(saved["deca"]["taken"])
    kinds = {key.partition("/")[0] for key in saved["slices"]}
    for kind, values in state.lasting().items():
        if kind != "correction" or kind in kinds:  # tracking can begin at any step
            state.flat.restore(kind, values, saved["slices"])
    if "late" in kinds:
        state.late = [(slice(None), state.flat.restore("late", state.flat.zeros(), saved["slices"]))]


def plan(blocks: Sequence[Block]) -> dict[str, Any]:
    pieces = [block.pieces for block in blocks]
    return {"count": len(blocks), "largest": max(block.size for block in blocks), "digest": digest(pieces)}
