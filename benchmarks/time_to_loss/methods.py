"""Each method as a function that takes one step on a batch."""

import os
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.functional import pad
from transformers import AttentionInterface

import deca_ds
from benchmarks.speed import contenders
from benchmarks.speed.models import layer_blocks
from benchmarks.time_to_loss.tasks import GPU
from deca_ds.algorithm.schedule import Schedule, rate_factor
from deca_ds.data.batches import IGNORED, MicroBatch
from deca_ds.fast.allocator import keep_freed_memory

type Step = Callable[[int, MicroBatch], None]


class Peer(NamedTuple):
    title: str
    #: Where the search for its rate begins.
    rate: float


PEERS = {
    "lora": Peer("PEFT LoRA", 1e-3),
    "adamw": Peer("AdamW under ZeRO-2", 4e-4),
    "badam": Peer("BAdam", 1e-3),
    "lora+": Peer("LoRA+ with beta1 = 0.5", 4e-4),
}
#: LoRA+: how much faster the output factors learn.
PLUS = 8


def import_libraries(method: str) -> None:
    """Start-up is in nobody's time."""
    for name in (
        "torch._dynamo",
        {"adamw": "deepspeed", "badam": "badam", "deca": "deca_ds.optimizer"}.get(method, "peft"),
    ):
        import_module(name)


def deca(model: Any, steps: int, settings: dict[str, Any]) -> tuple[Step, Callable[[], None]]:
    """With what ends the run."""
    settings = dict(settings)
    deca_ds.fast_step(model, frozen_int8=settings.pop("frozen_int8", None))
    optimizer = deca_ds.DECA(model, total_steps=steps, **settings)

    def step(_: int, batch: MicroBatch) -> None:
        model(**batch).loss.backward()
        optimizer.step()

    return step, optimizer.finish


def peer(name: str, model: Any, steps: int, settings: dict[str, Any]) -> tuple[Step, Callable[[], None]]:
    """Stock code on flattened batches, with fused AdamW and with logits only where there is a label."""
    keep_freed_memory()
    if GPU:
        AttentionInterface.register("flattened", _flash)
        model.set_attn_implementation("flattened")
    schedule, end = Schedule(1, steps, 1, steps), lambda: None
    if name == "adamw":
        if not dist.is_initialized():
            dist.init_process_group("nccl" if GPU else "gloo", store=dist.HashStore(), rank=0, world_size=1)
            os.environ.setdefault("LOCAL_RANK", "0")
        contender = contenders.zero(model, 2)
    elif name == "badam":
        blocks = layer_blocks(model.config.num_hidden_layers)
        schedule = Schedule(len(blocks), max(1, steps // len(blocks)), 1, steps)
        contender = contenders.badam(model, blocks, schedule.steps)
    else:
        contender = contenders.lora(model, True, settings.get("rank", 16), PLUS if name == "lora+" else None)
        end = lambda: contender.model.float().merge_and_unload()  # noqa: E731
    optimizer = contender.optimizer or contender.model.optimizer

    def step(number: int, batch: MicroBatch) -> None:
        # Each of BAdam's blocks goes through the whole warm-up and decay, as DECA's do.
        rate = settings["lr"] * rate_factor("linear", steps, schedule.own_time(number))
        for group in optimizer.param_groups:
            group["lr"] = rate * group.get("factor", 1)
        targets = pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)
        (kept,) = torch.nonzero(targets[0] != IGNORED, as_tuple=True)
        only = {"logits_to_keep": kept, "shift_labels": targets[:, kept], "use_cache": False}
        if GPU:
            positions = batch["position_ids"][0]
            bounds = pad(torch.nonzero(positions == 0)[:, 0], (0, 1), value=len(positions))
            only |= {"cu_seq_lens_q": bounds.int(), "max_length_q": int(positions.max()) + 1}
        inputs = {
            key: x.to(model.device, non_blocking=True) if torch.is_tensor(x) else x
            for key, x in (batch | only).items()
        }
        loss = contender.model(**inputs).loss
        contender.model.backward(loss) if contender.engine else loss.backward()
        contender.update()

    return step, end


def _flash(_: Any, q: Any, k: Any, v: Any, mask: None, *, scaling: float, **given: Any) -> tuple[Any, None]:
    """What transformers does with the flash-attn package, by torch's own copy of that kernel."""
    bounds, longest = given["cu_seq_lens_q"], given["max_length_q"]
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    attend = torch.ops.aten._flash_attention_forward
    return attend(q, k, v, bounds, bounds, longest, longest, 0.0, True, False, scale=scaling)[0][None], None
