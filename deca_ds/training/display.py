"""What the first rank shows: the plan, one progress bar, and the closing summary."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Event, Thread
from typing import Any

import torch
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from deca_ds.optimizer import DECA
from deca_ds.sites.attendance import as_text
from deca_ds.sites.job import PUBLIC
from deca_ds.sites.transport import SiteTransport
from deca_ds.training.comparison import verdict
from deca_ds.training.config import RunConfig, TrainConfig
from deca_ds.world import World

logger = logging.getLogger("deca_ds")

_SCORES = {
    "loss": "loss",
    "accuracy": "accuracy",
    "macro_f1": "macro-F1",
    "preference_accuracy": "preference accuracy",
    "margin": "margin",
}
_MOST_LISTED = 8
#: Between lines of a log at the most, and of a wait before it is logged.
_LOG_SECONDS, _WAIT_SECONDS = 300, 3


def announce(run: RunConfig, optimizer: DECA, steps: int, sizes: list[int], held_out: int | None) -> None:
    blocks, last = optimizer.blocks, optimizer.schedule.at(steps - 1)
    graph: str = run.topology if isinstance(run.topology, str) else "your own"
    if site := optimizer.world.site:
        graph = f"of the sites {site.named(range(len(sizes)))}"
    trained = sum(block.size for block in blocks)
    logger.info(f"Model    {run.model}: {trained:,} parameters to train in {len(blocks)} blocks, {run.dtype}")
    device = optimizer.world.device
    logger.info(f"Device   {torch.cuda.get_device_name(device) if device.type == 'cuda' else 'CPU'}")
    logger.info(f"Clients  {len(sizes)}, with {_each(sizes, '{:,}')} examples")
    if held_out:
        logger.info(
            f"         {held_out:,} more examples are held out for evaluation, for want of --eval-data"
        )
    logger.info(f"Graph    {graph}, spectral gap {optimizer.topology.spectral_gap:.3f}")
    length = f"{'up to ' * run.may_stop}{steps:,} steps"
    logger.info(f"Length   {length}, {last.length} to a block, in {last.round + 1} round(s)")
    config = optimizer.config
    adapters = f"; {config.adapter_lr:g} for adapters of rank {config.rank}" if config.rank else ""
    logger.info(f"Rates    {config.lr:g} for the block{adapters}")


def announce_privacy(config: TrainConfig, optimizer: DECA) -> None:
    if config.epsilon:
        logger.info(optimizer.privacy.promise())
    if config.epsilon and config.run.site:
        logger.info(f"Public   {'; '.join(PUBLIC)}")
    elif config.run.site:
        chosen = "epsilon" in config.given
        logger.warning(f"Privacy  none: {'epsilon is off' if chosen else 'this run began without it'}")


@contextmanager
def progress_bar(start: int, steps: int, world: World) -> Iterator[Callable[[int, str, float], None]]:
    """Yields `show(step, block, loss)`. A log file gets a line for each tenth, or every few minutes, instead."""
    console, shown, site = Console(stderr=True), world.is_leader, world.site
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.description}{task.fields[sites]}", markup=False),
    )
    live, ended = shown and console.is_terminal, Event()
    with Progress(*columns, console=console, disable=not live, refresh_per_second=2) as bar:
        task = bar.add_task("", total=steps, completed=start, sites="")
        began = logged_at = time.monotonic()
        taken = 0

        def show(step: int, block: str, loss: float) -> None:
            nonlocal logged_at, taken
            now, taken = time.monotonic(), taken + 1
            if live:
                bar.update(task, completed=step, description=f"loss {loss:.3f}  {block}")
            elif shown and (step * 10 // steps > (step - 1) * 10 // steps or now - logged_at > _LOG_SECONDS):
                logged_at, left = now, duration((now - began) / taken * (steps - step))
                logger.info(f"step {step}/{steps}  loss {loss:.3f}  {block}  {left} left{_presence(site)[0]}")

        def watch() -> None:
            """From another thread, since the loop says nothing while it waits."""
            before, seconds = "", 0
            while not ended.wait(1):
                present, awaited = _presence(site)
                bar.update(task, sites=present + f"; waiting for {awaited}" * bool(awaited))
                before, seconds = awaited, seconds + 1 if awaited == before else 0
                if awaited and not live and seconds % _LOG_SECONDS == _WAIT_SECONDS:
                    logger.info(f"Waiting for {awaited}.")

        if shown and site:
            Thread(target=watch, name="deca-presence", daemon=True).start()
        try:
            yield show
        finally:
            ended.set()


def _presence(site: SiteTransport | None) -> tuple[str, str]:
    present, awaited = map(site.named, site.presence()) if site else ("", "")
    return present and f"  present: {present}", awaited


def duration(seconds: float) -> str:
    return (
        f"{seconds:.0f} s"
        if seconds < 100
        else f"{seconds / 60:.0f} min"
        if seconds < 6000
        else f"{seconds / 3600:.1f} h"
    )


def conclude(summary: dict[str, Any], model: Path) -> None:
    before, after = summary["eval_before"], summary["eval"]
    scores = [
        f"{label} {before[name]:.3f} -> {after[name]:.3f}" for name, label in _SCORES.items() if name in after
    ]
    if sender := summary.get("fetched_from"):
        print(f"Fetched  the model of step {summary['steps']:,} from {sender}")
    else:
        speed, passes = summary["tokens_per_second"], _each(summary["passes"], "{:.1f}")
        print(f"Trained  {summary['steps']:,} steps in {summary['seconds']:.0f} s", end=", ")
        print(f"{speed:,.0f} tokens/s; passes per client: {passes}")
        memory, sent = decimal(summary["peak_memory_bytes"]), decimal(summary["sent_bytes"])
        print(f"Cost     {memory} of memory at most, {sent} sent")
    for name, stays in summary["attendance"].items():
        print(f"Site     {name}, in the steps {as_text(stays)}")
    print(f"Scores   {', '.join(scores)}, on {after['examples']:,} examples")
    saved, stopped = (
        summary.get("saved_step", summary["steps"]),
        summary["steps"] < summary.get("planned_steps", 0),
    )
    if saved and saved != summary["steps"]:
        print(f"Best     step {saved:,} had the lowest held-out loss{', so the run stopped early' * stopped}")
    if privacy := summary.get("privacy"):
        total = f"{privacy['total_epsilon']:g}" if privacy["total_epsilon"] is not None else "no bound"
        print(
            f"Privacy  epsilon {privacy['epsilon']:g} spent of {privacy['budget']:g}; over all jobs, {total}"
        )
    print(f"Weights  {summary['weights']}\nSaved    {model}", flush=True)
    absent = [
        name for name, stays in summary["attendance"].items() if not stays or stays[-1][1] < summary["steps"]
    ]
    if absent and not sender:
        logger.warning(
            f"{', '.join(absent)} missed the end. To hand the model over: deca-ds serve {model.parent}"
        )
    if not saved:
        logger.warning(
            "No step did better than the base model on the held-out rows, so the saved model is the base model. "
            "Try more data, or a lower --lr."
        )
    elif not after["loss"] <= before["loss"]:
        logger.warning(
            "The evaluation loss has not fallen. Try a lower --lr, or a shorter run if data is scarce."
        )


def compared(comparison: dict[str, Any]) -> None:
    for name, figures in comparison["scores"].items():
        cells = (
            f"{model} {value:.3f} ({low:.3f} to {high:.3f})" for model, (value, low, high) in figures.items()
        )
        print(f"Compared {_SCORES[name]}: {', '.join(cells)}")
    print(verdict(comparison), flush=True)


def _each(values: list[Any], style: str) -> str:
    if len(values) > _MOST_LISTED:
        return f"{style.format(min(values))} to {style.format(max(values))}"
    return ", ".join(map(style.format, values))
