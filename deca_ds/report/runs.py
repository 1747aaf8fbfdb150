"""Reads a run's folder, also while the run goes on or after it was killed."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from deca_ds.algorithm.topology import Topology, build_topology
from deca_ds.config import Count, GraphName, OwnGraph
from deca_ds.errors import DataError
from deca_ds.sites.job import Job

#: A run writes null for what is not finite.
Figure = float | None
Whole = Annotated[int, Field(ge=0, lt=2**63)]
Series = NDArray[np.float64]

#: Columns with a value for each client. The last three are filled only where the clients met.
_PER_CLIENT = ("client_loss", "grad_norm", "pull_norm", "wait_seconds", "skipped")


class Row(BaseModel):
    step: Count
    round: Whole
    block: Whole
    loss: Figure
    sent_bytes: Whole
    seconds: Figure = None
    held_out_loss: Figure = None
    client_loss: list[Figure]
    grad_norm: list[Figure]
    pull_norm: list[Figure] | None = None
    wait_seconds: list[Figure] | None = None
    skipped: list[Figure] | None = None


#: By model, a value and the ends of its interval.
Figures = dict[str, tuple[Figure, Figure, Figure]]


class ClassRecall(BaseModel):
    label: str
    examples: Whole
    recall: Figures


class Comparison(BaseModel):
    examples: Whole
    scores: dict[Literal["loss", "accuracy", "macro_f1"], Figures]
    classes: list[ClassRecall]
    samples: list[dict[str, str]]


class Summary(BaseModel):
    """A site that fetched the model knows no costs."""

    steps: Whole
    tokens_per_second: float | None = None
    peak_memory_bytes: Whole | None
    sent_bytes: Whole | None
    eval: dict[str, Figure]
    eval_before: dict[str, Figure]
    eval_clients: list[dict[str, Figure]] | None = None
    examples: list[Whole]
    passes: list[float] = []
    label_counts: list[dict[str, Whole]] | None = None
    blocks: list[str] = []
    phase_seconds: dict[str, float] = {}
    saved_step: Whole | None = None
    held_out: list[tuple[Whole, Figure]] = []
    samples: list[dict[Literal["prompt", "wanted", "before", "after"], str]] = []
    weights: str | None = None
    privacy: dict[str, Any] | None = None
    job: str | None = None
    site: str | None = None
    #: In the order that `links` counts the sites in.
    attendance: dict[str, list[tuple[Whole, Whole]]] = {}
    links: list[tuple[Whole, Whole]] = []
    fetched_from: str | None = None
    comparison: Comparison | None = None


class Settings(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str
    clients: Count
    topology: GraphName | OwnGraph
    seed: Whole
    written_in: str = Field("", exclude=True)
    site: str | None = None
    job: Job | None = Field(None, exclude=True)


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    settings: Settings
    #: None until the run has finished.
    summary: Summary | None
    #: For each field of `Row`, one entry for each step; NaN where there is no value.
    columns: dict[str, Series]

    @classmethod
    def read(cls, folder: Path, name: str) -> Self:
        if not (folder / "metrics.jsonl").is_file():
            raise DataError(f"{folder} holds no metrics.jsonl; give the --output folder of `deca-ds train`")
        try:
            settings, ended = _load(Settings, folder / "run_config.json"), folder / "summary.json"
            summary = _load(Summary, ended) if ended.exists() else None
            columns: dict[str, list[Any]] = defaultdict(list)
            absent = [None] * settings.clients
            for row in _rows(folder / "metrics.jsonl", settings.clients):
                for key, value in row:
                    columns[key].append(absent if value is None and key in _PER_CLIENT else value)
        except OSError as error:
            raise DataError(f"cannot read {error.filename}: {error.strerror}") from None
        if not columns:
            raise DataError(f"{folder} has taken no step yet; try again when it has")
        # A run that is being lengthened still has the summary of its shorter self.
        summary = (
            summary if summary and (summary.fetched_from or summary.steps == columns["step"][-1]) else None
        )
        return cls(name, settings, summary, {key: np.array(values, float) for key, values in columns.items()})

    @cached_property
    def sites(self) -> list[str]:
        """All of them, as far as the folder says."""
        if self.summary and self.summary.attendance:
            return list(self.summary.attendance)
        return [site.name for site in self.settings.job.sites] if self.settings.job else []

    @cached_property
    def topology(self) -> Topology:
        if self.sites:
            job, links = self.settings.job, self.summary.links if self.summary else []
            return build_topology(OwnGraph(edges=links or (job.edges if job else [])), len(self.sites))
        return build_topology(self.settings.topology, self.settings.clients, self.settings.seed)

    @cached_property
    def clock(self) -> Series:
        """Seconds of training at the end of each step. Between the clients' meetings, spread evenly."""
        steps, seconds = self.columns["step"], self.columns["seconds"]
        known = np.isfinite(seconds)
        return np.interp(steps, [0, *steps[known]], [0, *seconds[known]])

    def total(self, column: str) -> Series:
        """For each client, of a counter that starts again when the run is resumed; NaN if it was never written."""
        values = self.columns[column]
        known = values[np.isfinite(values).all(1)]
        added = np.diff(known, axis=0, prepend=0)
        return np.where((added < 0).any(1, keepdims=True), known, added).sum(0) if len(known) else values[0]

    def by_block(self, running_total: Series) -> Series:
        """How much of the total each of `blocks` added."""
        _, index = np.unique(self.columns["block"], return_inverse=True)
        return np.bincount(index, np.diff(running_total, prepend=0)).astype(float)

    @cached_property
    def blocks(self) -> dict[int, str]:
        """The names of those that were reached."""
        names = dict(enumerate(self.summary.blocks if self.summary else ()))
        return {
            index: names.get(index, f"block {index}") for index in map(int, np.unique(self.columns["block"]))
        }


def _rows(path: Path, clients: int) -> Iterator[Row]:
    with path.open("rb") as file:
        # A last line without its end is still being written.
        for number, line in enumerate((line for line in file if line.endswith(b"\n")), 1):
            row = _parse(Row, line, f"{path}, line {number}")
            if any(
                values is not None and len(values) != clients for values in map(vars(row).get, _PER_CLIENT)
            ):
                raise DataError(
                    f"{path}, line {number}, is not of a run with {clients} clients, as its folder is"
                )
            yield row


def _load[Model: BaseModel](model: type[Model], path: Path) -> Model:
    return _parse(model, path.read_bytes(), str(path))


def _parse[Model: BaseModel](model: type[Model], text: bytes, place: str) -> Model:
    try:
        return model.model_validate_json(text)
    except ValidationError as error:
        fault = error.errors()[0]
        reason = ": ".join([*map(str, fault["loc"][:1]), fault["msg"]])
        raise DataError(f"{place} is not as `deca-ds train` writes it ({reason})") from None
