"""The optimizer's side of the adapters: their state, which is sharded as a block's and lasts for the whole run."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from torch import Tensor

from deca_ds.adapters.factors import A, B, Factors, Sizes, adaptable, merge, remove
from deca_ds.config import DecaConfig
from deca_ds.exchange.network import Network
from deca_ds.exchange.step import coding_buffers
from deca_ds.optimizer.rates import INPUT_SHARE
from deca_ds.optimizer.runs import Runs
from deca_ds.rules.base import Rates, Rule
from deca_ds.sharding.base import Shards
from deca_ds.sharding.flat_block import FlatBlock
from deca_ds.sharding.state import BlockState


def form_of(config: DecaConfig) -> tuple[int, float, bool]:
    """The settings that shape the adapters and their state."""
    return config.rank, config.adapter_depth, bool(config.gradient_rank)


class Adapters:
    def __init__(
        self, shards: Shards, network: Network, sizes: Sizes, config: DecaConfig, group_of: Mapping[str, int]
    ) -> None:
        """Each follows the parameter group of its weight."""
        self.form, self._group_of = form_of(config), group_of
        #: The names of the weights.
        self.names = list(sizes)
        self._factors = factors = Factors(shards, sizes, config.rank, config.seed)
        self.state = BlockState(
            FlatBlock(factors.block, factors, network.layouts, network.device),
            {**Rule.buffers, **coding_buffers(config)},
        )
        if len(set(network.layouts)) > 1:
            network.mixer.connect(self.state.ranges)
        #: This rank's elements, cut by factor and group, each run with the name of its first weight.
        self._runs: list[tuple[slice, str, str]] = []
        for piece, low, high, place in self.state.flat.segments:
            for _, run in groupby(sizes, group_of.__getitem__):
                first, *_, last = [*run] * 2
                start, stop = factors.places[piece.name][first][0], factors.places[piece.name][last][1]
                if (start := max(start, low)) < (stop := min(stop, high)):
                    self._runs.append(
                        (slice(place.start + start - low, place.start + stop - low), piece.name, first)
                    )

    def join(self, groups: list[dict[str, Any]]) -> None:
        """There `zero_grad` and a GradScaler find their gradients."""
        for adapter in self._factors.adapters:
            group = groups[self._group_of[adapter.name]]
            group["params"] = [*group["params"], adapter.a, adapter.b]

    def leave(self, groups: list[dict[str, Any]]) -> None:
        own = {id(factor) for adapter in self._factors.adapters for factor in (adapter.a, adapter.b)}
        for group in groups:
            group["params"] = [parameter for parameter in group["params"] if id(parameter) not in own]

    def runs(self, groups: list[dict[str, Any]], lrs: Sequence[float], config: DecaConfig) -> Runs:
        """`lrs` are the groups' rates. No weight decay applies."""
        ratio = (config.adapter_lr or 0) / (config.lr or 1)
        runs = Runs([], {}, [(flat, name) for _, flat, name in self._runs])
        for flat, share in ((A, 1 if config.private else INPUT_SHARE), (B, 1)):
            for name in self._factors.places[flat]:
                runs.rates[flat, name] = share * ratio * lrs[self._group_of[name]]
        for at, flat, name in self._runs:
            group = groups[self._group_of[name]]
            runs.groups.append((at, Rates(runs.rates[flat, name], group["betas"], group["eps"], 0.0)))
        return runs

    def show(self) -> None:
        """Write the master weights into the factors. Collective within the client."""
        self.state.flat.store(self.state.master)

    def notice_loads(self) -> None:
        if cleared := [adapter for adapter in self._factors.adapters if adapter.cleared]:
            self.state.adopt_weights()
        for adapter in cleared:
            adapter.cleared = False

    # Saving

    def facts(self) -> dict[str, Any]:
        return {"taken": int(self.state.taken), "weights": self.names}

    def export(self) -> dict[str, Tensor]:
        flat, buffers = self.state.flat, self.state.lasting.items()
        return {
            key: part
            for name, values in buffers
            for key, part in flat.export(f"adapters.{name}", values).items()
        }

    def restore(self, slices: Mapping[str, Tensor], taken: int) -> None:
        for name, values in self.state.lasting.items():
            self.state.flat.restore(f"adapters.{name}", values, slices)
        self.state.taken.fill_(taken)
        self.show()

    # Between sites

    def to_host(self) -> list[Tensor]:
        """The steps taken go as one more buffer, so that every rank that needs them gets them."""
        buffers = [*self.state.lent, self.state.taken.expand(self.state.flat.size)]
        return [buffer.to("cpu", copy=True).contiguous() for buffer in buffers]

    def take(self, tensors: Sequence[Tensor]) -> None:
        """The inverse of `to_host`."""
        for buffer, values in zip(self.state.lent, tensors[:-1], strict=True):
            buffer.copy_(values)
        self.state.taken.fill_(tensors[-1][:1].sum())
        self.show()


def merge_saved(shards: Shards, weights: Sequence[str], rank: int, slices: Mapping[str, Tensor]) -> None:
    """Add the adapters of a saved state to the `weights` that they belong to."""
    sizes = adaptable(shards.model, {name: shards.shapes[name] for name in weights}, rank)
    factors = Factors(shards, sizes, rank, 0)
    flat = FlatBlock(factors.block, factors, [shards.layout], shards.device)
    flat.store(flat.restore("adapters.x", flat.zeros(), slices))
    merge(shards)
    remove(shards.model)
