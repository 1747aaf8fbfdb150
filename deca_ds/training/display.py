"""What the first rank shows: the plan, one progress bar, and the closing summary."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from deca_ds.optimizer import DECA
from deca_ds.training.config import RunConfig

logger = logging.getLogger("deca_ds")

_SCORES = {"loss": "loss", "accuracy": "accuracy", "macro_f1": "macro-F1"}
_MOST_LISTED = 8


def announce(run: RunConfig, optimizer: DECA, steps: int, sizes: list[int], held_out: int | None) -> None:
    blocks, last = optimizer.blocks, optimizer.schedule.at(steps - 1)
    graph: str = run.topology if isinstance(run.topology, str) else "your own"
    if site := optimizer.world.site:
        graph = f"of the sites {site.named(range(len(sizes)))}"
    trained = sum(block.size for block in blocks)
    logger.info(f"Model    {run.model}: {trained:,} parameters to train in {len(blocks)} blocks, {run.dtype}")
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


@contextmanager
def progress_bar(start: int, steps: int, shown: bool) -> Iterator[Callable[[int, str, float], None]]:
    """Yields `show(step, block, loss)`. A log file gets ten lines in place of the bar."""
    console = Console(stderr=True)
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.description}", markup=False),
    )
    live = shown and console.is_terminal
    with Progress(*columns, console=console, disable=not live, refresh_per_second=2) as bar:
        task = bar.add_task("", total=steps, completed=start)

        def show(step: int, block: str, loss: float) -> None:
            if live:
                bar.update(task, completed=step, description=f"loss {loss:.3f}  {block}")
            elif shown and step * 10 // steps > (step - 1) * 10 // steps:
                logger.info(f"step {step}/{steps}  loss {loss:.3f}  {block}")

        yield show


def conclude(summary: dict[str, Any], model: Path) -> None:
    before, after = summary["eval_before"], summary["eval"]
    scores = [
        f"{label} {before[name]:.3f} -> {after[name]:.3f}" for name, label in _SCORES.items() if name in after
    ]
    print(f"Trained  {summary['steps']:,} steps in {summary['seconds']:.0f} s", end=", ")
    print(
        f"{summary['tokens_per_second']:,.0f} tokens/s; passes per client: {_each(summary['passes'], '{:.1f}')}"
    )
    print(
        f"Cost     {decimal(summary['peak_memory_bytes'])} of memory at most, {decimal(summary['sent_bytes'])} sent"
    )
    print(f"Scores   {', '.join(scores)}, on {after['examples']:,} examples")
    saved, stopped = summary["saved_step"], summary["steps"] < summary["planned_steps"]
    if saved and saved != summary["steps"]:
        print(f"Best     step {saved:,} had the lowest held-out loss{', so the run stopped early' * stopped}")
    print(f"Saved    {model}", flush=True)
    if not saved:
        logger.warning(
            "No step did better than the base model on the held-out rows, so the saved model is the base model. "
            "Try more data, or a lower --lr."
        )
    elif not after["loss"] <= before["loss"]:
        logger.warning(
            "The evaluation loss has not fallen. Try a lower --lr, or a shorter run if data is scarce."
        )


def _each(values: list[Any], style: str) -> str:
    if len(values) > _MOST_LISTED:
        return f"{style.format(min(values))} to {style.format(max(values))}"
    return ", ".join(map(style.format, values))
