"""Who takes part in a run, and how they come to one model. Here, the same clients from its start to its end."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from deca_ds.algorithm.schedule import Position
from deca_ds.algorithm.topology import Topology, build_topology
from deca_ds.config import DecaConfig
from deca_ds.errors import ConfigError, DivergedError
from deca_ds.exchange.base import Exchange
from deca_ds.exchange.codec import CODECS
from deca_ds.exchange.network import Network
from deca_ds.exchange.step import coding_buffers
from deca_ds.optimizer import saving
from deca_ds.optimizer.visits import Visits
from deca_ds.rules import Rule
from deca_ds.sharding.common_ranges import CommonRange
from deca_ds.sharding.state import BlockState, Buffers
from deca_ds.world import World
from deca_ds.world.agreement import require_same, require_same_weights

#: Settings in which clients may differ. One may have a scheduler for what another gets by 'lr_schedule'.
OWN_SETTINGS = {"client_weight", "overlap", "lr_schedule", "weighting"}

type Need = Literal["now", "when due", "never"]


class Membership:
    def __init__(self, world: World, network: Network, visits: Visits) -> None:
        self._world, self._network, self._visits = world, network, visits
        #: Called on every rank during a long wait, where a checkpoint is sound, with when one is called for.
        self.while_waiting: Callable[[Need], None] = lambda need: None
        #: Checksums of the weights that the run began with, once they have been compared.
        self.origin: dict[str, int] | None = None
        self._weighed = self._begun = False

    @staticmethod
    def topology(world: World, config: DecaConfig) -> Topology:
        """Of all clients. Refuses settings that this kind of run cannot have."""
        return build_topology(config.topology, world.clients, config.seed)

    @staticmethod
    def buffers(rule: Rule) -> Buffers:
        """All that a visit holds beside the weights and the gradient."""
        return {**rule.buffers, **coding_buffers(rule.config)}

    # Before the first step

    def check_weights(self) -> None:
        shards = self._visits.shards
        checksums = dict(zip(shards.parameters, shards.checksums(), strict=True))
        require_same_weights(self._world, checksums)
        self.origin = checksums

    def weigh(self, examples: int | None) -> float:
        network, rule = self._network, self._visits.rule
        if not self._weighed:
            self._weighed = True
            shares, counts = network.shares, self._world.survey("their numbers of examples", examples)
            usual = rule.weighting if set(shares) == {1} else "equal"
            if all(counts) and (rule.config.weighting or usual) == "examples":
                shares = [
                    share * (count * len(counts) / sum(counts))
                    for share, count in zip(shares, counts, strict=True)
                ]
            elif rule.config.weighting == "examples":
                raise ConfigError(
                    "'weighting' needs each client's number of examples: call optimizer.weigh(count)"
                )
            network.weigh(shares, rule.weighs_gradients)
        return network.shares[self._world.client]

    def begin(self) -> None:
        if not self._begun:
            self.weigh(None)
            self._compare()
            self._begun = True

    def _compare(self) -> None:
        """The weights, and what loading a state may have changed since the clients compared their settings."""
        visits, schedule = self._visits, self._visits.schedule
        if self.origin is None and not visits.steps:
            self.check_weights()
        plan = visits.config.model_dump(mode="json", exclude=OWN_SETTINGS | saving.FREE) | {
            "steps": [schedule.total_steps, schedule.steps, schedule.visits],
            "blocks": saving.plan([flat.block for flat in visits.flats]),
            "sharding and weighting": [self._network.layouts, self._network.shares],
        }
        remedy = "Give them the same length and blocks, and resume all as they began the run"
        require_same(self._world, "their plans", plan, remedy, sites=True)

    # A step

    def ready(self) -> bool:
        """Whether the gradient at hand is for the step that the others take next."""
        return True

    def enter(self) -> Position:
        return self._visits.position

    def attempt(self, step: Callable[[Exchange], None], exchange: Exchange) -> None:
        """Possibly on another thread."""
        step(exchange)

    def close(self, state: BlockState) -> None:
        """After a visit's last step, which this counts."""
        visits, step = self._visits, self._visits.steps + 1
        averaged = visits.config.closing_average
        visits.close(state, self._closing_mean(state, step) if averaged else None, step)
        if averaged:
            visits.shards.agreed(state.flat.block.names)
        visits.go_to(step)

    def leave(self) -> None:
        """Not collective."""

    # The agreed model

    def agreed(self, block: int, state: BlockState | None) -> Tensor:
        """A block in which clients may differ. With its state if it is being visited, and then with the adapters."""
        flat = self._visits.flats[block]
        values, ranges = (state.masters(), state.ranges) if state else (flat.load(), flat.ranges)
        return self._mean(values, ranges, block, self._visits.steps, state)

    def agreed_whole(self, own: Tensor, block: int) -> Tensor:
        """The same for a whole parameter, among each client's first rank."""
        if self._visits.rule.lockstep:
            return own
        values = own.to(self._network.device, torch.float32, copy=True).reshape(-1)
        whole = CommonRange(dict.fromkeys(self._network.layouts, 0), slice(0, len(values)))
        return self._network.average(values, [whole], block, self._visits.steps).view(own.shape).to(own)

    def _mean(
        self, values: Tensor, ranges: list[CommonRange], block: int, step: int, state: BlockState | None
    ) -> Tensor:
        visits, network = self._visits, self._network
        codec = CODECS[visits.config.closing_compression]
        if visits.rule.lockstep:
            # Unlike hardware rounds Adam's step differently. That ends here, at no cost where there is none.
            ranges = list(network.differing(values, ranges, block, step))
        coding = (codec, state.lasting["start"]) if codec and state else None
        return network.average(values, ranges, block, step, coding)

    def _closing_mean(self, state: BlockState, step: int) -> Tensor:
        """Prepared in scratch space, so that a broken link leaves the master weights whole."""
        mean = self._mean(
            state.masters(state.gradient), state.ranges, self._visits.position.block, step, state
        )
        if not mean.sum().isfinite():
            raise DivergedError(
                f"the clients' weights of {state.flat.block.name} are no longer finite; lower the learning rate"
            )
        return mean

    @property
    def attendance(self) -> dict[str, list[tuple[int, int]]]:
        """The first and last step of each site's every stay."""
        return {}

    def state_dict(self) -> dict[str, Any] | None:
        return None

    def load_state_dict(self, saved: dict[str, Any] | None) -> None:
        """Before anything else is loaded."""
