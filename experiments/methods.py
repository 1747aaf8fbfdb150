"""What is compared. Every method is the package's optimizer, with other settings or other parameters."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from deca_ds.rules import Rule
from experiments import rules
from experiments.adapters import add_adapters, add_lora

NEVER = 10**9
#: Steps that DECA spends on a block, and so between its closing averages.
VISIT = 24
#: One block that is never left: gossip with plain AdamW, and an exact average at the end.
_ADAMW = {"blocks": [["*"]], "inner_steps": NEVER, "signal": "none"}
_SILENT = {"gossip_every": NEVER, "signal": "none"}
_PAPER = {"preset": "paper", "inner_steps": VISIT}
_BMA = {"signal": "paper"}
_THRIFTY = {
    "signal": "none",
    "gossip_every": 10,
    "stagger": True,
    "compression": "int2",
    "closing_compression": "int4",
}
#: Adam's usual moments, in place of those that `train` chooses.
MOMENTUM = {"betas": [0.9, 0.999]}


@dataclass(frozen=True)
class Method:
    title: str
    #: Flags of `deca-ds train`.
    flags: dict[str, Any] = field(default_factory=dict)
    #: Where the search starts, in doublings of the trial's learning rate.
    start: int = 0
    #: One client has all the data, and the batches of all.
    central: bool = False
    #: One client trains, on the largest of the shares.
    one_site: bool = False
    adapt: Callable[[nn.Module], None] | None = None
    #: In place of the one that `signal` names.
    rule: type[Rule] | None = None
    #: Steps between exact averages that keep Adam's moments.
    average_every: int | None = None
    #: Gossip and averages mix LoRA's products, not its factors.
    products: bool = False
    #: The result is the clients' own models, not their average.
    apart: bool = False
    #: The clients' own models are saved beside their average.
    keeps_clients: bool = False


METHODS = {
    "default": Method("DECA default"),
    "exact": Method("`--adapter-rank 0`", {"adapter_rank": 0}),
    "tracking": Method("gradient tracking", {"signal": "tracking"}, keeps_clients=True),
    "paper": Method("DECA `paper`", _PAPER, keeps_clients=True),
    "wan": Method("DECA `wan`", {"preset": "wan"}),
    "thrifty": Method("2-bit gossip", _THRIFTY),
    "fed-lora": Method("federated LoRA", _ADAMW | _SILENT, 4, adapt=add_lora, average_every=10),
    "own-data": Method("one site alone", one_site=True),
    "no-bma": Method("no signal", {"signal": "none"}),
    "paper-no-bma": Method("`paper` without BMA", _PAPER | {"signal": "none"}),
    "published": Method("BMA as published", _BMA),
    "unit-norm": Method("BMA at unit norm", _BMA, rule=rules.UnitNorm),
    "local": Method("local minus aggregated, unit norm", _BMA, rule=rules.LocalMinusAggregated),
    "gradient-units": Method("local minus aggregated, gradient units", _BMA, rule=rules.GradientUnits),
    "diffusion": Method("exact diffusion", _BMA, rule=rules.ExactDiffusion),
    "lora": Method("decentralized LoRA", _ADAMW, 4, adapt=add_lora, average_every=VISIT),
    "lora-0.9": Method(
        "decentralized LoRA, `betas` (0.9, 0.999)", _ADAMW | MOMENTUM, 4, adapt=add_lora, average_every=VISIT
    ),
    "lora-tracking": Method(
        "LoRA with our gradient tracking",
        _ADAMW | {"signal": "tracking"},
        3,
        adapt=add_lora,
        average_every=VISIT,
    ),
    "adapters": Method("decentralized adapters", _ADAMW, 4, adapt=add_adapters, average_every=VISIT),
    "decaf": Method("DeCAF", _ADAMW | _SILENT, 4, adapt=add_lora, average_every=VISIT, products=True),
    "adamw": Method("decentralized AdamW", _ADAMW, average_every=VISIT),
    "fedavg": Method("periodic averaging", _ADAMW | _SILENT, average_every=VISIT // 3),
    "alone": Method("each client alone", _ADAMW | _SILENT, -1, apart=True, keeps_clients=True),
    "central-block": Method("centralized block Adam", {"adapter_rank": 0}, central=True),
    "central-adamw": Method("centralized AdamW", _ADAMW, -1, central=True),
}
