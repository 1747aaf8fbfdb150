"""Takes the decisions that `train` would take, with the same code, and adds up what they cost."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from deca_ds.algorithm.blocks import Block, plan_blocks
from deca_ds.algorithm.schedule import Schedule
from deca_ds.algorithm.topology import Topology, among, build_topology
from deca_ds.config import DecaConfig
from deca_ds.errors import ConfigError
from deca_ds.optimizer.elastic import Elastic
from deca_ds.optimizer.membership import Membership
from deca_ds.planning.anatomy import Anatomy
from deca_ds.planning.machine import Machine
from deca_ds.planning.memory import Footprint
from deca_ds.planning.ranks import Ranks
from deca_ds.planning.traffic import Traffic, count_traffic, has_header
from deca_ds.planning.workload import LongestData, RealData
from deca_ds.privacy.terms import Terms
from deca_ds.rules import Rule, named_rule
from deca_ds.sharding.capacity import capacity_beside
from deca_ds.sharding.state import Buffers
from deca_ds.sites.job import read_site
from deca_ds.training import defaults, zero_config
from deca_ds.training.config import RunConfig, TrainConfig, of_client
from deca_ds.training.pretrained import open_config


class Group(NamedTuple):
    """Clients that shard alike."""

    clients: list[int]
    footprint: Footprint


@dataclass(frozen=True)
class Plan:
    run: RunConfig
    optimizer: DecaConfig
    rule: Rule
    machine: Machine
    data: RealData | LongestData
    blocks: list[Block]
    schedule: Schedule
    steps: int
    topology: Topology
    groups: list[Group]
    #: For a site, the names of all that it knows of, and its own place. The others are taken to be like it.
    sites: list[str]
    own: int
    terms: Terms | None

    @cached_property
    def ranks(self) -> list[Ranks]:
        """Of each client."""
        found = {client: footprint.ranks for clients, footprint in self.groups for client in clients}
        return [found[client] for client in sorted(found)]

    @cached_property
    def traffic(self) -> Traffic:
        layouts = [ranks.layout for ranks in self.ranks] * (len(self.sites) or 1)
        anatomy, every = self.groups[0].footprint.anatomy, self.run.eval_every
        evaluations = math.ceil(self.steps / every) if every else 0
        return count_traffic(
            self.rule,
            self.blocks,
            self.schedule,
            self.topology,
            layouts,
            anatomy.itemsize,
            anatomy.adapted,
            evaluations,
            bool(self.sites),
            self.groups[0].footprint.over_nccl,
        )

    @property
    def agrees_on_a_scale(self) -> bool:
        """Whether a small sum comes before each step's."""
        return has_header(self.rule, self.topology, bool(self.sites))

    def batch(self, client: int) -> float:
        """Its examples in a mean step."""
        if self.terms and isinstance(self.data, RealData):
            return self.terms.rate * len(self.data.training[client])
        run = next(footprint.run for clients, footprint in self.groups if client in clients)
        return run.batch_size * run.gradient_accumulation_steps * self.ranks[client].count

    @property
    def sent_bytes(self) -> int:
        """By the clients of this launch."""
        return self.traffic.by_client[self.own] if self.sites else self.traffic.total

    @property
    def peak(self) -> int:
        """Of the worst rank, the runtime included."""
        return max(footprint.peak.parts.total() for _, footprint in self.groups)

    @property
    def sharers(self) -> int:
        """Processes on the fullest device."""
        if self.machine.gpus is None or self.run.transport == "local":
            return 1
        return math.ceil(sum(ranks.count for ranks in self.ranks) / self.machine.gpus)

    @property
    def needed(self) -> int:
        return (self.peak + max(footprint.margin for _, footprint in self.groups)) * self.sharers

    @property
    def fits(self) -> bool:
        return self.needed <= self.machine.memory()


