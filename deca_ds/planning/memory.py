"""One rank's memory, part by part, at each moment that may be its peak."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch

from deca_ds.algorithm.blocks import Block
from deca_ds.algorithm.schedule import Schedule
from deca_ds.algorithm.topology import Topology
from deca_ds.config import DecaConfig
from deca_ds.exchange.mixer import chunk_size
from deca_ds.fast import int8
from deca_ds.fast.cache import DEFAULT_SHARE
from deca_ds.fast.head import MOST_LOGITS
from deca_ds.planning.activations import Activations
from deca_ds.planning.anatomy import Anatomy
from deca_ds.planning.machine import Machine
from deca_ds.planning.moments import (
    ACTIVATIONS,
    ADAPTERS,
    CACHE,
    CHECKPOINT,
    GATHERED,
    GOSSIP,
    GRADIENT,
    LARGE,
    LOGITS,
    PARTS,
    RUNTIME,
    STATE,
    WEIGHTS,
    Moment,
    Stage,
    with_heap,
)
from deca_ds.planning.ranks import Gathered, Ranks
from deca_ds.planning.traffic import payload
from deca_ds.planning.workload import Load
from deca_ds.sharding.state import Buffers, state_bytes
from deca_ds.training.config import RunConfig

_MOST_SAVES = 10_000


@dataclass(frozen=True)
class Footprint:
    run: RunConfig
    optimizer: DecaConfig
    buffers: Buffers
    machine: Machine
    anatomy: Anatomy
    ranks: Ranks
    topology: Topology
    blocks: list[Block]
    schedule: Schedule
    load: Load

    @cached_property
    def stages(self) -> list[Stage]:
        """In the order of the run, which needs no third round to show all that the first leaves behind."""
        last = self.schedule.at((self.schedule.total_steps or 1) - 1)
        blocks = [Stage(list(self._in_step(i)), self._small(self.blocks[i])) for i in self.load.shares]
        scoring, *saving = (Stage([moment], self._small(None)) for moment in self._outside_steps())
        return [scoring, *blocks * min(2, last.round + 1), *saving, scoring]

    @cached_property
    def peak(self) -> Moment:
        tensors = (moment for stage in self.stages for moment in stage.moments)
        moments = tensors if self._on_gpu else with_heap(self.stages)
        when, parts = max(moments, key=lambda moment: moment.parts.total())
        parts = parts + Counter({RUNTIME: self.machine.runtime + self._threads * self.machine.per_client})
        return Moment(when, Counter({name: int(parts[name]) for name in PARTS}))

    @property
    def margin(self) -> int:
        """On a CPU, what a checkpoint adds if the clock makes it fall at the peak."""
        if self._on_gpu or self.run.save_every is not None:
            return 0
        return self._threads * (
            max(self._checkpoint(index, 2) for index in self.load.shares) + self._cache(1)
        )

    @property
    def host(self) -> int:
        """Beside a GPU, what the client's first rank takes of the host at most: it saves the whole model."""
        state = max(self._state(self.blocks[index]) for index in self.load.shares)
        offloaded = state * self.ranks.offloads_state + self._own_weights * self.ranks.offloads_weights
        return offloaded + max(self._whole_weights, state)

    @property
    def over_nccl(self) -> bool:
        apart = self.machine.gpus is None or self.machine.gpus >= self.run.clients * self.ranks.count
        return self._on_gpu and apart and self.run.transport == "torch" and not self.run.site

    @property
    def _on_gpu(self) -> bool:
        return self.machine.kind == "cuda"

    @property
    def _whole_weights(self) -> int:
        return self.anatomy.size(self.anatomy.shapes) * self.anatomy.itemsize

    @cached_property
    def _own_weights(self) -> int:
        return self.ranks.held(self.anatomy.shapes) * self.anatomy.itemsize

    @cached_property
    def _traced(self) -> Activations:
        return self.anatomy.activations(self.load.heaviest)

    @cached_property
    def _threads(self) -> int:
        """Clients in this process."""
        return self.run.clients if self.run.transport == "local" else 1

    @cached_property
    def _adapters(self) -> int:
        """Every rank has the whole factors, and its share of the state."""
        factors, on_device = self.anatomy.factors, not (self._on_gpu and self.ranks.offloads_state)
        return factors.size * self.anatomy.itemsize + self._state(factors) * on_device

    @cached_property
    def _rounded_copy(self) -> int:
        """A CPU keeps the layers in 8 bits too."""
        anatomy, asked = self.anatomy, self.run.frozen_int8
        kept = not self._on_gpu and anatomy.itemsize == 4 and self.ranks.sharding == "whole"
        pays = anatomy.adapted and int8.pays(torch.device("cpu"), torch.float32, anatomy.model.config)
        on = kept and (pays if asked is None else asked)
        return anatomy.size([name for name, layer in anatomy.layer_of.items() if layer]) if on else 0

    def _resident(self, own: Counter[str]) -> Counter[str]:
        """Add what lasts for the whole run to what each client of the process holds now."""
        own = own + Counter({ADAPTERS: self._adapters})
        parts = Counter({name: size * self._threads for name, size in own.items()})
        parts[WEIGHTS] += self._own_weights * (not self._on_gpu or not self.ranks.offloads_weights)
        parts[WEIGHTS] += self._rounded_copy * self._threads
        return parts

    def _in_step(self, index: int) -> Iterator[Moment]:
        anatomy, traced, block, scale = (
            self.anatomy,
            self._traced,
            self.blocks[index],
            self.load.shares[index],
        )
        names, itemsize = set(block.names), anatomy.itemsize
        active = {layer for name in names if (layer := anatomy.layer_of[name])}
        # Backward goes down to the lowest adapter.
        lowest = min(anatomy.depth[name] for name in (*names, *anatomy.adapted))
        gathered = self._gathered({*names, *anatomy.adapted})
        lasting = Counter({GOSSIP: self._gossip(block), CACHE: self._cache(lowest)})
        if not (self._on_gpu and self.ranks.offloads_state):
            lasting[STATE] = self._state(block)
        if not self._on_gpu and index in self._saved_in:
            lasting[CHECKPOINT] = self._checkpoint(index, self._saved_in[index]) + lasting[CACHE]
        if self._threads > 1:
            # A simulated client has its own copy of whatever it does not share with the others.
            lasting[WEIGHTS] = (
                anatomy.size(names if self.optimizer.closing_average else anatomy.trainable) * itemsize
            )

        # Autograd makes the gradient of a whole parameter, also where the block has only some of its rows.
        gradient = anatomy.size(names) * itemsize
        of_head = anatomy.sizes[anatomy.head] * itemsize * (anatomy.head in names)
        kept, in_backward = traced.kept(active, lowest, self.run.activation_checkpointing)
        moments = {
            "as forward starts": {GATHERED: gathered.forward_start},
            "as forward ends": {GATHERED: gathered.forward_end, ACTIVATIONS: int(scale * kept)},
            "at the loss": {
                GATHERED: gathered.backward_start,
                ACTIVATIONS: int(scale * kept),
                LOGITS: self._logits(int(scale * traced.predictions)),
            },
            "as backward starts": {
                GATHERED: gathered.backward_start,
                GRADIENT: of_head,
                ACTIVATIONS: int(scale * in_backward),
            },
            "as backward ends": {
                GATHERED: gathered.backward_end,
                # A tied embedding gets one gradient as the head, and another as the input.
                GRADIENT: gradient + of_head * anatomy.tied,
                ADAPTERS: anatomy.factors.size * itemsize,
                ACTIVATIONS: int(scale * traced.working * (1 + bool(active))),
            },
            "as the gradient is reduced": {
                GRADIENT: gradient + self.ranks.reducing(block, itemsize, self._on_gpu),
                ADAPTERS: 2 * anatomy.factors.size * itemsize,  # their gradients, and those in one piece
            },
        }
        if self.optimizer.private:
            # The block's layers keep their inputs and get gradients as large, and the head its probabilities.
            booked = (
                2 * len(active) * traced.working
                + (of_head > 0) * traced.predictions * anatomy.vocabulary * 2 * itemsize
            )
            thin = anatomy.factors.size * itemsize * self.run.batch_size
            moments["as backward starts"][ACTIVATIONS] += booked * (of_head > 0)
            moments["as the units are clipped"] = {
                GRADIENT: 4 * anatomy.size(names)
                + 4 * of_head // itemsize
                + self.ranks.reducing(block, 4, self._on_gpu),
                ADAPTERS: thin + 8 * anatomy.factors.size,
                ACTIVATIONS: booked,
            }
        for when, parts in moments.items():
            yield Moment(f"{when}, in block {block.name}", self._resident(lasting + Counter(parts)))

    def _outside_steps(self) -> Iterator[Moment]:
        traced, rows = self._traced, self.load.evaluated_rows
        scoring = {
            GATHERED: self._gathered([self.anatomy.head]).forward_start,
            ACTIVATIONS: traced.working * rows // traced.rows,
            LOGITS: self._logits(rows),
        }
        yield Moment("in evaluation", self._resident(Counter(scoring)))
        if not self._on_gpu and self.ranks.sharding != "whole" and self.ranks.count > 1:
            yield Moment("as the model is saved", self._resident(Counter({GATHERED: self._whole_weights})))

    def _small(self, block: Block | None) -> dict[str, int]:
        anatomy, traced = self.anatomy, self._traced

        def of_weights(names: Collection[str]) -> int:
            return sum(size for name in names if (size := anatomy.sizes[name] * anatomy.itemsize) < LARGE)

        # ZeRO-3 receives each layer in a buffer of its own, and copies the weights out of it.
        small = {GATHERED: of_weights(anatomy.shapes) * (1 + (self.ranks.sharding == "zero3"))}
        if block and 4 * block.size >= LARGE:
            small[GRADIENT] = of_weights(block.names) * self._threads
        if block and 4 * self.ranks.share(block) >= LARGE:
            small |= {STATE: 0, CHECKPOINT: 0}
        if traced.boundary >= LARGE:
            small[ACTIVATIONS] = 0
        return small if traced.fast else small | {LOGITS: 0}

    def _gathered(self, names: Collection[str]) -> Gathered:
        return Gathered(*(size * self.anatomy.itemsize for size in self.ranks.gathered(self.anatomy, names)))

    def _state(self, block: Block) -> int:
        return self.ranks.share(block) * state_bytes(self.buffers, self.anatomy.itemsize)

    @cached_property
    def _saved_in(self) -> dict[int, int]:
        """Blocks in whose visit `save_every` puts a checkpoint, and the visits since the one before."""
        every, at = self.run.save_every, self.schedule.at
        steps = range(every, self.schedule.total_steps or 0, every)[:_MOST_SAVES] if every else ()
        return {at(s).block: at(s).visit - at(s - (every or 0)).visit + 1 for s in steps if at(s).inner}

    def _checkpoint(self, index: int, visits: int) -> int:
        """The state but for its gradient, and the weights that have changed. They are written during a step."""
        block, recent = self.blocks[index], (self.blocks[: index + 1][::-1] + self.blocks[:index:-1])[:visits]
        changed = self.anatomy.size({name for other in recent for name in other.names})
        return (
            sum(self._state(part) - 4 * self.ranks.share(part) for part in (block, self.anatomy.factors))
            + changed * self.anatomy.itemsize // self.ranks.count
        )

    def _gossip(self, block: Block) -> int:
        """Two posts are in flight, each with a chunk from every neighbour. Coding works on two more in fp32."""
        share, compression = (
            self.ranks.share(block) + self.ranks.share(self.anatomy.factors),
            self.optimizer.compression,
        )
        packed = 0
        if self.optimizer.gradient_rank:
            return 0  # a few numbers for each row
        if self.optimizer.stagger:
            # A step's elements are copied out with their start and residual, and get a pull of their own.
            share //= self.optimizer.gossip_every
            packed = 16 * share
        itemsize = self.anatomy.itemsize if self.over_nccl and self.optimizer.signal == "exact" else 4
        flying = min(share, 2 * chunk_size(self.topology, self.over_nccl))
        return (
            packed
            + self.topology.max_degree * payload(flying, compression, itemsize)
            + 8 * flying * (compression != "none")
        )

    def _logits(self, rows: int) -> int:
        count, itemsize = rows * self.anatomy.vocabulary, self.anatomy.itemsize
        if not self._traced.fast:
            return count * 8  # two gradients in fp32, beside the log-probabilities that the loss keeps
        return min(count, MOST_LOGITS[self.machine.kind]) * itemsize * (2 if self._on_gpu else 1)

    def _cache(self, lowest: int) -> int:
        """It fills only once a layer is frozen below the block."""
        if not self._traced.fast or not lowest:
            return 0
        wanted = self.load.cached_tokens * self._traced.boundary // self._traced.rows
        budget = self.run.cache_bytes
        return min(wanted, self.machine.memory() // DEFAULT_SHARE if budget is None else budget)
