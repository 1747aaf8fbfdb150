"""The optimizer."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from deca_ds.adapters import factors
from deca_ds.algorithm.blocks import Block, plan_blocks
from deca_ds.algorithm.schedule import Position, Schedule
from deca_ds.config import DecaConfig
from deca_ds.errors import CheckpointError, ConfigError
from deca_ds.exchange.base import Exchange
from deca_ds.exchange.network import Network
from deca_ds.exchange.step import StepExchange
from deca_ds.optimizer import saving
from deca_ds.optimizer.adapting import Adapters, form_of
from deca_ds.optimizer.agreed import AgreedModel
from deca_ds.optimizer.elastic import membership_for
from deca_ds.optimizer.health import Health
from deca_ds.optimizer.lockstep import Lockstep
from deca_ds.optimizer.membership import OWN_SETTINGS, Membership
from deca_ds.optimizer.model_hooks import ModelHooks, restore_trainable
from deca_ds.optimizer.planning import RATES, group_indices, other_plans, require_same_model
from deca_ds.optimizer.private import Privacy
from deca_ds.optimizer.rates import FITTED, Scale, rates_at, rebased, tabulate_rates
from deca_ds.optimizer.runs import block_runs
from deca_ds.optimizer.visits import Visits
from deca_ds.rules import ActiveBlock, Rule, named_rule
from deca_ds.rules.base import excess_over
from deca_ds.sharding import find_shards
from deca_ds.sharding.base import Shards
from deca_ds.sharding.capacity import block_capacity
from deca_ds.sharding.state import BlockState
from deca_ds.transport.base import Pending
from deca_ds.world import World, current_world
from deca_ds.world.agreement import require_same

log = logging.getLogger("deca_ds")


class DECA(torch.optim.Optimizer):
    """Trains one block at a time, together with the other clients. `settings` are those of `DecaConfig`.

    Only the active block requires gradients. Every rank of every client must create the optimizer, and call
    `step`, `agreed` and `finish`, at the same points. `rule` is a subclass of `Rule`, in place of the one that
    'signal' names. With `offload`, the block's state lives on the host.
    """

    # A GradScaler then calls `step` after an overflow too, so that this client stays in step with the others.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        model: nn.Module,
        params: ParamsT | None = None,
        *,
        rule: type[Rule] | None = None,
        world: World | None = None,
        membership: type[Membership] | None = None,
        shards: Shards | None = None,
        offload: bool = False,
        **settings: Any,
    ) -> None:
        self.world = world = world or current_world()
        membership = membership or membership_for(world)
        self._scale = Scale.of(model if isinstance(model, nn.Module) else nn.Module())
        with world.together():
            if not isinstance(model, nn.Module):
                raise ConfigError(
                    "DECA finds its blocks in the model: call DECA(model) or DECA(model, params)"
                )
            if rule and ("signal" in settings or not (isinstance(rule, type) and issubclass(rule, Rule))):
                raise ConfigError("'rule' takes a subclass of deca_ds.rules.Rule, in place of 'signal'")
            if rule and settings.get("adapter_rank"):
                raise ConfigError("adapters need the rule 'exact'; drop 'rule' or 'adapter_rank'")
            # A torch.compile wrapper would prefix every name.
            model = getattr(model, "_orig_mod", model)
            #: The settings as the caller gave them.
            self.given = settings
            self.topology = membership.topology(world, DecaConfig.parse(settings))
            restore_trainable(model)
            self.shards = shards or find_shards(model, world.shard, world.shards)
            trainable = {
                name: self.shards.shapes[name]
                for name, p in self.shards.parameters.items()
                if p.requires_grad
            }
            self._own_rule, self._shapes = rule, trainable
            config = self._settings({})
            defaults = {key: getattr(config, key) for key in RATES}
            super().__init__(self.shards.parameters.values() if params is None else params, defaults)
            self._group_of = group_indices(self.shards, self.param_groups)
        factors.merge(self.shards)  # those of an earlier optimizer
        factors.remove(model)
        self._shapes = {name: self.shards.shapes[name] for name in self._group_of}
        shared = config.model_dump(mode="json", exclude=OWN_SETTINGS) | {"rule": rule and rule.__name__}
        remedy = "Give every client the same ones, and the same weights, from which unset rates follow"
        require_same(world, "their settings", shared, remedy, sites=True)
        require_same_model(world, self.shards, self.param_groups, self._group_of)

        device = torch.device("cpu") if offload else self.shards.device
        self._network = Network(world, self.topology, self.shards, self._shapes, config.client_weight, device)
        self._health = Health(self.shards, self._network)
        self._visits = Visits(self.shards, self._network, lambda names: self._hooks.activate(names))
        self.membership = membership(world, self._network, self._visits)
        self._configure(config)
        capacity = block_capacity(self.shards, device, self._visits.buffers, bool(config.rank))
        capacity = min(world.gather(capacity).values())
        self._capacity = min(world.survey("their memory", capacity))
        self._plan()
        self._hooks = ModelHooks(self, self.shards, on_load=self.reread_weights)
        self.freezer = self._hooks.freezer
        self._visits.go_to(0)

        #: The factor by which the caller has scaled the loss.
        self.loss_scale = 1.0
        #: The first group's learning rate at the last step. After `follow`, it is not the scheduler's.
        self.lr = float(self.param_groups[0]["lr"])
        self._pending: Pending | None = None
        self.privacy = Privacy(world, self._visits, self._open)
        self._table: np.ndarray | None = None
        self._agreed = AgreedModel(self._visits, self.membership)
        self._weights_loaded = self._released = False
        #: Whether saving the model writes the clients' average, so that `state_dict` must hold the own weights.
        self.model_is_saved_agreed = False
        for hook in world.optimizer_hooks:
            hook(self)

    @property
    def config(self) -> DecaConfig:
        return self._visits.config

    @property
    def rule(self) -> Rule:
        return self._visits.rule

    @property
    def blocks(self) -> list[Block]:
        return [flat.block for flat in self._visits.flats]

    @property
    def schedule(self) -> Schedule:
        return self._visits.schedule

    @schedule.setter
    def schedule(self, schedule: Schedule) -> None:
        self._visits.schedule = schedule

    @property
    def steps(self) -> int:
        """Taken so far. At a site that catches up with the others, it jumps."""
        return self._visits.steps

    # Before the first step

    def fit(self, total_steps: int, **settings: Any) -> None:
        """Set the length of a run that was not known when the optimizer was made, and plan the blocks for it."""
        if self.steps:
            raise ConfigError("the run's length must be set before its first step")
        require_same(self.world, "the run's length", {"total_steps": total_steps}, "Give them the same")
        self.given = self.given | settings | {"total_steps": total_steps}
        self._configure(self._settings(saving.kept_settings(self.config)))
        self._plan()
        self._visits.go_to(0)

    def follow(self, scheduler: Any) -> None:
        """Let every block go through all of a fresh scheduler's rates over its own steps.

        Taken literally, a decaying schedule would leave the last blocks of a round almost untrained.
        """
        if self.config.total_steps is None:
            raise ConfigError("following a learning-rate schedule needs the run's length; set 'total_steps'")
        if self.given.get("lr_schedule") not in (None, "constant"):
            raise ConfigError("a scheduler and 'lr_schedule' would both set the learning rate; drop one")
        self._visits.config = self.config.model_copy(update={"lr_schedule": "constant"})
        if self.config.fit_schedule:
            self._table = tabulate_rates(scheduler, self.param_groups, self.config.total_steps)

    def weigh(self, examples: int | None) -> float:
        """Say how many examples this client has, and return how much it counts. Otherwise the first step says
        that it is not known. Only the first call has an effect."""
        return self.membership.weigh(examples)

    def check_weights(self) -> None:
        """Make sure that all clients start from the same weights. The first step does so otherwise."""
        self.membership.check_weights()

    def _settings(self, earlier: Mapping[str, Any]) -> DecaConfig:
        """What the user gave, then what the run had `earlier`, then the defaults."""
        given = {name: value for name, value in self.given.items() if value is not None or name not in FITTED}
        config = DecaConfig.parse({**earlier, **given})
        config = config.model_copy(update={"epsilon": config.budget(bool(self.world.site)) or "off"})
        if self._own_rule or not self._adaptable(config):
            config = config.model_copy(update={"adapter_rank": 0, "adapter_lr": None})
        return self._scale.fill(config, self.world.clients)

    def _adaptable(self, config: DecaConfig) -> factors.Sizes:
        return factors.adaptable(self.shards.model, self._shapes, config.rank, config.adapter_depth)

    def _configure(self, config: DecaConfig) -> None:
        visits = self._visits
        visits.rule = self._own_rule(config) if self._own_rule else named_rule(config, self.world.clients)
        visits.config, visits.buffers = config, self.membership.buffers(visits.rule)
        self._network.weigh(self._network.shares, visits.rule.weighs_gradients)
        if visits.adapters and visits.adapters.form != form_of(config):
            self._drop_adapters(merge=True)
        if not visits.adapters and (sizes := self._adaptable(config)):
            visits.adapters = Adapters(self.shards, self._network, sizes, config, self._group_of)
            visits.adapters.join(self.param_groups)
        self._groups = self._identities()

    def _drop_adapters(self, *, merge: bool) -> None:
        """Unless merged, they stay on the model, which only this optimizer would have trained them in."""
        if self._visits.adapters:
            self._visits.adapters.leave(self.param_groups)
            self._visits.adapters = None
        if merge:
            factors.merge(self.shards)
            factors.remove(self.shards.model)

    def _plan(self) -> None:
        config, blocks = (
            self.config,
            plan_blocks(self.shards.model, self._shapes, self.config, self._capacity),
        )
        total, count = config.total_steps, len(blocks)
        self._visits.cut(blocks)
        self.schedule = Schedule.fit(count, config.inner_steps, total)
        if total and self.schedule.reached(total) < count and self.world.is_leader:
            log.warning(
                "%d steps reach only %d of %d blocks; the others will not be trained. Run at least %d steps, "
                "or lower 'inner_steps'",
                *(total, self.schedule.reached(total), count, count * (config.inner_steps or 1)),
            )

    # Stepping

    @torch.no_grad()
    def accumulate(self) -> None:
        """Move the gradients out of `.grad` into the sharded fp32 sum. `step` does so too."""
        state = self._open()
        if not self.privacy.on:  # or only what it has clipped counts
            state.add_gradients()

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if state := self._visits.state:
            state.has_gradient = False

    def step(self, closure: Callable[[], Any] | None = None, *, accumulated: bool = False) -> Any:
        """`accumulated` says that `accumulate` has run since the last backward pass."""
        loss = None
        if closure:
            with torch.enable_grad():
                loss = closure()
        if hasattr(self, "found_inf"):
            self._unscale(getattr(self, "grad_scale", None))
        if not accumulated:
            self.accumulate()
        with torch.no_grad():
            if self.meet():
                self._update()
            elif state := self._visits.state:
                state.has_gradient = False
        return loss

    @torch.no_grad()
    def meet(self) -> bool:
        """Join the other clients, catching up if they are ahead; each step does so otherwise.

        Returns whether there is a step to take with the gradient at hand.
        """
        self.settle()
        self.privacy.check(self._own_rule is not None, self.given.get("epsilon") is not None)
        self.membership.begin()
        return self.membership.ready()

    def _update(self) -> None:
        visits, state, position = self._visits, self._open(), self.membership.enter()
        unit = self.privacy.charge(state, self._network.topology.clients)
        if not state.has_gradient:
            state.add_gradients()
        state.has_gradient = False
        step = self._rule_step(state, position)
        exchange = StepExchange(self._network, self.config, state, position, self.steps, unit)

        def committed(inner: Exchange) -> None:
            step(self.privacy.noised(inner))
            exchange.commit()

        job = partial(self.membership.attempt, committed, exchange)
        # Adapters in the first layer would be needed at once.
        overlaps = (self.config.overlap or self._hooks.status.overlaps) and (
            not visits.adapters or self.config.adapter_depth < 1
        )
        if overlaps and exchange.waits and not position.last:
            self._pending = self.world.transport.background(job)
            self._hooks.close_gates(
                [*state.flat.block.names, *(visits.adapters.names if visits.adapters else ())]
            )
            visits.steps += 1
            return
        with self._health.waiting() if exchange.waits else nullcontext():
            job()
        if position.last:
            with self._health.waiting():
                self.membership.close(state)
            self._health.report(self.world.client)
        else:
            visits.show(state)
            visits.steps += 1

    def _rule_step(self, state: BlockState, position: Position) -> Callable[[Exchange], None]:
        config, groups, adapters = self.config, self.param_groups, self._visits.adapters
        if not self.given.get("lr_schedule") and any(
            "initial_lr" in g or g["lr"] != config.lr for g in groups
        ):
            config = config.model_copy(update={"lr_schedule": None})  # the user sets the rates
        rates_now = partial(rates_at, self.steps, self.schedule, config, groups, self._table)
        lrs = rates_now(config.fit_schedule)
        runs = [block_runs(state.flat, self._group_of, groups, lrs)]
        if adapters:
            runs.append(adapters.runs(groups, rates_now(False), config))
        self.lr, scale, leads = (
            lrs[0],
            self.loss_scale,
            self._network.topology.members[0] == self.world.client,
        )
        # The job holds these for as long as a GPU's side stream may read them.
        skip = self._health.measure(state.gradient, scale)
        excess = excess_over(config.max_grad_norm, self.grad_norm)
        states = [part for part in (state, state.adapters) if part]
        total = self._network.total
        block, *others = (
            ActiveBlock(
                part.master,
                part.gradient,
                part.lasting,
                own.groups,
                position,
                part.taken.clone(),
                skip,
                scale,
                excess,
                total,
            )
            for part, own in zip(states, runs, strict=True)
        )
        block.adapters = others[0] if others else None

        def step(exchange: Exchange) -> None:
            if self.rule.lockstep:
                offered = {key: leads * lr for own in runs for key, lr in own.rates.items()}
                exchange = Lockstep(exchange, block, offered, [key for own in runs for key in own.keys])
            self.rule.step(block, exchange)
            for part in states:
                part.taken += 1 - block.skip
            if block.squared_move is not None:
                self._health.squared_move = block.squared_move

        return step

    def _unscale(self, scale: Tensor | None) -> None:
        """Each rank's GradScaler has a scale of its own, so it must go before gradients are averaged."""
        state = self._open()
        if state.has_gradient:
            raise ConfigError(
                "accumulate() takes gradients out of .grad, where a GradScaler can neither unscale them nor see "
                "them overflow. Drop the accumulate() calls and let .grad add up, or use bfloat16 and no scaler"
            )
        for parameter in (parameter for group in self.param_groups for parameter in group["params"]):
            if scale is not None and parameter.grad is not None:
                parameter.grad.div_(scale)

    def settle(self) -> None:
        """Wait for the exchange in flight, and write its result into the model."""
        pending, self._pending = self._pending, None
        with self._health.waiting():
            if pending and (state := self._visits.state):
                self._hooks.open_gates()
                pending.wait()
                # Possibly from within a forward pass, whose mode must not reach the weights.
                with torch.inference_mode(False), torch.no_grad():
                    self._visits.show(state)
            self._network.settle()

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
        self.freezer.check()
        return self._current() or self._visits.open()

    def _current(self) -> BlockState | None:
        """The state of the block being visited, brought up to date."""
        self.settle()
        if self._weights_loaded and self._visits.state:
            self._visits.state.adopt_weights()
        if self._visits.adapters:
            self._visits.adapters.notice_loads()
        self._weights_loaded = False
        return self._visits.state

    def _identities(self) -> list[tuple[int, ...]]:
        return [(len(group["params"]), *map(id, group["params"][:1])) for group in self.param_groups]

    # The agreed model

    @contextmanager
    def agreed(self) -> Iterator[None]:
        """Inside, the model holds the clients' average. Afterwards training goes on as if nothing had happened."""
        self._current()
        with self._agreed.stored():
            yield

    def agreed_state_dict(self, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The clients' average of a whole state dict, for code that only each client's rank 0 runs."""
        self._current()
        return self._agreed.state_dict(state_dict)

    def finish(self) -> None:
        """End training: leave the clients' average in the model, and unfreeze what the optimizer froze."""
        self._current()
        self._agreed.store(self._share_merged)
        self.shards.agreed(self.shards.parameters)
        self._drop_adapters(merge=True)
        self.release()

    def _share_merged(self, name: str) -> None:
        if self.shards.shared:
            self.world.gather(None)  # until all have read the weight without its adapter
            self.shards.agreed([name])

    def release(self) -> None:
        """Let go of the model as it is, without talking to other clients."""
        if not self._released:
            self.settle()
            self._hooks.remove()
            self._drop_adapters(merge=False)
            self._visits.state, self._released, self._agreed.held = None, True, True
            self.membership.leave()

    # Saving and figures

    def state_dict(self, *, weights: bool = True) -> dict[str, Any]:
        """This rank's state. The "slices" of a client's ranks, merged, load under any other sharding.

        The model is saved with its adapters added in, which cannot be undone to the bit. So the state holds those
        `weights` once more, unless the caller saves them as they lie in the parameters.
        """
        self._current()
        own = self._agreed.set_aside
        if weights and not self._agreed.held:
            own = self._agreed.own_blocks(apart=self.model_is_saved_agreed)
        saved = saving.describe(self._visits, own)
        saved["deca"] |= {"site": self.membership.state_dict(), "privacy": self.privacy.state_dict()}
        return super().state_dict() | saved

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the model's weights first. Whatever the user has not set stays as the saved run had it: settings,
        blocks and pace. So a run can be extended, and a later version's defaults do not reach it."""
        self.settle()
        saved = saving.upgraded(state_dict, self.config.preset)
        facts, before = saved["deca"], self.config
        config = self._settings(facts["settings"] if facts["settings"]["preset"] == before.preset else {})
        self.privacy.load_state_dict(facts.get("privacy"), config, facts["steps"])
        others = other_plans(
            self.shards.model, self._shapes, config, self._capacity, facts["blocks"]["largest"]
        )
        blocks = saving.saved_blocks(facts, self.blocks, others)
        if config.rank != (rank := facts["settings"]["adapter_rank"]):
            raise CheckpointError(
                f"this state has 'adapter_rank' = {rank}, not {config.rank}; resume with that"
            )
        self.membership.load_state_dict(facts["site"])
        self._configure(config)
        if (
            self.rule.lockstep
            and not facts["lockstep"]
            and facts["taken"] is not None
            and self.world.clients > 1
        ):
            self._configure(before)
            raise CheckpointError(
                "this state is from the middle of a block under gossip; resume with its 'signal'"
            )
        peaks = [group.get("initial_lr") for group in self.param_groups]
        super().load_state_dict({key: saved[key] for key in ("state", "param_groups")})
        if self._table is not None and config.lr != before.lr:
            self._table = rebased(self._table, peaks, self.param_groups, before.lr or 1, config.lr or 0)
        self._visits.cut(blocks)
        self.schedule = replace(
            self.schedule, blocks=len(blocks), steps=facts["pace"][0], visits=facts["pace"][1]
        )
        saving.restore(saved, self._visits)

    @property
    def grad_norm(self) -> Tensor:
        """Of the client's own gradient of the active block at the last step, before clipping."""
        return self._health.grad_norm

    def total(self, values: Tensor) -> Tensor:
        """The sum of a few numbers over all ranks of all clients, by the gradients' way. Not between sites."""
        self.settle()
        return self._network.pooled(values, self._visits.position.block, self.steps)

    def metrics(self) -> dict[str, float]:
        """The last gradient norm, the norms of a recent Adam step and of the neighbours' pull, and totals of steps
        left out and of seconds spent waiting for the other clients."""
        return self._health.metrics()