class Planner:
    """Opens the model and the data once, for plans that differ in how they use memory."""

    def __init__(self, config: TrainConfig, gpu_memory: int | None, with_data: bool) -> None:
        data = RealData.open(config) if with_data else None
        self._model_config = open_config(config.run.model)
        text = self._model_config.get_text_config()
        self._hidden_size: int = text.hidden_size
        self._data = data or LongestData.of(config, getattr(text, "max_position_embeddings", None))
        self._machine = Machine.with_gpus_of(gpu_memory) if gpu_memory else Machine.here()
        self._anatomies: dict[object, Anatomy] = {}

    def plan(self, given: TrainConfig) -> Plan:
        machine, clients = self._machine, given.run.clients
        sites, own, topology = _graph(given)
        threads = given.run.transport == "local"
        counts = given.run.sizes or [1 if threads else machine.default_shards(clients)] * clients
        members = defaultdict(list)
        for client, count in enumerate(counts):
            members[count, of_client(given.run.sharding, client)].append(client)
        # DeepSpeed's file may fix a client's whole batch, and so give each size of client its own micro-batch.
        configs = {
            count: defaults.fit_settings(given, self._hidden_size, machine.native_bfloat16, count)
            for count in set(counts)
        }
        config = configs[counts[0]]
        settings = defaults.optimizer_settings(config)
        optimizer, anatomy = DecaConfig.parse(settings), self._anatomy(config.run, config.optimizer)

        def ranks_of(count: int, sharding: str) -> Ranks:
            if sharding == "fsdp2":
                return Ranks(count, "fsdp2")
            memory = machine.memory() if machine.kind == "cuda" else None
            run = defaults.fit_streaming(config, self._model_config, memory, count).run
            zero = zero_config.engine_config(given.deepspeed, run, settings, count, self._hidden_size)
            return Ranks.under_zero(count, zero.get("zero_optimization", {}))

        kinds = [(ranks_of(*kind), alike) for kind, alike in members.items()]
        rule = named_rule(optimizer, topology.clients)
        buffers = (Elastic if config.run.site else Membership).buffers(rule)
        capacity = min(self._capacity(anatomy, ranks, buffers) for ranks, _ in kinds)
        blocks = plan_blocks(anatomy.model, anatomy.trainable, optimizer, capacity)
        batches = [n * configs[n].run.batch_size * configs[n].run.gradient_accumulation_steps for n in counts]
        sizes = self._examples(config)
        if config.epsilon and sites:  # its terms follow from all sites' rows
            sizes, batches = sizes * len(sites), batches * len(sites)
        terms = Terms.fit(optimizer, sum(sizes), config.unit or "") if config.epsilon and sum(sizes) else None
        steps = defaults.run_length(config, len(blocks), sizes, batches)
        every = defaults.eval_every(config, steps, sizes, batches) if sum(sizes) else 0
        config = replace(config, run=config.run.model_copy(update={"eval_every": every}))
        optimizer = optimizer.model_copy(update={"total_steps": steps})
        blocks = plan_blocks(anatomy.model, anatomy.trainable, optimizer, capacity)
        schedule = Schedule.fit(len(blocks), optimizer.inner_steps, steps)
        groups = []
        for ranks, alike in kinds:
            run = configs[ranks.count].run
            load = self._data.load(run, alike, ranks.count, schedule, bool(config.epsilon))
            groups.append(
                Group(
                    alike,
                    Footprint(
                        run, optimizer, buffers, machine, anatomy, ranks, topology, blocks, schedule, load
                    ),
                )
            )
        return Plan(
            config.run,
            optimizer,
            rule,
            machine,
            self._data,
            blocks,
            schedule,
            steps,
            topology,
            groups,
            sites,
            own,
            terms,
        )

    def under(self, config: TrainConfig, preset: str) -> Plan | None:
        """With another preset, if the settings allow it."""
        given = {name: value for name, value in config.given.items() if name in DecaConfig.model_fields}
        try:
            optimizer = DecaConfig.parse(given | {"preset": preset, "topology": config.run.topology})
            return self.plan(replace(config, optimizer=optimizer))
        except ConfigError:
            return None

    def _anatomy(self, run: RunConfig, optimizer: DecaConfig) -> Anatomy:
        if (key := (run.dtype, optimizer.rank, optimizer.adapter_depth)) not in self._anatomies:
            self._anatomies[key] = Anatomy(self._model_config, run, optimizer, self._machine.kind == "cuda")
        return self._anatomies[key]

    def _capacity(self, anatomy: Anatomy, ranks: Ranks, buffers: Buffers) -> int:
        apart = ranks.offloads_state and self._machine.kind == "cuda"
        streamed = ranks.offloads_weights and self._machine.kind == "cuda"
        weights = 0 if apart or streamed else ranks.held(anatomy.shapes) * anatomy.itemsize
        memory = self._machine.memory(ranks.count, host=apart)
        return capacity_beside(weights, memory, ranks.count, anatomy.itemsize, buffers, bool(anatomy.adapted))

    def _examples(self, config: TrainConfig) -> list[int]:
        if isinstance(self._data, RealData):
            return self._data.units if config.epsilon else list(map(len, self._data.training))
        if config.run.passes or config.run.dirichlet:
            raise ConfigError("'passes' and 'dirichlet' speak of data; give --data, or drop them")
        return [0]


def _graph(config: TrainConfig) -> tuple[list[str], int, Topology]:
    """Without a job, a site knows only its own links."""
    run, job = config.run, config.job
    if not run.site:
        return [], 0, build_topology(run.topology, run.clients, run.seed)
    site = read_site(run.site, job)
    names = (
        [other.name for other in job.sites]
        if job
        else [site.name, *(other.name for other in site.neighbours)]
    )
    edges = job.edges if job else [(0, other) for other in range(1, len(names))]
    return names, names.index(site.name), among(list(range(len(names))), edges)
