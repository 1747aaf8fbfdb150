"""Estimates the step time of large models on many clients, by the formula in docs/network.md.

    python -m benchmarks.step_time [--topology torus] [--tflops 150]

Graphs, chunks, message sizes and presets come from the package. Nothing is measured.
"""

import argparse
import math
from typing import NamedTuple, get_args

from deca_ds.algorithm.schedule import INNER_STEPS, Position
from deca_ds.algorithm.topology import Topology, build_topology
from deca_ds.config import Compression, DecaConfig, GraphName
from deca_ds.gossip.mixer import chunk_size
from deca_ds.gossip.network import due_at
from deca_ds.planning.traffic import payload


class Job(NamedTuple):
    parameters: float
    block: int  # two layers
    gpus: int  # of a client
    tokens: int  # of a client's step


JOBS = {"8B": Job(8.03e9, 2 * 218_112_000, 1, 16_384), "70B": Job(70.6e9, 2 * 855_654_400, 8, 32_768)}
LINKS = {"100 Mbit/s": (1e8, 0.05), "1 Gbit/s": (1e9, 0.01), "100 Gbit/s": (1e11, 2e-5)}  # and round trip
CLIENTS = (8, 64, 1024)
PRESETS = ("paper", "default", "wan")


def compute_seconds(job: Job, tflops: float) -> float:
    return (3 * job.parameters + 2 * job.block) * job.tokens / (job.gpus * tflops * 1e12)


def network_seconds(job: Job, link: tuple[float, float], topology: Topology, config: DecaConfig) -> float:
    rate, round_trip = link
    clients = range(topology.clients)

    def exchange(elements: int, compression: Compression, copies: int, hops: int, itemsize: int = 4) -> float:
        chunks = math.ceil(elements / job.gpus / chunk_size(topology))
        sending = copies * 8 * payload(elements, compression, itemsize) / rate
        return max(sending, chunks * round_trip / 2) + (hops - 1) * sending / chunks + hops * round_trip

    def depth(client: int) -> int:
        hops = 0
        while (parent := topology.parent(client)) is not None:
            client, hops = parent, hops + 1
        return hops

    visit = [Position(0, 0, 0, inner, INNER_STEPS) for inner in range(INNER_STEPS)]
    tracks, gossips = map(
        sum, zip(*(due_at(position, config, topology.clients) for position in visit), strict=True)
    )
    share = job.block // config.gossip_every if config.stagger else job.block
    degree = max(len(topology.targets(i, 0)) for i in clients)
    seconds = gossips * exchange(share, config.compression, degree, 1)
    seconds += tracks * exchange(share, config.compression, degree, 1, itemsize=2)  # gradients, in bf16
    if config.closing_average:
        children = max(len(topology.children(i)) for i in clients)
        seconds += 2 * exchange(job.block, config.closing_compression, children, max(map(depth, clients)))
    return seconds / INNER_STEPS


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--topology", default="ring", choices=get_args(GraphName))
    parser.add_argument("--tflops", type=float, default=150, help="What one GPU sustains.")
    args = parser.parse_args()
    graphs = [build_topology(args.topology, clients) for clients in CLIENTS]
    print(
        f"Seconds a step with {' / '.join(f'{clients:,}' for clients in CLIENTS)} clients, on a {args.topology}:\n"
    )
    print(f"| model | link | compute alone | {' | '.join(f'`{preset}`' for preset in PRESETS)} |")
    print("|---" * (3 + len(PRESETS)) + "|")
    for model, job in JOBS.items():
        compute = compute_seconds(job, args.tflops)
        for name, link in LINKS.items():
            cells = []
            for config in (DecaConfig.parse({"preset": preset}) for preset in PRESETS):
                steps = [compute + network_seconds(job, link, graph, config) for graph in graphs]
                cells.append(" / ".join(f"{step:,.0f}" if step >= 100 else f"{step:.1f}" for step in steps))
            print(f"| {model} | {name} | {compute:.1f} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
