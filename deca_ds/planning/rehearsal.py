"""A site's checks before a run: the job, its model and data, memory and links, and the time that it will take."""

import time
from collections.abc import Iterator, Sequence

import torch

from deca_ds.data.source import Source
from deca_ds.errors import DecaError
from deca_ds.planning.display import memory_verdict
from deca_ds.planning.plan import Plan, Planner
from deca_ds.planning.workload import RealData
from deca_ds.sites.job import read_site
from deca_ds.sites.probe import Speed, examine_links
from deca_ds.training.config import TrainConfig
from deca_ds.training.display import duration
from deca_ds.training.job_terms import data_faults, model_faults
from deca_ds.training.pretrained import Pretrained
from deca_ds.world import devices

type Finding = tuple[str, str, str]

#: Of a bare product's speed, what a whole step reaches.
_EFFICIENCY = 0.7
#: For a GPU that is not here: about half of an A100's peak.
ASSUMED_TFLOPS = 150.0


def rehearse(
    config: TrainConfig, gpu_memory: int | None, tflops: float | None, wait: float
) -> Iterator[Finding]:
    """The links come first, so that the sites need not take equally long over the rest."""
    job, run, speeds = config.job, config.run, list[Speed]()
    assert job and run.site
    site = read_site(run.site, job)
    yield "ok", "job", job.hash
    yield from examine_links(site, wait, speeds)
    try:
        faults = [*model_faults(job, run.model, Pretrained.open(run.model))]
        yield _finding("model", faults, "the job's weights, config and tokenizer")
        sources = [Source.open(files[0], config.data) for files in (run.data, run.eval_data) if files]
        yield _finding("data", [*data_faults(job, sources)], f"read as {sources[0].shape}")
        plan = Planner(config, gpu_memory, with_data=True).plan(config)
    except DecaError as error:
        yield "PROBLEM", "input", str(error)
        return
    remedy = "" if plan.fits else ". `deca-ds plan` with the same flags says what would fit"
    yield "ok" if plan.fits else "PROBLEM", "memory", memory_verdict(plan) + remedy

    operations = 1e12 * (tflops or ASSUMED_TFLOPS) if tflops or gpu_memory else _measured(plan)
    computing, talking = _operations(plan) / operations, _talking(plan, speeds)
    # With adapters, the next forward pass needs the sum at once.
    step = computing + talking if plan.optimizer.rank else max(computing, talking)
    links = f"{talking:.2g} s on the links" if speeds else "the links left out"
    yield "note", "time", (
        f"about {duration(plan.steps * step)} for {plan.steps:,} steps, if the other sites are like this one: each "
        f"takes {computing:.2g} s at {operations / 1e12:.3g} TFLOP/s a rank, and {links}"
    )  # fmt: skip
    if step > site.deadline / 2:
        yield (
            "PROBLEM",
            "deadline",
            f"a step comes near the job's {site.deadline:g} s; make it with a longer --deadline",
        )


def _finding(subject: str, faults: Sequence[str], otherwise: str) -> Finding:
    return ("PROBLEM", subject, "; ".join(faults)) if faults else ("ok", subject, otherwise)


def _operations(plan: Plan) -> float:
    """Of one rank in a mean step: two for each weight and token, forward, backward and for the block's gradient."""
    assert isinstance(plan.data, RealData)
    anatomy, examples = plan.groups[0].footprint.anatomy, plan.data.training[0]
    layers = anatomy.size([name for name, layer in anatomy.layer_of.items() if layer])
    passes = (2 if plan.optimizer.rank else 1.5) + 1 / len(plan.blocks)
    each = (
        passes * layers * examples.lengths.mean() + 2 * anatomy.sizes[anatomy.head] * examples.targets.mean()
    )
    return float(2 * each * plan.run.batch_size * plan.run.gradient_accumulation_steps)


def _measured(plan: Plan) -> float:
    device, width = devices.claim(0), plan.groups[0].footprint.anatomy.width
    x, weight = (
        torch.randn(rows, width, device=device).to(getattr(torch, str(plan.run.dtype)))
        for rows in (512, 2 * width)
    )
    float((x @ weight.t())[0, 0])
    began, count = time.perf_counter(), 0
    while time.perf_counter() - began < 0.5:
        count += len(products := [x @ weight.t() for _ in range(8)])
        float(products[-1][0, 0])  # waits for a GPU
    rate = 2 * count * len(x) * weight.numel() / (time.perf_counter() - began)
    return _EFFICIENCY * rate / (plan.ranks[0].count if device.type == "cpu" else plan.sharers)


def _talking(plan: Plan, speeds: Sequence[Speed]) -> float:
    """As if the slowest link carried all that the site sends."""
    if not speeds:
        return 0.0
    trips = plan.topology.trees[0].height + 1 if plan.rule.lockstep else 1 / plan.optimizer.gossip_every
    sending = plan.sent_bytes / plan.steps / min(speed.bytes_per_second for speed in speeds)
    return sending + trips * max(speed.round_trip for speed in speeds)
