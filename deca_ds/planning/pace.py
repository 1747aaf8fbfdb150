"""How long a run takes on given devices and links, and which preset suits those."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from deca_ds.planning.plan import Plan
from deca_ds.sites.probe import Speed
from deca_ds.training.display import duration
from deca_ds.world import devices

#: Of a bare product's speed, what a whole step reaches.
_EFFICIENCY = 0.7
#: For a GPU that is not here: about half of an A100's peak.
ASSUMED_TFLOPS = 150.0
#: `wan` learns a little less from a step, so it must save this share of the time.
_WORTH_IT = 0.2


class Pace(NamedTuple):
    """Seconds of a mean step: computing, on the links, and in all."""

    computing: float
    talking: float
    step: float

    @classmethod
    def of(cls, plan: Plan, operations: float, link: Speed | None) -> "Pace":
        """`operations` are a rank's in a second. The `link` is taken to carry all that the busiest client sends."""
        depth = plan.optimizer.adapter_depth if plan.optimizer.rank else 0
        computing, talking = _operations(plan, depth) / operations, _talking(plan, link) if link else 0.0
        # The sum travels until the next forward pass needs the block or an adapter.
        hidden = computing * (1 - depth**2) / 2 / _passes(plan, depth) if depth else computing
        return cls(computing, talking, computing + max(0, talking - hidden))


def operations_a_second(plan: Plan, tflops: float | None) -> float:
    if tflops or plan.machine.gpus is None:
        return 1e12 * (tflops or ASSUMED_TFLOPS)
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


def describe(
    plan: Plan, operations: float, link: Speed | None, under: Callable[[str], Plan | None]
) -> Iterator[tuple[str, str]]:
    """The run's time and, given a link, the preset for it. `under` plans the same run with another preset."""
    pace = Pace.of(plan, operations, link)
    links = f"{pace.talking:.2g} s on the links" if link else "the links left out"
    yield "time", (
        f"about {duration(plan.steps * pace.step)} for {plan.steps:,} steps: each takes {pace.computing:.2g} s at "
        f"{operations / 1e12:.3g} TFLOP/s a rank, and {links}"
    )  # fmt: skip
    plans = {preset: under(preset) for preset in ("default", "wan")} if link else {}
    paces = {
        preset: (other.steps, Pace.of(other, operations, link)) for preset, other in plans.items() if other
    }
    if len(paces) == 2:
        usual = paces["default"][1]
        best = "wan" if usual.step - usual.computing > _WORTH_IT * usual.step else "default"
        times = ", ".join(
            f"{duration(steps * each.step)} under {name}" for name, (steps, each) in paces.items()
        )
        yield "preset", f"--preset {best} suits these links: {times}"


def _passes(plan: Plan, depth: float) -> float:
    """Over the layers: forward, backward to the block or the lowest adapter, and for the block's gradient."""
    return 1 + (1 + depth**2) / 2 + 1 / len(plan.blocks)


def _operations(plan: Plan, depth: float) -> float:
    """Of one rank: two for each weight and token in each pass."""
    anatomy, (tokens, targets) = plan.groups[0].footprint.anatomy, plan.data.mean_example
    layers = anatomy.size([name for name, layer in anatomy.layer_of.items() if layer])
    each = _passes(plan, depth) * layers * tokens + 2 * anatomy.sizes[anatomy.head] * targets
    return 2 * each * plan.batch(0) / plan.ranks[0].count


def _talking(plan: Plan, link: Speed) -> float:
    trips = plan.topology.trees[0].height + 0.5 if plan.rule.lockstep else 1 / plan.optimizer.gossip_every
    sending = plan.traffic.busiest_client / plan.steps / link.bytes_per_second
    return sending + trips * (1 + plan.agrees_on_a_scale) * link.round_trip
