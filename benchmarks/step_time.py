"""Milliseconds that the optimizer's step takes under `exact` and under `tracking`, with no forward or backward pass.

    python -m benchmarks.step_time --link gloo
    python -m benchmarks.step_time --link threads --delay 50
    python -m benchmarks.step_time --link sites --delay 50 --clients 4 16

`gloo` and `sites` are processes on loopback. `--delay` holds up every message between threads, or every byte between
sites, for so many milliseconds.
"""

import argparse
import multiprocessing
import os
import socket
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import networkx as nx
import torch

import deca_ds
from benchmarks.loopback_sites import Wires, write_sites
from deca_ds.algorithm.topology import build_topology
from deca_ds.transport.background import Later
from deca_ds.transport.base import Peer, Pending, Stamp
from deca_ds.transport.in_process import Hub, InProcessTransport
from deca_ds.world import World, join, join_sites

RULES = ("exact", "tracking")


class Delayed(InProcessTransport):
    def __init__(self, hub: Hub, client: int, seconds: float) -> None:
        super().__init__(hub, client, timeout=600)
        self._seconds, self._wire = seconds, ThreadPoolExecutor(1)

    def post(self, stamp: Stamp, sends: Mapping[Peer, Any], receives: Mapping[Peer, Any]) -> Pending:
        post, due = super().post, time.monotonic() + self._seconds
        copies = {peer: tensor.clone() for peer, tensor in sends.items()}
        self._wire.submit(lambda: (time.sleep(max(0, due - time.monotonic())), post(stamp, copies, {})))
        return Later(post(stamp, {}, receives).wait)


def step_seconds(world: World, rule: str, args: argparse.Namespace) -> float:
    """In the middle of a visit, so without its end."""
    model = torch.nn.ParameterList([torch.zeros(args.elements, dtype=getattr(torch, args.dtype))])
    graph = {} if world.site else {"topology": args.topology}
    length = {"inner_steps": args.steps + 3, "total_steps": args.steps + 3}
    optimizer = deca_ds.DECA(model, world=world, signal=rule, epsilon="off", **graph, **length)
    gradient, moments = torch.randn(args.elements).to(model[0]), []
    for _ in range(args.steps + 3):
        model[0].grad = gradient
        optimizer.step()
        moments.append(time.perf_counter())
    return (moments[-2] - moments[1]) / args.steps


def in_process(client: int, clients: int, meeting: Any, rule: str, args: argparse.Namespace) -> float:
    if args.link == "sites":
        return step_seconds(join_sites(meeting[client]), rule, args)
    variables = {"RANK": client, "WORLD_SIZE": clients, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": meeting}
    os.environ.update({name: str(value) for name, value in variables.items()})
    world = join(clients)
    seconds = step_seconds(world, rule, args)
    world.gather(None)
    return seconds


def measure(clients: int, rule: str, args: argparse.Namespace) -> float:
    if args.link == "threads":
        hub = Hub(clients)
        worlds = [
            World(Delayed(hub, client, args.delay / 1e3), torch.device("cpu")) for client in range(clients)
        ]
        with ThreadPoolExecutor(clients) as threads:
            return max(threads.map(lambda world: step_seconds(world, rule, args), worlds))
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("forkserver").Pool(clients) as pool,
    ):
        if args.link == "sites":
            topology = build_topology(args.topology, clients)
            graph = nx.Graph({client: topology.neighbours(client) for client in range(clients)})
            meeting: Any = write_sites(
                Path(folder), graph, wires=Wires(args.delay / 1e3) if args.delay else None
            )
        else:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                meeting = probe.getsockname()[1]
        jobs = [(client, clients, meeting, rule, args) for client in range(clients)]
        return max(pool.starmap(in_process, jobs, chunksize=1))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--link", choices=["gloo", "sites", "threads"], default="gloo")
    parser.add_argument("--delay", type=float, default=0, help="Milliseconds in each direction.")
    parser.add_argument("--clients", type=int, nargs="+", default=[4, 16, 64])
    parser.add_argument("--topology", default="ring")
    parser.add_argument("--elements", type=int, default=396_544, help="Default: two layers of pythia-14m.")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument(
        "--rounds", type=int, default=3, help="The rules take turns, and the fastest round counts."
    )
    args = parser.parse_args()
    if args.delay and args.link == "gloo":
        parser.error("--delay needs --link threads or sites")
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    multiprocessing.set_forkserver_preload(["deca_ds.optimizer.deca", "torch._dynamo"])
    print("| clients | exact, ms | tracking, ms | ratio |\n|---|---|---|---|")
    for clients in args.clients:
        rounds = [[measure(clients, rule, args) for rule in RULES] for _ in range(args.rounds)]
        exact, tracking = map(min, zip(*rounds, strict=True))
        print(
            f"| {clients} | {exact * 1e3:.1f} | {tracking * 1e3:.1f} | {exact / tracking:.2f} |", flush=True
        )


if __name__ == "__main__":
    main()
