"""One contender on one workload, in processes of its own."""

import contextlib
import gc
import io
import logging
import os
import socket
import time
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.multiprocessing as mp
from transformers.utils.logging import disable_progress_bar

from benchmarks.speed import contenders, meters, models, operations
from benchmarks.speed.workloads import Batch, Feed
from deca_ds.data import Example
from deca_ds.fast import cpu_attention
from deca_ds.fast.allocator import keep_freed_memory
from deca_ds.world import join

#: Up to this length, transformers' eager attention is faster on a CPU than its default.
_EAGER = 512
_PRELOAD = ["benchmarks.speed.trial", "deepspeed", "peft", "badam", "deca_ds.optimizer", "deca_ds.fast"]


@dataclass(frozen=True)
class Trial:
    contender: str
    model: str
    pretrained: bool
    dtype: str
    blocks: list[models.Block]
    inner_steps: int
    #: One for each process.
    feeds: list[Feed]
    threads: int
    measure_memory: bool


def run(trial: Trial) -> dict[str, Any]:
    """The figures of the slowest process, with the tokens and operations of all."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler announces every start and stop
    method = "spawn" if torch.cuda.is_available() else "forkserver"
    mp.set_forkserver_preload(_PRELOAD)
    results = mp.get_context(method).SimpleQueue()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    try:
        mp.start_processes(_process, (trial, port, results), len(trial.feeds), start_method=method)
    except (mp.ProcessRaisedException, mp.ProcessExitedException) as error:
        logging.error("%s failed: %s", trial.contender, error)
        return {"failure": str(error).strip().splitlines()[-1][:80]}
    found = [results.get() for _ in trial.feeds]
    totals = {name: sum(each[name] for each in found) for name in ("tokens", "operations")}
    return max(found, key=lambda each: each["seconds"]) | totals


def _process(rank: int, trial: Trial, port: int, results: Any) -> None:
    size = len(trial.feeds)
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_SIZE": size, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(trial.threads)
    keep_freed_memory()  # the fast step does this for itself; the peers gain as much from it
    disable_progress_bar()
    entry = contenders.ENTRIES[trial.contender]
    # The peers exchange over the default group, which is one client's.
    world = join(size if entry.method == "deca" and entry.sharding is None else 1)
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        results.put(_measure(trial, entry, getattr(trial.feeds[rank], entry.feed), world))
    world.gather(None)
    world.close()


def _build(trial: Trial, entry: contenders.Entry, model: Any) -> contenders.Contender:
    if entry.method == "deca":
        return contenders.Deca(model, trial.blocks, trial.inner_steps, entry)
    if entry.feed == "grouped" and model.device.type == "cuda" and entry.method != "zero3":
        for name, module in model.named_modules():  # what DECA compiles too
            if name.endswith(("layernorm", "mlp")):
                module.compile(dynamic=True)
    if entry.method == "badam":
        return contenders.badam(model, trial.blocks, trial.inner_steps)
    if entry.method == "lora":
        return contenders.lora(model, tuned=entry.feed == "grouped")
    return contenders.zero(model, int(entry.method[-1]))


def _measure(trial: Trial, entry: contenders.Entry, feed: list[Batch], world: Any) -> dict[str, Any]:
    device, (warm_up, *batches) = world.device, feed
    if not entry.blockwise:  # all their steps cost the same, so one visit's batches say enough
        batches = batches[: trial.inner_steps]
    longest = max(len(example.ids) for batch in batches for example in batch)
    eager = entry.feed == "grouped" and device.type == "cpu" and longest <= _EAGER
    start = meters.now(device)
    model = models.build(
        trial.model, trial.pretrained, getattr(torch, trial.dtype), device, "eager" if eager else "sdpa"
    )
    weights = sum(parameter.nbytes for parameter in model.parameters())
    contender = _build(trial, entry, model)
    result: dict[str, Any] = {"set_up_seconds": meters.now(device) - start}

    start = meters.now(device)
    if trial.measure_memory:
        result["pass_bytes"] = meters.peak_during(lambda: contender.backward(warm_up), device)
    else:
        contender.backward(warm_up)
    contender.optimizer.zero_grad() if entry.blockwise else contender.update()
    result["warm_up_seconds"] = meters.now(device) - start

    gc.collect()
    gc.freeze()  # or BAdam's collection at each switch, frequent here, would walk every import
    world.gather(None)
    result |= _time(contender, batches, trial.inner_steps, device)
    gc.unfreeze()
    result["tokens"] = sum(len(example.ids) for batch in batches for example in batch)
    result["operations"] = _operations(trial, entry, batches)
    result["peak_bytes"] = meters.peak_bytes(device)
    cache = contender.fast.cache if isinstance(contender, contenders.Deca) else None
    result["cache_bytes"] = cache.bytes if cache else 0
    if trial.measure_memory and trial.inner_steps > 1 and not (entry.sharding or contender.engine):
        active = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        if cache:
            cache.budget = 0
            cache.invalidate()
        held = _bytes_in_update(contender, warm_up[0]) - weights
        result["state_per_parameter"] = held / active
    return result


def _bytes_in_update(contender: contenders.Contender, example: Example) -> int:
    """All tensors at the end of one more optimizer step, when its gradients and gossip buffers exist."""
    found = []
    cpu_attention._mask.cache_clear()  # constants, which belong to no optimizer
    stepper = getattr(contender.optimizer, "base_optimizer", contender.optimizer)
    contender.backward([Example(example.ids[:8], np.arange(8) > 0)])
    with stepper.register_step_post_hook(lambda *_: found.append(meters.live_bytes())):
        contender.update()
    contender.settle()
    return found[0]


def _time(
    contender: contenders.Contender, batches: list[Batch], period: int, device: torch.device
) -> dict[str, float]:
    losses, updates = [], []
    start, cpu, own_cpu = meters.now(device), time.process_time(), time.thread_time()
    contender.waited = 0.0
    for batch in batches:
        losses.append(contender.backward(batch))
        before = time.perf_counter()
        contender.update()
        updates.append(time.perf_counter() - before)
    contender.settle()
    seconds, cpu = meters.now(device) - start, time.process_time() - cpu
    if not torch.stack(losses).isfinite().all():
        raise RuntimeError("the loss is not finite")
    result = {"seconds": seconds, "cpu_seconds": cpu}
    # A GPU runs behind the host, so the host's clock cannot say what share an update takes there.
    if device.type == "cpu" and (inner := [x for step, x in enumerate(updates, 1) if step % period]):
        beside = cpu - (time.thread_time() - own_cpu) if torch.get_num_threads() == 1 else 0.0
        passes = (seconds - sum(updates) - contender.waited) / len(batches)
        update = (sum(inner) + contender.waited) / len(inner)
        result["update_share"] = (update + beside / len(batches)) / (passes + update)
    return result


def _operations(trial: Trial, entry: contenders.Entry, batches: list[Batch]) -> float:
    config, total = models.config_of(trial.model), 0.0
    for step, batch in enumerate(batches):
        visit = step // trial.inner_steps
        cached = trial.blocks[visit - 1].depth if visit and entry.feed == "repeating" else 0
        block = trial.blocks[visit] if entry.blockwise else None
        if block and entry.adapter_rank:
            block = block._replace(depth=0)
        total += operations.count(config, entry.method, batch, block, cached)
    return total
