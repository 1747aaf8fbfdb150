"""DECA and its peers behind one interface. Every peer is stock code with fused AdamW."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import deca_ds
from benchmarks.speed.models import Block
from benchmarks.speed.workloads import Batch
from deca_ds.config import RANK
from deca_ds.data import collate
from deca_ds.integrations.startup import prepare_deepspeed
from deca_ds.model_status import status_of

LR = 1e-5


class Entry(NamedTuple):
    method: str
    #: Which of a feed's lists it trains on.
    feed: str
    #: For DECA: None for one client on each rank, or how one client shards the model over all ranks.
    sharding: str | None = None
    int8: bool = False
    adapter_rank: int = 0

    @property
    def blockwise(self) -> bool:
        return self.method in ("deca", "badam")


PEERS = {
    f"{method}-{way}": Entry(method, feed)
    for method in ("badam", "lora", "zero2", "zero3")
    for way, feed in (("a", "fresh"), ("b", "grouped"))
}
OURS = {"deca": Entry("deca", "fresh"), "deca-repeating": Entry("deca", "repeating")}
SHARDED = {f"deca-{kind}": Entry("deca", "fresh", kind) for kind in ("unsharded", "zero3", "fsdp2")}
VARIED = {
    "deca-int8": Entry("deca", "fresh", int8=True),
    "deca-adapters": Entry("deca", "fresh", adapter_rank=RANK),
}
ENTRIES = OURS | VARIED | PEERS | SHARDED


class Contender:
    #: Seconds spent waiting for gossip inside forward passes.
    waited = 0.0

    def __init__(self, model: Any, optimizer: Any) -> None:
        self.model, self.optimizer = model, optimizer
        self.engine = hasattr(model, "backward")

    def inputs(self, batch: Batch) -> dict[str, Any]:
        rows = [collate([example]) for example in batch]
        ids, labels = ([row[name][0] for row in rows] for name in ("input_ids", "labels"))
        padded = {
            "input_ids": pad_sequence(ids, batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        }
        device = next(self.model.parameters()).device
        return {name: x.to(device, non_blocking=True) for name, x in padded.items()} | {"use_cache": False}

    def backward(self, batch: Batch) -> Tensor:
        loss = self.model(**self.inputs(batch)).loss
        self.model.backward(loss) if self.engine else loss.backward()
        return loss.detach()

    def update(self) -> None:
        if self.engine:
            self.model.step()
        else:
            self.optimizer.step()
            self.optimizer.zero_grad()

    def settle(self) -> None:
        """Finish what is still in flight."""


class Deca(Contender):
    def __init__(self, model: Any, blocks: Sequence[Block], inner_steps: int, entry: Entry) -> None:
        named = [block.modules for block in blocks]
        if entry.adapter_rank:  # all layers learn, and the blocks that are not timed come last
            layers = (f"model.layers.{depth}" for depth in range(len(model.model.layers)))
            named += [[layer] for layer in layers if not any(layer in block.modules for block in blocks)]
        prefixes = tuple(f"{module}." for modules in named for module in modules)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name.startswith(prefixes))
        deca_ds.DECA.settle = self._timed(deca_ds.DECA.settle)  # the process serves this one trial
        self.fast = deca_ds.fast_step(model, frozen_int8=entry.int8)
        settings = {"lr": LR, "inner_steps": inner_steps, "blocks": named}
        settings["adapter_rank"] = entry.adapter_rank
        settings["max_block_size"] = sum(parameter.numel() for parameter in model.parameters())
        if entry.sharding == "zero3":
            prepare_deepspeed()
            engine = _engine(model, 3, None, optimizer={"type": "DECA", "params": settings})
            super().__init__(engine, engine.optimizer)
        else:
            if entry.sharding == "fsdp2":
                for module in (*model.model.layers, model):
                    torch.distributed.fsdp.fully_shard(module)
            super().__init__(model, deca_ds.DECA(model, **settings))
        self._deca = status_of(model).optimizer
        self._deca.check_weights()

    def _timed(self, settle: Callable[[Any], None]) -> Callable[[Any], None]:
        def timed(optimizer: Any) -> None:
            start = time.perf_counter()
            settle(optimizer)
            self.waited += time.perf_counter() - start

        return timed

    def inputs(self, batch: Batch) -> dict[str, Any]:
        return collate(batch)

    def settle(self) -> None:
        self._deca.settle()


def badam(model: Any, blocks: Sequence[Block], inner_steps: int) -> Contender:
    from badam import BlockOptimizer

    optimizer = BlockOptimizer(
        base_optimizer=_gossiping(torch.optim.AdamW(model.parameters(), lr=LR, fused=True)),
        named_parameters_list=list(model.named_parameters()),
        block_prefix_list=[[f"{module}." for module in block.modules] for block in blocks],
        switch_block_every=inner_steps,
        switch_mode="ascending",
        verbose=0,
    )
    # BAdam switches when step + 1 is a multiple of the period, which would shorten the first visit.
    optimizer.global_step = -1
    return Contender(model, optimizer)


def lora(model: Any, tuned: bool, rank: int = 8, plus: int | None = None) -> Contender:
    """With `plus`, beta1 is 0.5, and the output factors' group has that as its "factor" on the rate."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
    model = get_peft_model(model, config, autocast_adapter_dtype=not tuned)
    groups = [
        {"params": [p for name, p in model.named_parameters() if side in name], "factor": factor}
        for side, factor in (("lora_A", 1), ("lora_B", plus or 1))
    ]
    optimizer = torch.optim.AdamW(groups, lr=LR, betas=(0.5 if plus else 0.9, 0.999), fused=True)
    return Contender(model, _gossiping(optimizer))


def zero(model: Any, stage: int) -> Contender:
    return Contender(_engine(model, stage, torch.optim.AdamW(model.parameters(), lr=LR, fused=True)), None)


def _engine(model: Any, stage: int, stock: Any, **config: Any) -> Any:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a minute to compile, for inference only
    config |= {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": stage},
        "bf16": {"enabled": model.dtype == torch.bfloat16},
    }
    return deepspeed.initialize(model=model, optimizer=stock, config=config)[0]


def _gossiping(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Plain gossip between two clients: after each step they exchange and average the trained values."""
    theirs = torch.empty(0)

    @torch.no_grad()
    def gossip(*_: Any) -> None:
        nonlocal theirs
        trained = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        mine, other = torch.cat([parameter.view(-1) for parameter in trained]), 1 - dist.get_rank()
        theirs = theirs if theirs.shape == mine.shape else torch.empty_like(mine)
        for request in dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, mine, other), dist.P2POp(dist.irecv, theirs, other)]
        ):
            request.wait()
        for parameter, part in zip(trained, theirs.split([x.numel() for x in trained]), strict=True):
            parameter.lerp_(part.view_as(parameter), 0.5)

    if dist.is_initialized() and dist.get_world_size() > 1:
        optimizer.register_step_post_hook(gossip)
    return optimizer
