"""The settings of a run. Imports nothing heavy, since the command line is built from it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from deca_ds.config import Count, DecaConfig, GraphName, OwnGraph, Settings, no_guarantee, read_json
from deca_ds.data.config import OF_A_FILE, DataConfig, Holding
from deca_ds.errors import ConfigError
from deca_ds.sites.job import Job

Dtype = Literal["float32", "bfloat16", "float16"]
PASSES = 2.0
#: The privacy unit unless a column is named.
ROW = "row"


class RunConfig(Settings):
    """What `train` adds to the settings of the data and the optimizer. Lists hold one value, or one per client."""

    model: str = Field(min_length=1, description="Name or folder of a causal language model.")
    data: list[str] = Field(
        min_length=1, description="One file to split among the clients, or one per client."
    )
    eval_data: list[str] | None = Field(
        None,
        min_length=1,
        description="One file, or one per client. Unset: 5% of the data, at most 1,000 rows.",
    )
    hold_out: Holding = Field(
        "inputs", description="What is held out as a whole: all rows with one input, or each row by itself."
    )
    privacy_unit: str | None = Field(
        None,
        min_length=1,
        description="A column, such as a patient's number. Rows with one value in it are protected together.",
    )
    eval_every: int | None = Field(
        None,
        ge=0,
        description="Steps between scores on held-out training rows, which choose the saved model; 0 is off. "
        "Unset: a pass or a tenth of the run, and off if its length is set, under gossip, "
        "with privacy and between sites.",
    )
    output: Path = Field(description="Folder for the model, metrics, summary and checkpoints.")
    overwrite: bool = Field(False, description="Replace the results that the output folder holds.")
    resume: bool = Field(False, description="Continue from the newest checkpoint that all clients have.")
    save_every: int | None = Field(
        None, ge=0, description="Steps between checkpoints; 0 is off. Unset: each minute, less often if slow."
    )

    clients: Count = Field(
        description="Number of clients. May be left out where a list gives one value each."
    )
    site: Path | None = Field(
        None, description="This party's site file. The command is then one client of a run between sites."
    )
    compare_alone: bool = Field(
        False,
        description="At a site, afterwards also train on its data alone, and compare on its held-out rows.",
    )
    shards: list[Count] | None = Field(
        None,
        min_length=1,
        description="Ranks in a client. Unset: the launcher's ranks or the GPUs, divided evenly.",
    )
    sharding: list[Literal["zero", "fsdp2"]] = Field(
        ["zero"], min_length=1, description="What spreads the model over a client's ranks."
    )
    deepspeed_config: Path | None = Field(
        None, description="DeepSpeed's JSON. Unset: ZeRO stage 3 for a client of several ranks, else stage 0."
    )
    transport: Literal["torch", "gloo", "mpi", "local"] = Field(
        "torch", description="`torch` is NCCL on GPUs, else gloo; `local` runs the clients as threads."
    )
    topology: GraphName | OwnGraph = Field(
        "ring", description='Which clients are neighbours: a name, or a JSON file with "edges" or "matrix".'
    )
    timeout: float = Field(1800, gt=0, description="Seconds to wait for a silent client.")
    dirichlet: float | None = Field(
        None,
        gt=0,
        description="Skew the labels of a split file; smaller is more skewed. Unset: an even split.",
    )

    passes: float | None = Field(
        None,
        gt=0,
        description=f"Length in passes over the data. Unset: up to {PASSES:g}, or more of little data.",
    )
    rounds: Count | None = Field(None, description="Length in rounds; a round visits every block once.")
    max_steps: Count | None = Field(None, description="Length in steps, or a limit on `passes` or `rounds`.")
    batch_size: Count = Field(8, description="Examples in a micro-batch, per rank.")
    gradient_accumulation_steps: Count = Field(1, description="Micro-batches in a step.")
    preference_beta: float = Field(
        0.1, gt=0, description="In DPO and KTO, how firmly the model is held to the one that it began as."
    )
    dtype: Dtype | None = Field(
        None,
        description="Of the weights. Unset: bfloat16 where it is native and the model is wide, else float32.",
    )
    freeze: list[str] | None = Field(
        None,
        min_length=1,
        description="Leave as they are the parameters or modules that match, such as '*.experts'.",
    )
    freeze_embeddings: bool = Field(False, description="Leave the input and output embeddings as they are.")
    activation_checkpointing: bool = Field(False, description="Recompute activations, to save memory.")
    stream_weights: bool | None = Field(
        None,
        description="Keep the weights on the host, and fetch them a layer ahead. Unset: if a GPU has no room for them.",
    )
    frozen_int8: bool | None = Field(
        None,
        description="Multiply by the layers outside the active block in 8 bits: faster, and not exact. Unset: beside "
        "adapters, in float32 on a CPU with VNNI, from a width of 512.",
    )
    cache_bytes: int | None = Field(
        None,
        ge=0,
        description="A rank's prefix cache. Unset: 1/32 of its device; 0 if examples seldom repeat.",
    )
    seed: int = Field(
        0, ge=0, lt=2**32, description="Seed of the split, batches, dropout, graph and rounding."
    )

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, values: dict[str, Any]) -> dict[str, Any]:
        lists = {name: _as_list(name, values[name]) for name in _PER_CLIENT if values.get(name) is not None}
        longest = max(map(len, lists.values()), default=0)
        return ({"clients": max(1, longest)} if longest > 1 or values.get("site") else {}) | values | lists

    @field_validator("topology", mode="before")
    @classmethod
    def _read_graph(cls, graph: Any) -> Any:
        if isinstance(graph, str) and graph not in get_args(GraphName):
            if not Path(graph).is_file():
                raise ValueError(
                    f"topology '{graph}' is no file, nor one of {', '.join(get_args(GraphName))}"
                )
            graph = read_json(Path(graph))
        return OwnGraph.parse(graph) if isinstance(graph, dict) else graph

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.site and (self.clients > 1 or self.dirichlet or self.transport != "torch"):
            raise ValueError(
                "a site is one client, with its own data and links: give one file, and drop 'clients', "
                "'dirichlet' and 'transport'"
            )
        if self.compare_alone and not self.site:
            raise ValueError("'compare_alone' is for a site; give 'site', or drop it")
        if self.site and self.eval_every:
            raise ValueError("a site that is away would miss the best step's model; drop 'eval_every'")
        for name in _PER_CLIENT:
            if (count := len(getattr(self, name) or [None])) not in (1, self.clients):
                raise ValueError(
                    f"'{name}' has {count} values: give one, or one for each of {self.clients} clients"
                )
        for first, second in (("passes", "rounds"), ("resume", "overwrite")):
            if getattr(self, first) and getattr(self, second):
                raise ValueError(f"give '{first}' or '{second}', not both")
        if self.dirichlet and len(self.data) > 1:
            raise ValueError("'dirichlet' splits one file, and each client has its own; drop it")
        if self.transport == "local" and (
            set(self.shards or [1]) != {1} or "fsdp2" in self.sharding or self.deepspeed_config
        ):
            raise ValueError(
                "transport 'local' has no ranks: drop 'shards', 'sharding' and 'deepspeed_config'"
            )
        if self.deepspeed_config and "zero" not in self.sharding:
            raise ValueError("'deepspeed_config' needs a client with sharding 'zero'; drop one of the two")
        if self.stream_weights and not self.may_stream:
            raise ValueError(
                "'stream_weights' is its own ZeRO-3: drop 'deepspeed_config', sharding 'fsdp2' and transport 'local'"
            )
        if self.dtype == "float16" and (self.transport == "local" or "fsdp2" in self.sharding):
            raise ValueError("float16 needs DeepSpeed's loss scaling: use sharding 'zero', or bfloat16")
        return self

    @property
    def may_stream(self) -> bool:
        return not (self.deepspeed_config or "fsdp2" in self.sharding or self.transport == "local")

    @property
    def length(self) -> list[float | None]:
        return [self.passes, self.rounds, self.max_steps]

    @property
    def has_length(self) -> bool:
        """Whether the user has set it."""
        return any(self.length)

    @property
    def may_stop(self) -> bool:
        """Early, once `eval_every` has been fitted."""
        return bool(self.eval_every) and not self.has_length

    @property
    def sizes(self) -> list[int] | None:
        """The ranks of each client, if given."""
        return self.shards and [of_client(self.shards, client) for client in range(self.clients)]


_PER_CLIENT = ("data", "eval_data", "shards", "sharding")
#: What each site chooses for itself. A job fixes everything else; of the model, its content and not its place.
SITE_SETTINGS = frozenset(
    "model data eval_data output overwrite resume save_every site compare_alone shards sharding deepspeed_config "  # noqa: SIM905
    "timeout batch_size gradient_accumulation_steps activation_checkpointing cache_bytes hold_out "
    "stream_weights".split()
).union(OF_A_FILE)
#: Each group of settings, with the fields that the run sets itself or restates.
GROUPS: dict[str, tuple[type[Settings], frozenset[str]]] = {
    "run": (RunConfig, frozenset()),
    "data": (DataConfig, frozenset()),
    "optimizer": (DecaConfig, frozenset({"total_steps", "overlap", *RunConfig.model_fields})),
}


@dataclass(frozen=True)
class TrainConfig:
    run: RunConfig
    data: DataConfig
    optimizer: DecaConfig
    #: The user's DeepSpeed file, or nothing.
    deepspeed: dict[str, Any]
    #: What the user's sources say, merged.
    given: dict[str, Any]
    #: Where one source of settings overrode another.
    notices: tuple[str, ...] = ()
    #: The file of `--config`.
    file: Path | None = None
    job: Job | None = None

    @property
    def validates(self) -> bool:
        """Whether the run holds rows out to choose its best step."""
        if self.run.eval_every is not None:
            return self.run.eval_every > 0
        return self.optimizer.signal == "exact" and not (self.run.has_length or self.run.site or self.epsilon)

    @property
    def epsilon(self) -> float | None:
        return self.optimizer.budget(bool(self.run.site))

    @property
    def unit(self) -> str | None:
        """`ROW`, or a column. None if rows need not be kept apart."""
        return self.run.privacy_unit or (ROW if self.epsilon else None)

    def check_privacy(self) -> None:
        """Once a resumed run has taken over its earlier settings."""
        self.optimizer.check_privacy(bool(self.run.site))
        if self.epsilon and self.run.eval_every:
            raise no_guarantee("a model that is chosen by its held-out loss", "drop 'eval_every'")
        if self.epsilon and self.run.dtype == "float16":
            raise no_guarantee("float16, whose loss scale follows the data", "use bfloat16 or float32")
        if self.run.privacy_unit and not self.epsilon and self.optimizer.epsilon is None:
            raise ConfigError("'privacy_unit' is for a private run; set 'epsilon', or drop it")

    def flat(self) -> dict[str, Any]:
        """Every setting that shapes the result, as `--config` reads them."""
        return {
            name: value
            for group, (_, hidden) in GROUPS.items()
            for name, value in getattr(self, group).model_dump(mode="json").items()
            if name not in {*hidden, "resume", "overwrite"}
        }


def of_client[T](values: list[T], client: int) -> T:
    return values[client if len(values) > 1 else 0]


def _as_list(name: str, value: Any) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    # `--shards 2,1` means `--shards 2 1`. A file's name may hold a comma.
    if name in ("shards", "sharding") and len(values) == 1 and isinstance(values[0], str):
        return list(values[0].split(","))
    return values
