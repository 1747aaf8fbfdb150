"""A site's checks before a run: the job, its model and data, memory and links, and the time that it will take."""

from collections.abc import Iterator, Sequence
from functools import partial

from deca_ds.data.source import Source
from deca_ds.errors import DecaError
from deca_ds.planning.display import memory_verdict
from deca_ds.planning.pace import Pace, describe, operations_a_second
from deca_ds.planning.plan import Planner
from deca_ds.sites.job import read_site
from deca_ds.sites.probe import Speed, examine_links
from deca_ds.training.config import TrainConfig
from deca_ds.training.job_terms import data_faults, model_faults
from deca_ds.training.pretrained import Pretrained

type Finding = tuple[str, str, str]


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
        plan = (planner := Planner(config, gpu_memory, with_data=True)).plan(config)
    except DecaError as error:
        yield "PROBLEM", "input", str(error)
        return
    remedy = "" if plan.fits else ". `deca-ds plan` with the same flags says what would fit"
    yield "ok" if plan.fits else "PROBLEM", "memory", memory_verdict(plan) + remedy

    operations, trips = operations_a_second(plan, tflops), [speed.round_trip for speed in speeds]
    worst = Speed(max(trips), min(speed.bytes_per_second for speed in speeds)) if speeds else None
    for subject, text in describe(plan, operations, worst, partial(planner.under, config)):
        yield "note", subject, text + ", if the other sites are like this one" * (subject == "time")
    # A private step shows that it is alive after each micro-batch.
    if not config.epsilon and Pace.of(plan, operations, worst).step > site.deadline / 2:
        yield (
            "PROBLEM",
            "deadline",
            f"a step comes near the job's {site.deadline:g} s; make it with a longer --deadline",
        )


def _finding(subject: str, faults: Sequence[str], otherwise: str) -> Finding:
    return ("PROBLEM", subject, "; ".join(faults)) if faults else ("ok", subject, otherwise)
