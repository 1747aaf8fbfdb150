"""The optimizer's settings: one model behind DeepSpeed's JSON, the command line and the Python API."""

import json
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from deca_ds.errors import CheckpointError, ConfigError

Beta = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(ge=1)]
#: Two bits are too few for the closing average, whose coding error no later message makes up for.
ClosingCompression = Literal["none", "int8", "int4"]
Compression = Literal[ClosingCompression, "int2"]
Signal = Literal["exact", "tracking", "paper", "none"]
Decay = Literal["linear", "cosine", "constant"]
Weighting = Literal["equal", "examples"]
GraphName = Literal[
    "ring", "complete", "torus", "star", "bipartite", "erdos-renyi", "exponential", "one-peer-exponential"
]

#: Of the adapters. Noise grows with the elements that are trained, so a private run has few.
RANK, PRIVATE_RANK = 16, 2
PREFERENCE_SCALE = 0.1
PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {
        "signal": "paper",
        "lr": 5e-5,
        "betas": (0.9, 0.999),
        "closing_average": False,
        "fit_schedule": False,
        "inner_steps": 48,
        "layers_per_block": 2,
    },
    "wan": {"gradient_rank": 4, "adapter_rank": 1, "adapter_depth": 0.8},
}
#: Between sites, unless set.
EPSILON = 8.0
CLIP_NORM = 0.1
#: The settings of privacy, beside 'epsilon'.
OF_PRIVACY = ("delta", "sample_rate", "clip_norm")
_GOSSIP_SETTINGS = ("gossip_every", "stagger", "compression", "closing_average", "closing_compression")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold one JSON object, in braces")
    return content


def no_guarantee(cause: str, remedy: str) -> ConfigError:
    return ConfigError(
        f"differential privacy cannot be guaranteed for {cause}. Either {remedy}, or among partners who trust each "
        'other go without it: epsilon="off" (--epsilon off)'
    )


def require_kept_privacy(*, began: bool, now: bool) -> None:
    if began != now:
        remedy = "leave 'epsilon' unset" if began else 'resume it with epsilon="off", or start anew'
        raise CheckpointError(
            f"this run began {'with' if began else 'without'} differential privacy, and cannot change that; {remedy}"
        )


class Settings(BaseModel):
    """Base of every group of settings: immutable, and refusing what it does not know."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, turning every fault into one readable `ConfigError`."""
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            faults = dict.fromkeys(cls._describe(fault) for fault in error.errors())
            raise ConfigError("; ".join(faults)) from None

    @classmethod
    def _describe(cls, fault: Mapping[str, Any]) -> str:
        name = ".".join(str(part) for part in fault["loc"])
        if fault["type"] == "extra_forbidden":
            close = get_close_matches(name, list(cls.model_fields), n=1)
            hint = f"did you mean '{close[0]}'?" if close else f"known: {', '.join(cls.model_fields)}"
            return f"unknown setting '{name}' ({hint})"
        if fault["type"] == "missing":
            return f"setting '{name}' is required"
        if fault["type"] == "value_error":
            return str(fault["ctx"]["error"])
        return f"setting '{name}' = {fault['input']!r}: {fault['msg']}"


class OwnGraph(Settings):
    """A graph given by the user: undirected `edges`, or a doubly stochastic `matrix`."""

    edges: list[tuple[int, int]] | None = None
    matrix: list[list[float]] | None = None

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if (self.edges is None) == (self.matrix is None):
            raise ValueError("a topology of your own needs exactly one of 'edges' and 'matrix'")
        return self


