"""What is compared. Every method is the package's optimizer, with other settings or other parameters."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from experiments.adapters import add_adapters, add_lora

NEVER = 10**9
#: Steps that DECA spends on a block, and so between its closing averages.
VISIT = 24
#: One block that is never left: gossip with plain AdamW, and an exact average at the end.
_ADAMW = {"blocks": [["*"]], "inner_steps": NEVER, "signal": "none"}
_SILENT = {"gossip_every": NEVER, "signal": "none"}


@dataclass(frozen=True)
class Method:
    title: str
    #: Flags of `deca-ds train`.
    flags: dict[str, Any] = field(default_factory=dict)
    #: Where the search starts, in doublings of the learning rate that `train` would choose.
    start: int = 0
    #: One client has all the data, and the batches of all.
    central: bool = False
    adapt: Callable[[nn.Module], None] | None = None
    #: A key of `signals.READINGS`.
    reading: str | None = None
    #: Steps between exact averages that keep Adam's moments.
    average_every: int | None = None
    #: Gossip and averages mix LoRA's products, not its factors.
    products: bool = False
    #: The result is the clients' own models, not their average.
    apart: bool = False
    #: The clients' own models are saved beside their average.
    keeps_clients: bool = False


METHODS = {
    "default": Method("DECA default", start=1, keeps_clients=True),
    "paper": Method("DECA `paper`", {"preset": "paper", "inner_steps": VISIT}, keeps_clients=True),
    "wan": Method("DECA `wan`", {"preset": "wan"}, 1),
    "no-bma": Method("no BMA", {"signal": "none"}, 1),
    "paper-no-bma": Method(
        "`paper` without BMA", {"preset": "paper", "inner_steps": VISIT, "signal": "none"}
    ),
    "published": Method("signal as published", {"signal": "paper"}, 1),
    "unit-norm": Method("signal at unit norm", start=1, reading="unit norm"),
    "local": Method("signal: local minus aggregated", start=1, reading="local minus aggregated"),
    "diffusion": Method("exact diffusion", start=1, reading="exact diffusion"),
    "lora": Method("decentralized LoRA", _ADAMW, 3, adapt=add_lora, average_every=VISIT),
    "adapters": Method("decentralized adapters", _ADAMW, 3, adapt=add_adapters, average_every=VISIT),
    "decaf": Method("DeCAF", _ADAMW | _SILENT, 3, adapt=add_lora, average_every=VISIT, products=True),
    "adamw": Method("decentralized AdamW", _ADAMW, 1, average_every=VISIT),
    "fedavg": Method("periodic averaging", _ADAMW | _SILENT, 1, average_every=VISIT // 3),
    "alone": Method("each client alone", _ADAMW | _SILENT, apart=True, keeps_clients=True),
    "central-block": Method("centralized block Adam", start=1, central=True),
    "central-adamw": Method("centralized AdamW", _ADAMW, 1, central=True),
}
