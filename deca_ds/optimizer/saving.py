"""The optimizer's own part of its `state_dict`: plain values under "deca", tensors under "slices".

Every kind of checkpoint holds the optimizer in this one form, and `upgraded` is the one way in for older ones.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from deca_ds.algorithm.blocks import Block
from deca_ds.config import DecaConfig
from deca_ds.errors import CheckpointError
from deca_ds.optimizer import format_1
from deca_ds.optimizer.visits import Visits
from deca_ds.sharding.flat_block import FlatBlock
from deca_ds.world.agreement import digest

VERSION = 2
#: Settings that a state does not carry: links are open before it is loaded, and it has its blocks and pace.
FREE = {
    "total_steps",
    "overlap",
    "topology",
    "seed",
    "client_weight",
    "blocks",
    "layers_per_block",
    "max_block_size",
}


def kept_settings(config: DecaConfig) -> dict[str, Any]:
    return config.model_dump(mode="json", exclude=FREE)


def describe(visits: Visits, own: Mapping[FlatBlock, Tensor]) -> dict[str, Any]:
    """`own` holds this client's values of blocks that the model, saves averaged, or with their adapters."""
    slices: dict[str, Tensor] = {}
    for flat, values in own.items():
        slices |= flat.export("weights", values)
    if state := visits.state if visits.position.inner else None:
        late = {"late": state.flat.zeros()} if state.late else {}
        for elements, pull in state.late:
            late["late"][elements] = pull
        for name, values in (state.lasting | late).items():
            slices |= state.flat.export(name, values)
    if visits.adapters:
        slices |= visits.adapters.export()
    facts = {
        "version": VERSION,
        "settings": kept_settings(visits.config),
        "lockstep": visits.rule.lockstep,
        "steps": visits.steps,
        "pace": [visits.schedule.steps, visits.schedule.visits],
        "blocks": plan([flat.block for flat in visits.flats]),
        "taken": int(state.taken) if state else None,
        "adapters": visits.adapters.facts() if visits.adapters else None,
        "own_blocks": [visits.flats.index(flat) for flat in own],
    }
    return {"deca": facts, "slices": slices}


def upgraded(saved: Mapping[str, Any], preset: str, *, deepspeed: bool = False) -> dict[str, Any]:
    """In today's format. `preset` and `deepspeed` say how the optimizer was made, which format 1 does not."""
    if "deca" not in saved:
        raise CheckpointError("this state is another optimizer's; load the model's weights without it")
    if (version := saved["deca"]["version"]) not in (1, VERSION):
        raise CheckpointError(f"the optimizer state has format {version}; upgrade deca-ds to read it")
    return format_1.upgrade(saved, preset, deepspeed) if version == 1 else dict(saved)


def saved_blocks(facts: Mapping[str, Any], blocks: list[Block], others: Iterable[list[Block]]) -> list[Block]:
    """`blocks`, or those of `others` that the state was saved with."""
    then, now = facts["blocks"], plan(blocks)
    if found := blocks if then == now else next((other for other in others if plan(other) == then), None):
        return found
    raise CheckpointError(
        f"the state was saved with other blocks: {then['count']} of up to {then['largest']} elements, where "
        f"this run has {now['count']} of up to {now['largest']}. Use the same model and frozen parameters, "
        "and set 'layers_per_block' and 'max_block_size' to give the saved blocks"
    )


def restore(saved: Mapping[str, Any], visits: Visits) -> None:
    facts, slices = saved["deca"], saved["slices"]
    for flat in (visits.flats[index] for index in facts["own_blocks"]):
        visits.store(flat, flat.restore("weights", flat.zeros(), slices))
    if visits.adapters:
        visits.adapters.restore(slices, facts["adapters"]["taken"])
    visits.go_to(facts["steps"])
    if facts["taken"] is None:
        return
    state, names = visits.open(), {key.partition("/")[0] for key in slices}
    state.taken.fill_(facts["taken"])
    for name, values in state.lasting.items():
        # One that starts at zero, such as tracking's correction, may begin at any step.
        if name in names or name in ("x", "m", "v") or visits.buffers[name] == "weights":
            state.flat.restore(name, values, slices)
    if "late" in names:
        state.late = [(slice(None), state.flat.restore("late", state.flat.zeros(), slices))]
    visits.store(state.flat, state.master)


def plan(blocks: Sequence[Block]) -> dict[str, Any]:
    pieces = [block.pieces for block in blocks]
    return {"count": len(blocks), "largest": max(block.size for block in blocks), "digest": digest(pieces)}
