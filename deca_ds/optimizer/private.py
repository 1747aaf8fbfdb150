"""The optimizer's side of differential privacy. With it on, only what has been clipped here is ever summed."""

import math
import secrets
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deca_ds.adapters.adapter import adapters_in
from deca_ds.adapters.factors import A, B
from deca_ds.config import CLIP_NORM, DecaConfig, no_guarantee, require_kept_privacy
from deca_ds.errors import ConfigError
from deca_ds.exchange.base import Exchange
from deca_ds.model_status import status_of
from deca_ds.optimizer import saving
from deca_ds.optimizer.visits import Visits
from deca_ds.privacy.accounting import Mechanism, epsilon_of, noise_for, with_reserve
from deca_ds.privacy.clipping import Book
from deca_ds.privacy.ledger import Ledger
from deca_ds.privacy.noise import RESOLUTION, Noised, share_of
from deca_ds.privacy.sampling import Sampler
from deca_ds.privacy.terms import Terms
from deca_ds.sharding.state import BlockState
from deca_ds.world import World
from deca_ds.world.agreement import digest

#: Of the squared clipping norm, beside adapters. Clipped as one with them, the block would take nearly all of it.
BLOCK_SHARE = 1 / 16


class Privacy:
    """Its methods are collective within the client."""

    def __init__(self, world: World, visits: Visits, open_state: Callable[[], BlockState]) -> None:
        self._world, self._visits, self._open = world, visits, open_state
        self._ledger = Ledger(world.site.ledger) if world.site and world.site.ledger else None
        #: None until a loop that samples has begun.
        self.terms: Terms | None = None
        #: The noise that a resumed run began with, and the jobs that it has run under.
        self._noise: float | None = None
        self._jobs: list[str] = []
        #: Steps that are known to fit the budget.
        self._allowed = 0
        self._checked = self._clipped = False
        self._keeps_account = not (world.site and world.shard)
        model = visits.shards.model
        first: dict[int, str] = {}
        self._names: dict[Hashable, str] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            path, _, own = name.rpartition(".")
            self._names[module := model.get_submodule(path), own] = first.setdefault(id(parameter), name)
            self._names |= {(module, side): f"{path}.weight:{side}" for side in "ab"}

    @property
    def on(self) -> bool:
        return self._visits.config.private

    @property
    def mechanism(self) -> Mechanism:
        config, terms = self._visits.config, self.terms
        assert terms and config.total_steps
        steps = with_reserve(config.total_steps)
        self._noise = self._noise or noise_for(self._budget, terms.delta, terms.rate, steps)
        return Mechanism(terms.rate, self._noise)

    def sampler(self, terms: Terms, units: NDArray[np.integer], lengths: NDArray[np.integer]) -> Sampler:
        """For a loop that takes each step's batch from it, and hands every pass to `clip`."""
        self.terms, shards = terms, self._visits.shards
        with self._world.together():
            if any(parameter.dtype == torch.float16 for parameter in shards.parameters.values()):
                raise no_guarantee("float16, whose loss scale follows the data", "use bfloat16 or float32")
        key = shards.total(torch.tensor([*secrets.token_bytes(32)], device="cpu")) % 256
        return Sampler(units, lengths, terms.rate, bytes(key.tolist()))

    def clip(
        self,
        units: list[int],
        forward: Callable[[], Tensor],
        backward: Callable[[Tensor], Any],
        *,
        mixed: bool,
    ) -> Tensor:
        """One pass, whose loss is a sum over the `units` of its examples. Unless `mixed`, there is one at most."""
        state, shards, book = self._open(), self._visits.shards, Book(units, self._names)
        status, adapters = status_of(shards.model), adapters_in(shards.model)
        if self._world.site:  # a large batch may take longer than the deadline
            self._world.site.note_work()
        # Dropout by a known seed would let one example shift the masks of the others.
        torch.manual_seed(secrets.randbits(63))
        status.book = book if mixed else None
        try:
            loss = forward()
        finally:
            status.book = None
        if mixed and not book.laid_out:
            raise no_guarantee("a batch that takes the plain step", "set the batch size to 1")
        factors = {f"{name}:{side}": getattr(each, side) for side in "ab" for name, each in adapters.items()}
        leaves = {} if mixed else {name: shards.computing(name) for name in state.flat.block.names} | factors
        with ExitStack() as hooks:
            for name, leaf in leaves.items():
                if leaf is not None and leaf.requires_grad:
                    hooks.enter_context(leaf.register_hook(partial(_note_whole, book, name)))
            backward(loss)
        shards.end_backward()
        for trained in (*(shards.parameters[name] for name in state.flat.block.names), *factors.values()):
            trained.grad = None
        with torch.no_grad(), torch.autocast(shards.device.type, enabled=False):
            state.add_gradients(self._sums(book, state, factors))
        self._clipped = True
        return loss.detach() * bool(units)

    def _sums(self, book: Book, state: BlockState, factors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The block and the adapters are clipped apart, so that together they keep to the norm."""
        shapes, adapters = self._visits.shards.shapes, self._visits.adapters
        share = BLOCK_SHARE if adapters else 1
        sums = book.clipped(
            {name: shapes[name] for name in state.flat.block.names}, self._norm * math.sqrt(share)
        )
        thin = book.clipped({name: x.shape for name, x in factors.items()}, self._norm * math.sqrt(1 - share))
        if adapters and thin:
            for flat, side in ((A, "a"), (B, "b")):
                keys = (f"{name}:{side}" for name in adapters.names)
                parts = (thin[key] if key in thin else torch.zeros_like(factors[key]).float() for key in keys)
                sums[flat] = torch.cat([part.view(-1) for part in parts])
        return sums

    def check(self, own_rule: bool, chosen: bool) -> None:
        """Before anything is sent. Only now is it known what a loaded state says."""
        if self._checked:
            return
        site, config = self._world.site, self._visits.config
        config.check_privacy(bool(site))
        if self.on and own_rule:
            raise no_guarantee("a rule of your own", "drop 'rule'")
        if self.on and not self.terms:
            raise no_guarantee(
                "a loop that draws its own batches", "use `deca-ds train` or transformers' Trainer"
            )
        self._checked = True
        job = (site and site.job) or digest([saving.kept_settings(config), config.seed, config.total_steps])
        self._jobs = [*(other for other in self._jobs if other != job), job]
        if self.on:  # now, while no other site waits for this one
            with self._world.together():
                self._noise, self._allowed = self.mechanism.noise, self._room() if self._keeps_account else 0
        elif site:
            if not chosen:
                site.say("This run began without differential privacy, and resumes without it.")
            if self._ledger and not self._world.shard:
                with suppress(ConfigError):  # nothing is promised, and the key's folder may be read-only
                    self._ledger.charge(job, Mechanism(1, 0))

    def charge(self, state: BlockState, clients: int) -> float | None:
        """For the step that is about to be sent. Returns the unit of its fixed-point numbers."""
        if not self.on:
            return None
        if not self._clipped:
            raise no_guarantee("a step without a clipped batch", "call step() once for each batch")
        if not state.has_gradient:  # it went with a state that this site has since replaced
            state.add_gradients({})
        self._clipped = False
        with self._world.together() if self._world.site else nullcontext():
            if self._keeps_account:
                self._allowed = (self._allowed or self._room() or self._refuse()) - 1
                if self._ledger:
                    self._ledger.charge(self._jobs[-1], self.mechanism)
        return self._share(clients) / RESOLUTION

    def noised(self, exchange: Exchange) -> Exchange:
        return (
            Noised(exchange, self._share(exchange.clients), self.terms.batch)
            if self.on and self.terms
            else exchange
        )

    def promise(self) -> str:
        assert self.terms
        rate, noise = self.mechanism
        return (
            f"Privacy  epsilon {self._visits.config.epsilon:g} and delta {self.terms.delta:g} for each "
            f"{self.terms.unit}. A step draws {self.terms.batch:,.0f} of {self.terms.units:,} in the mean "
            f"({rate:.2%}), with noise of {noise:g} times the clip"
        )

    def spent(self, *, tight: bool = True) -> dict[str, Any] | None:
        """Not collective. Between sites, only the first rank has the ledger. A checkpoint need not be `tight`."""
        if not (self.on and self.terms):
            return None
        delta, mechanism = self.terms.delta, self.mechanism
        steps = self._steps_spent()
        all_steps = self._ledger.steps() if self._ledger else steps
        own = min(epsilon_of(steps, delta, tight=tight), self._budget)
        total = own if all_steps == steps else epsilon_of(all_steps, delta, tight=tight)
        return {
            "epsilon": _rounded_up(own),
            "delta": delta,
            "unit": self.terms.unit,
            "budget": self._budget,
            "total_epsilon": _rounded_up(total) if math.isfinite(total) else None,
            "sample_rate": mechanism.rate,
            "noise_multiplier": mechanism.noise,
            "clip_norm": self._norm,
        }

    def state_dict(self) -> dict[str, Any] | None:
        return {"noise": self._noise, "jobs": self._jobs} if self.on else None

    def load_state_dict(self, saved: dict[str, Any] | None, config: DecaConfig, steps: int) -> None:
        if steps:
            require_kept_privacy(began=saved is not None, now=config.private)
        if saved:
            self._noise, self._jobs, self._allowed, self._checked = saved["noise"], saved["jobs"], 0, False

    @property
    def _budget(self) -> float:
        return float(self._visits.config.epsilon or 0)

    @property
    def _norm(self) -> float:
        return self._visits.config.clip_norm or CLIP_NORM

    def _share(self, clients: int) -> float:
        return share_of(self.mechanism.noise * self._norm, clients)

    def _steps_spent(self) -> Counter[Mechanism]:
        """In one launch, nothing is left of a step that is taken again."""
        return (
            self._ledger.steps(self._jobs) if self._ledger else Counter({self.mechanism: self._visits.steps})
        )

    @property
    def _left(self) -> int:
        return max(1, (self._visits.config.total_steps or 0) - self._visits.steps)

    def _epsilon_after(self, steps: int) -> float:
        assert self.terms
        return epsilon_of(self._steps_spent() + Counter({self.mechanism: steps}), self.terms.delta)

    def _room(self) -> int:
        """Steps that fit the budget: with the reserve, or just to the run's end. Else 0."""
        reserved = with_reserve(self._visits.config.total_steps or 0)
        counts = max(self._left, reserved - self._steps_spent().total()), self._left
        return next((count for count in counts if self._epsilon_after(count) <= self._budget), 0)

    def _refuse(self) -> NoReturn:
        how = "make a new job with `deca-ds job make --from`" if self._ledger else "resume"
        raise ConfigError(
            f"the privacy budget would be exceeded: this job has spent epsilon {self._epsilon_after(0):.2f} of "
            f"{self._budget:g} in {self._steps_spent().total():,} steps, failed and repeated ones included, and needs "
            f"{self._left:,} more. To go on, {how} with --epsilon "
            f"{math.ceil(self._epsilon_after(self._left) * 10.5) / 10:g} or more"
        )


def _note_whole(book: Book, name: str, gradient: Tensor) -> None:
    book.note_whole(name, gradient.to_dense()[None].clone())


def _rounded_up(epsilon: float) -> float:
    return math.ceil(epsilon * 1000) / 1000