class DecaConfig(Settings):
    """Settings of the DECA optimizer. A value given beside a preset overrides the preset's."""

    preset: Literal["default", "paper", "wan"] = Field(
        "default", description="`paper` is the published rule; `wan` saves traffic on slow links."
    )
    lr: float | None = Field(
        None,
        ge=0,
        description="Peak learning rate of the active block. Unset: from the width and the size of the weights.",
    )
    lr_scale: float | None = Field(
        None,
        gt=0,
        description=f"Factor on the rates that are unset. Unset: 1, or {PREFERENCE_SCALE:g} for preferences.",
    )
    adapter_rank: int | None = Field(
        None,
        ge=0,
        le=1024,
        description=f"Rank of the adapters through which all layers learn at every step; 0 for none. Unset: {RANK} "
        f"under `exact`, or {PRIVATE_RANK} with privacy; else 0.",
    )
    adapter_depth: float = Field(
        1.0, gt=0, le=1, description="Share of the layers, counted from the top, that have adapters."
    )
    adapter_lr: float | None = Field(
        None,
        ge=0,
        description="Peak learning rate of the adapters. Unset: from the size of the weights, and lower in "
        "proportion if `lr` is below its default.",
    )
    lr_schedule: Decay | None = Field(
        None,
        description="Decay after a 10% warm-up, or neither. Unset: linear; in a script, only if `lr` is unset too.",
    )
    # Moments start anew at each visit, and a long memory would give its first gradients much of a short visit.
    betas: tuple[Beta, Beta] = Field((0.5, 0.999), description="Decay of Adam's two moments.")
    eps: float = Field(1e-8, gt=0, description="Added to Adam's denominator.")
    weight_decay: float = Field(0.0, ge=0, description="Decoupled weight decay, on the active block.")
    max_grad_norm: float = Field(
        0.0,
        ge=0,
        description="Clip the block's gradient to this norm: the clients' sum, or under gossip each one's. 0 is off.",
    )
    signal: Signal = Field(
        "exact",
        description="The rule: one sum of all gradients, or gossip with gradient tracking, with the published BMA, "
        "or with neither. Unset beside a setting of gossip: `tracking`.",
    )
    consensus_betas: tuple[Beta, Beta] = Field(
        (0.9, 0.999), description="One minus the `paper` signal's weight in each moment."
    )

    total_steps: Count | None = Field(None, description="Length of the run, to which the schedule is fitted.")
    inner_steps: Count | None = Field(
        None, description="Steps spent on a block at each visit. Unset: near 48, fitted to the run's length."
    )
    fit_schedule: bool = Field(
        True, description="Let every block follow the whole learning-rate schedule over its own steps."
    )
    layers_per_block: Count | None = Field(
        None, description="Layers in a block. Unset: 2, fewer on a small device, more in a very short run."
    )
    max_block_size: Count | None = Field(
        None, description="Most elements in a block; larger ones are split. Unset: fitted to the device."
    )
    blocks: list[list[str]] | None = Field(
        None,
        description="Your own blocks, in order: for each, names or glob patterns of modules or parameters.",
    )

    epsilon: Annotated[float, Field(ge=0.05, le=1000)] | Literal["off"] | None = Field(
        None,
        description=f"Budget of differential privacy. Unset: {EPSILON:g} between sites, else off.",
    )
    delta: float | None = Field(
        None,
        ge=1e-12,
        lt=0.1,
        description="Its delta. Unset: 1e-5, or less, to be a tenth of one over all rows.",
    )
    sample_rate: float | None = Field(
        None,
        gt=0,
        le=1,
        description="Chance of a row to be in a private step. Unset: from the number of rows.",
    )
    clip_norm: float | None = Field(
        None,
        ge=1e-4,
        le=1e4,
        description=f"Limit on one row's gradient in a private step. Unset: {CLIP_NORM:g}.",
    )

    topology: GraphName | OwnGraph = Field("ring", description="Which clients are neighbours.")
    gradient_rank: int = Field(
        0,
        ge=0,
        le=256,
        description="Send the block's gradient at this rank, and the whole sum in 8 bits; 0 sends it as it is.",
    )
    gossip_every: Count = Field(
        1, description="Gossip at every k-th inner step. Under tracking, weights go at most every second."
    )
    stagger: bool = Field(
        False,
        description="Gossip another k-th of the elements at every step instead, and mix it in a step late.",
    )
    compression: Compression = Field("none", description="Coding of gossip messages.")
    closing_average: bool = Field(True, description="Average a block over all clients when its visit ends.")
    closing_compression: ClosingCompression = Field("none", description="Coding of the closing average.")
    overlap: bool = Field(
        False, description="Let `step()` return while the exchange is in flight. `fast_step` turns this on."
    )
    weighting: Weighting | None = Field(
        None,
        description="How clients count. Unset: by their examples if every gradient is summed or tracked, else equally.",
    )
    client_weight: float = Field(1.0, gt=0, description="How much this client counts beside the others.")
    seed: int = Field(0, ge=0, lt=2**32, description="Seed of random graphs and random rounding.")

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: Any) -> Any:
        if isinstance(values, dict):
            return PRESETS.get(str(values.get("preset")), {}) | values
        return values

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.signal == "exact" and (name := self._gossip_setting()):
            if "signal" in self.model_fields_set:
                raise ValueError(
                    f"{name} belongs to gossip, and 'signal' = 'exact' sums the gradients instead; drop one of them"
                )
            object.__setattr__(self, "signal", "tracking")
        if self.gradient_rank and self.signal != "exact":
            raise ValueError(
                "'gradient_rank' (preset 'wan') codes the exact sum, and gossip has none. For gossip, drop it and set "
                "'compression', 'gossip_every' and 'stagger'"
            )
        if self.gradient_rank & self.gradient_rank - 1:
            raise ValueError("'gradient_rank' must be 0 or a power of two")
        if self.adapter_rank and self.signal != "exact":
            raise ValueError(
                "adapters need 'signal' = 'exact', since gossip would average the factors of unlike products; "
                "set 'adapter_rank' to 0, or drop the settings of gossip"
            )
        if self.adapter_lr is not None and not self.rank:
            raise ValueError("'adapter_lr' needs adapters: 'signal' = 'exact', and an 'adapter_rank' above 0")
        if self.compressed and not self.closing_average:
            raise ValueError(
                "compression codes differences from a start that all clients share, which needs "
                "'closing_average'; turn that on (preset 'paper' turns it off), or drop the compression"
            )
        if self.stagger and (self.signal == "paper" or not self.closing_average):
            raise ValueError("'stagger' needs the 'closing_average', and another 'signal' than 'paper'")
        return self

    def _gossip_setting(self) -> str | None:
        matrix = isinstance(self.topology, OwnGraph) and self.topology.matrix
        if self.topology == "one-peer-exponential" or (
            matrix and matrix != [*map(list, zip(*matrix, strict=False))]
        ):
            return "a directed 'topology'"
        fields = type(self).model_fields
        return next(
            (f"'{name}'" for name in _GOSSIP_SETTINGS if getattr(self, name) != fields[name].default), None
        )

    @property
    def rank(self) -> int:
        """Of the adapters."""
        usual = (PRIVATE_RANK if self.private else RANK) * (self.signal == "exact")
        return usual if self.adapter_rank is None else self.adapter_rank

    @property
    def private(self) -> bool:
        """Once an unset `epsilon` has been filled in."""
        return self.epsilon not in (None, "off")

    def budget(self, between_sites: bool) -> float | None:
        """The epsilon in force."""
        return None if self.epsilon == "off" else self.epsilon or (EPSILON if between_sites else None)

    def check_privacy(self, between_sites: bool) -> None:
        if not self.budget(between_sites):
            if given := [name for name in OF_PRIVACY if getattr(self, name) is not None]:
                raise ConfigError(f"'{given[0]}' is for a private run; set 'epsilon', or drop it")
        elif self.signal != "exact":
            raise no_guarantee(
                "gossip, in which a neighbour sees one client's steps", "use 'signal' = 'exact'"
            )
        elif self.client_weight != 1 or self.weighting == "equal":
            raise no_guarantee("clients that count by a weight", "drop 'client_weight' and 'weighting'")

    @property
    def compressed(self) -> bool:
        return self.compression != "none" or self.closing_compression != "none"
