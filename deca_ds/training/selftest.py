"""Checks that the devices and links of a launch compute what a single CPU would. Needs no model or data."""

import copy
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from deca_ds.algorithm.topology import Topology, build_topology
from deca_ds.errors import DecaError
from deca_ds.optimizer import DECA
from deca_ds.simulation import simulate
from deca_ds.transport import messages
from deca_ds.transport.base import Peer, Stamp
from deca_ds.world import World

_ELEMENTS = 2**21  # 8 MiB, past what any library buffers, so that a wrong order of transfers would hang
_WIDTH = 64


def collectives(world: World) -> str:
    total = torch.tensor([1.0, world.client], device=world.device)
    dist.all_reduce(total)
    _require(total, torch.tensor([1.0, world.client]) * world.shards, 0, "a sum over the client's ranks")
    return "a client's sums include its own ranks and no others"


def gossip(world: World) -> str:
    """On an undirected and a directed graph, each time beside a gather like ZeRO-3's."""
    wave = torch.linspace(-1, 1, _ELEMENTS, device=world.device)
    parts = [torch.empty_like(wave) for _ in range(world.shards)]
    for topology in (build_topology(name, world.clients) for name in ("ring", "one-peer-exponential")):
        world.transport.connect(_peers(world, topology.neighbours(world.client)))
        levels = torch.arange(world.clients, dtype=torch.float64) / world.clients
        values = wave + levels[world.client].item()
        for turn in range(topology.period + 1):
            pending = world.transport.background(partial(_mix, world, topology, turn, values))
            dist.all_gather(parts, wave)
            pending.wait()
            levels = torch.from_numpy(topology.matrix(turn)) @ levels
        with world.together():
            _require(values, wave + levels[world.client].item(), 1e-5, "gossip")
    return "ring and one-peer graphs follow their matrices"


def speed(world: World) -> str:
    if world.clients == 1:
        return "one client has no links"
    ring, values = build_topology("ring", world.clients), torch.zeros(_ELEMENTS, device=world.device)
    world.transport.connect(_peers(world, ring.neighbours(world.client)))
    start, before = time.perf_counter(), world.transport.sent_bytes
    for turn in range(4):
        _mix(world, ring, turn, values)
    values[0].item()  # waits for the GPU
    rates = world.gather((world.transport.sent_bytes - before) * 8e-6 / (time.perf_counter() - start))
    slowest = min(rates, key=rates.__getitem__)
    return f"the slowest rank, {messages.named([slowest])}, sends {rates[slowest]:,.0f} Mbit/s"


def training(world: World) -> str:
    torch.manual_seed(0)
    original = nn.Sequential(*(nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Tanh()) for _ in range(2)))
    model = copy.deepcopy(original).to(world.device)
    if world.shards > 1:
        mesh = init_device_mesh(world.device.type, (world.shards,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    result = _train(model, world)
    expected = world.gather(
        simulate(original, world.clients, _train)[0].tolist() if world.is_leader else None
    )
    _require(result, torch.tensor(expected[Peer(0, 0)]), 1e-4, "the trained model's output")
    return "DECA trains the model that a simulation on one CPU trains"


CHECKS: tuple[Callable[[World], str], ...] = (collectives, gossip, speed, training)


def _peers(world: World, clients: list[int]) -> list[Peer]:
    return [Peer(client, world.shard) for client in clients]


def _mix(world: World, topology: Topology, turn: int, values: Tensor) -> None:
    weights = topology.sources(world.client, turn)
    sends = dict.fromkeys(_peers(world, topology.targets(world.client, turn)), values)
    receives = {peer: torch.empty_like(values) for peer in _peers(world, list(weights))}
    world.transport.post(Stamp(0, 0, turn, 0), sends, receives).wait()
    values += sum(weights[peer.client] * (theirs - values) for peer, theirs in receives.items())


def _train(model: nn.Module, world: World) -> Tensor:
    # A large eps keeps Adam from turning the devices' different round-off into different signs.
    optimizer = DECA(model, world=world, lr=0.1, eps=0.01, inner_steps=3, layers_per_block=1)
    draws = torch.Generator().manual_seed(world.client)
    for _ in range(3 * len(optimizer.blocks)):
        inputs, targets = torch.randn(2, 8, _WIDTH, generator=draws).to(world.device)
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    optimizer.finish()
    with torch.no_grad():
        output: Tensor = model(torch.ones(_WIDTH, device=world.device))
    return output


def _require(got: Tensor, expected: Tensor, tolerance: float, what: str) -> None:
    error = (got.cpu() - expected.cpu()).abs().max().item()
    if not error <= tolerance:
        raise DecaError(
            f"{what} is wrong by {error:.3g}. If `--transport gloo` passes, suspect NCCL or MPI on this "
            "machine (try NCCL_DEBUG=INFO and NCCL_P2P_DISABLE=1)"
        )
