"""The optimizer."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from deca_ds.algorithm.schedule import Schedule, tabulate_rates
from deca_ds.algorithm.update import Rates
from deca_ds.config import DecaConfig
from deca_ds.errors import CheckpointError, ConfigError
from deca_ds.gossip.network import Network
from deca_ds.optimizer import saving
from deca_ds.optimizer.health import Health
from deca_ds.optimizer.inner_step import InnerStep
from deca_ds.optimizer.membership import Membership
from deca_ds.optimizer.model_hooks import ModelHooks, restore_trainable
from deca_ds.optimizer.planning import (
    RATES,
    agree_on_blocks,
    agree_with_sites,
    check_for_sites,
    group_indices,
)
from deca_ds.optimizer.weights import Apart, Weights
from deca_ds.sharding import find_shards
from deca_ds.sharding.base import Shards
from deca_ds.sharding.state import BlockState, FlatBlock
from deca_ds.transport.base import Pending
from deca_ds.world import World, current_world
from deca_ds.world.agreement import require_same, require_same_weights

log = logging.getLogger("deca_ds")


class DECA(torch.optim.Optimizer):
    """Block-wise Adam with gossip between clients. `settings` are those of `DecaConfig`.

    Only the active block requires gradients. Every rank of every client must create the optimizer, and call
    `step`, `agreed` and `finish`, at the same points. With `offload`, the block's state lives on the host.
    """

    # A GradScaler then calls `step` after an overflow too, so that this client stays in step with the others.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        model: nn.Module,
        params: ParamsT | None = None,
        *,
        world: World | None = None,
        shards: Shards | None = None,
        offload: bool = False,
        **settings: Any,
    ) -> None:
        self.world = world or current_world()
        with self.world.together():
            self.config = DecaConfig.parse(settings)
            if self.world.site:
                check_for_sites(self.config)
            if not isinstance(model, nn.Module):
                raise ConfigError(
                    "DECA finds its blocks in the model: call DECA(model) or DECA(model, params)"
                )
            # A torch.compile wrapper would prefix every name.
            model = getattr(model, "_orig_mod", model)
            restore_trainable(model)
            self.shards = shards or find_shards(model, self.world.shard, self.world.shards)
            defaults = {key: getattr(self.config, key) for key in RATES}
            super().__init__(self.shards.parameters.values() if params is None else params, defaults)
            self._group_of = group_indices(self.shards, self.param_groups)
        self._groups = self._identities()
        device = torch.device("cpu") if offload else self.shards.device
        self.blocks = agree_on_blocks(
            self.world, self.config, self.shards, self.param_groups, self._group_of, device
        )
        self._network = Network(
            self.world, self.config, self.shards, {n: self.shards.shapes[n] for n in self._group_of}
        )
        self.topology = self._network.topology
        flats = [FlatBlock(block, self.shards, self._network.layouts, device) for block in self.blocks]
        self._weights = Weights(model, flats, self._network, alone=bool(self.world.site))
        self._health = Health(self.shards, device)
        self._hooks = ModelHooks(self, self.shards, on_load=self.reread_weights)
        site = self.world.site
        #: Only between sites.
        self.membership = site and Membership(site, self._network, self._weights, self._discard_state)

        #: Steps taken so far. At a site that catches up with the others, it jumps.
        self.steps = 0
        #: The factor by which the caller has scaled the loss.
        self.loss_scale = 1.0
        #: The first group's learning rate at the last step. After `follow`, it is not the scheduler's.
        self.lr = float(self.param_groups[0]["lr"])
        self._state: BlockState | None = None
        self._pending: Pending | None = None
        self._rates: np.ndarray | None = None
        self._weights_checked = self._weights_loaded = self._averaged = self._released = False
        self._set_schedule()
        self._activate()
        #: Whether saving the model writes the clients' average, so that `state_dict` must hold the own weights.
        self.model_is_saved_agreed = False
        for hook in self.world.optimizer_hooks:
            hook(self)

    # The schedule

    def fit(self, total_steps: int) -> None:
        """Set the length of a run that was not known when the optimizer was made."""
        if self.steps:
            raise ConfigError("the run's length must be set before its first step")
        require_same(self.world, "the run's length", {"total_steps": total_steps}, "Give them the same")
        self.config = DecaConfig.parse(self.config.model_dump() | {"total_steps": total_steps})
        self._set_schedule()

    def follow(self, scheduler: Any) -> None:
        """Let every block go through all of a fresh scheduler's rates over its own steps.

        Taken literally, a decaying schedule would leave the last blocks of a round almost untrained.
        """
        if self.config.total_steps is None:
            raise ConfigError("following a learning-rate schedule needs the run's length; set 'total_steps'")
        if self.config.fit_schedule:
            self._rates = tabulate_rates(scheduler, self.param_groups, self.config.total_steps)

    def _set_schedule(self) -> None:
        total, count = self.config.total_steps, len(self.blocks)
        self.schedule = Schedule.fit(count, self.config.inner_steps, total)
        if total and self.schedule.reached(total) < count and self.world.is_leader:
            log.warning(
                "%d steps reach only %d of %d blocks; the others will not be trained. Run at least %d steps, "
                "or lower 'inner_steps'",
                *(total, self.schedule.reached(total), count, count * (self.config.inner_steps or 1)),
            )

    # Stepping

    @torch.no_grad()
    def accumulate(self) -> None:
        """Move the gradients out of `.grad` into the sharded fp32 sum. `step` does so too."""
        self._open().add_gradients()

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if self._state:
            self._state.has_gradient = False

    def step(self, closure: Callable[[], Any] | None = None, *, accumulated: bool = False) -> Any:
        """`accumulated` says that `accumulate` has run since the last backward pass."""
        loss = None
        if closure:
            with torch.enable_grad():
                loss = closure()
        if (scale := getattr(self, "grad_scale", None)) is not None:
            # Each rank's GradScaler has a scale of its own, so it must go before gradients are averaged.
            for name in self.blocks[self.schedule.at(self.steps).block].names:
                if (gradient := self.shards.parameters[name].grad) is not None:
                    gradient.div_(scale)
        if not accumulated:
            self.accumulate()
        self._update()
        return loss

    @torch.no_grad()
    def _update(self) -> None:
        if not self._weights_checked and not self.steps:
            self.check_weights()
        if self.membership and not self.meet():
            return
        state, step, position = self._open(), self.steps, self.schedule.at(self.steps)
        if self.membership:
            position = self.membership.visit(position, (self.config.total_steps or 0) - step)
        if not state.has_gradient:
            state.add_gradients()
        divisor = self._health.measure(state.gradient, self.loss_scale, self.config.max_grad_norm)
        self.lr, state.has_gradient = self._lr(0), False
        runs = list(self._runs(state))
        rest = InnerStep(state, runs, position, step, divisor, self._network, self._health).begin()
        self.steps += 1
        if rest and self.config.stagger:
            self._pending = self.world.transport.background(rest)
        elif rest and (self.config.overlap or self._hooks.status.overlaps) and not position.last:
            self._pending = self.world.transport.background(rest)
            self._hooks.close_gates(state.flat.block.names)
            return
        elif rest:
            with self._health.waiting():
                rest()
        if position.last:
            with self._health.waiting():
                self._close(position.block, state)
            self._health.report(self.world.client)
        else:
            self._weights.store(state.flat, state.master)

    def _close(self, block: int, state: BlockState) -> None:
        if self.membership:
            self.steps -= 1  # a checkpoint made while waiting for the other sites repeats this step
            closed = self.membership.close(block, state, self.steps + 1)
            self.steps = self.steps + 1 if closed else self.membership.catch_up(self.steps, self.schedule)
        else:
            self._weights.close(block, state, self.steps)
        self._discard_state()
        self._activate()
        if self.membership:
            self.membership.settle(final=self._complete)

    @torch.no_grad()
    def meet(self) -> bool:
        """Join the other sites, catching up if they are ahead; the first step does so otherwise.

        Returns whether there is a step to take with the gradient at hand.
        """
        before = self.steps
        if self.membership and not self.membership.view:
            if self.membership.origin is None:
                self.check_weights()
            agree_with_sites(
                self.world, self.schedule, self.blocks, self._network, self.membership.origin or {}
            )
            state = self._state
            self.steps = self.membership.catch_up(self.steps, self.schedule)
            self.membership.settle(final=self._complete)
            if self.steps != before or self._state is not state:
                self._activate()
                return False
        return not self._complete

    @property
    def _complete(self) -> bool:
        return self.steps >= (self.config.total_steps or math.inf)

    def _discard_state(self) -> None:
        self._state = None

    def _activate(self) -> None:
        self._hooks.activate(self.blocks[self.schedule.at(self.steps).block].names)

    def settle(self) -> None:
        """Wait for gossip in flight and write its result into the model."""
        if self._pending and self._state:
            pending, self._pending = self._pending, None
            self._hooks.open_gates()
            with self._health.waiting():
                pending.wait()
            if not self.config.stagger:
                # Possibly from within a forward pass, whose mode must not reach the weights.
                with torch.inference_mode(False), torch.no_grad():
                    self._weights.store(self._state.flat, self._state.master)

    def check_weights(self) -> None:
        """Make sure that all clients start from the same weights. The first step does so otherwise."""
        checksums = dict(zip(self.shards.parameters, self.shards.checksums(), strict=True))
        require_same_weights(self.world, checksums)
        if self.membership:
            self.membership.origin = checksums
        self._weights_checked = True

    def reread_weights(self) -> None:
        """Say that the model's weights were changed from outside. `load_state_dict` is noticed anyway."""
        self._weights_loaded = True

    def _open(self) -> BlockState:
        if self._released:
            raise ConfigError("this optimizer has finished; make a new one to train on")
        if self._identities() != self._groups:
            raise ConfigError(
                "the optimizer's parameter groups were changed. DECA cannot be wrapped or extended; under "
                'DeepSpeed, put "optimizer": {"type": "DECA"} in the config instead of passing an instance'
            )
        if state := self._current():
            return state
        flat = self._weights.flats[self.schedule.at(self.steps).block]
        self._state = BlockState(
            flat,
            keep_start=self.config.compressed or bool(self.membership),
            keep_residual=self.config.compression != "none",
            tracks=self.config.tracks(self.world.clients),
        )
        return self._state

    def _current(self) -> BlockState | None:
        """The state of the block being visited, brought up to date."""
        self.settle()
        if self._weights_loaded and self._state:
            self._state.adopt_weights()
        self._weights_loaded = False
        return self._state

    def _identities(self) -> list[tuple[int, ...]]:
        return [(len(group["params"]), *map(id, group["params"][:1])) for group in self.param_groups]

    def _lr(self, group: int) -> float:
        if self._rates is None:
            return float(self.param_groups[group]["lr"])
        return float(self._rates[self.schedule.own_time(self.steps), group])

    def _runs(self, state: BlockState) -> Iterator[tuple[slice, Rates]]:
        for index, members in groupby(
            state.flat.segments, lambda segment: self._group_of[segment.piece.name]
        ):
            group, run = self.param_groups[index], list(members)
            rates = Rates(self._lr(index), group["betas"], group["eps"], group["weight_decay"])
            yield slice(run[0].place.start, run[-1].place.stop), rates

    # The agreed model

    @contextmanager
    def agreed(self) -> Iterator[None]:
        """Inside, the model holds the clients' average. Afterwards training goes on as if nothing had happened."""
        apart, nested = self._apart(), self._averaged
        if not nested:
            self._weights.keep_own(apart)
        try:
            self._weights.average(apart, self.steps)
            self._averaged = True
            yield
        finally:
            self._averaged = nested
            self._weights.restore_own(apart)

    def agreed_state_dict(self, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The clients' average of a whole state dict, for code that only each client's rank 0 runs."""
        return self._weights.average_entries(state_dict, self._apart(), self.steps)

    def finish(self) -> None:
        """End training: leave the clients' average in the model, and unfreeze what the optimizer froze."""
        self._weights.average(self._apart(), self.steps)
        self.shards.agreed(self.shards.parameters)
        self.release()

    def release(self) -> None:
        """Let go of the model as it is, without talking to other clients."""
        if not self._released:
            self.settle()
            self._hooks.remove()
            self._state, self._released = None, True
            if self.membership:
                self.membership.leave(self.steps, self.config.total_steps)

    def _apart(self) -> Apart:
        if self._released or self._averaged:
            return {}
        position = self.schedule.at(self.steps)
        visited = range(0 if self.config.closing_average else self.schedule.reached(self.steps))
        return dict.fromkeys(visited) | ({position.block: self._current()} if position.inner else {})

    # Saving and figures

    def state_dict(self) -> dict[str, Any]:
        """This rank's state. The "slices" of a client's ranks, merged, load under any other sharding."""
        state = self._current() if self.schedule.at(self.steps).inner else None
        own = self._weights.set_aside or self._weights.own(
            self._apart() if self.model_is_saved_agreed else {}
        )
        saved = saving.describe(self.steps, self.schedule, self.blocks, state, own)
        saved["deca"]["site"] = self.membership and self.membership.state_dict()
        return super().state_dict() | saved

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the model's weights first."""
        self.settle()
        steps, schedule = saving.position(state_dict, self.schedule, self.blocks)
        if self.membership:
            if self.membership.view and not self._complete:
                raise CheckpointError(
                    "a site cannot go back while the others train on; load before the first step"
                )
            self.membership.load_state_dict(state_dict["deca"]["site"], steps)
        super().load_state_dict({key: state_dict[key] for key in ("state", "param_groups")})
        self.steps, self.schedule, self._state = steps, schedule, None
        for flat, values in saving.own_weights(state_dict, self._weights.flats):
            self._weights.store(flat, values)
        self._activate()
        if state_dict["deca"]["taken"] is not None:
            state = self._open()
            saving.restore(state_dict, state)
            self._weights.store(state.flat, state.master)

    @property
    def grad_norm(self) -> Tensor:
        """Of the client's gradient of the active block at the last step, before clipping."""
        return self._health.grad_norm

    def metrics(self) -> dict[str, float]:
        """The last gradient norm, the norms of a recent Adam step and of the neighbours' pull, and totals of steps
        left out and of seconds spent waiting for gossip and closing averages."""
        return self._health.metrics()
