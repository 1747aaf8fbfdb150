"""Speed and traffic of `wan` between four sites on slow links, with SmolLM2-135M's shape. Run as root:

    python -m benchmarks.slow_link

Each site is a host in a network namespace. Two cores cannot compute for four sites, so a batch has two tokens, and
each layer then waits as for a GPU. The optimizer, its code and the links are all real.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import networkx as nx
import psutil

from benchmarks.hosts import INTERFACE, switched_hosts
from benchmarks.loopback_sites import Wires
from deca_ds.sites.config import SITE_FILE, create_site

SITES, BLOCKS, PORT = 4, 16, 7400
GRAPHS = {"complete": nx.complete_graph, "ring": nx.cycle_graph}


def paced(model: Any, seconds: float) -> None:
    """Each layer takes so long, forward and backward, unless the processor needs more."""
    began = [0.0]

    def begin(*_: Any) -> None:
        began[0] = time.perf_counter()

    def end(*_: Any) -> None:
        time.sleep(max(0, began[0] + seconds - time.perf_counter()))
        begin()

    def after(_: Any, __: Any, output: Any) -> None:
        end()
        if output.requires_grad:
            output.register_hook(end)

    for layer in model.model.layers:
        layer.register_forward_pre_hook(begin)
        layer.register_forward_hook(after)


def train(world: Any, preset: str, inner_steps: int, layer_seconds: float) -> dict[str, float]:
    """One round. `step` is the mean, and `usual` that of each block's median step."""
    import torch

    import deca_ds
    from benchmarks.speed import models

    model = models.build("smollm2-135m", False, torch.float32, torch.device("cpu"), "eager")
    paced(model, layer_seconds)
    steps = BLOCKS * inner_steps
    settings = {"inner_steps": inner_steps, "layers_per_block": 2, "total_steps": steps, "lr": 1e-5}
    optimizer = deca_ds.DECA(model, world=world, preset=preset, epsilon="off", overlap=True, **settings)
    batches = torch.randint(49152, (steps, 1, 2), generator=torch.Generator().manual_seed(world.client))
    optimizer.meet()
    before, times = psutil.net_io_counters(pernic=True)[INTERFACE].bytes_sent, [time.perf_counter()]
    for batch in batches:
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        times.append(time.perf_counter())
    optimizer.settle()
    sent = psutil.net_io_counters(pernic=True)[INTERFACE].bytes_sent - before
    visits = torch.tensor(times, dtype=torch.float64).diff().view(BLOCKS, -1).tolist()
    return {
        "step": (times[-1] - times[0]) / steps,
        "usual": sum(map(median, visits)) / BLOCKS,
        "sent": sent / steps,
    }


def on_host(args: argparse.Namespace) -> None:
    import torch

    from deca_ds.fast.allocator import keep_freed_memory
    from deca_ds.sites.job import read_site
    from deca_ds.sites.transport import SiteTransport
    from deca_ds.transport.lone import LoneTransport
    from deca_ds.world import World, join

    keep_freed_memory()
    site, device, layer_seconds = int(os.environ["RANK"]), torch.device("cpu"), args.step / 55
    launch, rows = join(SITES, timeout=600), {}
    # Sites do not run the paper's rule, so its bytes are those of gloo, on links without a limit.
    rows["`paper`"] = train(launch, "paper", 1, 0) | {"step": 0}
    launch.gather(None)
    alone = train(World(LoneTransport(device), device), "wan", 3, layer_seconds)
    rows["no exchange"] = {"step": alone["usual"], "sent": 0}
    subprocess.run(
        f"tc qdisc add dev {INTERFACE} root tbf rate {args.rate}mbit burst 64kb latency 200ms".split(),
        check=True,
    )
    own, wires = read_site(args.folder / f"site-{site}" / SITE_FILE), Wires(args.delay / 1e3)
    delayed = [
        other.model_copy(update={"address": wires.to(other.address, set())}) for other in own.neighbours
    ]
    transport = SiteTransport(
        own.model_copy(update={"neighbours": delayed}), LoneTransport(device), "127.0.0.1", device, 600
    )
    rows["`wan`"] = train(World(transport, device), "wan", args.inner_steps, layer_seconds)
    transport.close()
    everyone = list(launch.gather(rows).values())
    if not launch.is_leader:
        return
    step, sent = (
        {name: sum(each[name][key] for each in everyone) / SITES for name in rows} for key in ("step", "sent")
    )
    print(f"{SITES} sites, {args.graph}, {args.rate} Mbit/s, {args.delay} ms, visits of {args.inner_steps}\n")
    print(
        "| run | step, ms | speed | a site's kB in a step, on its interface | fewer than `paper` |\n"
        + "|---" * 5
        + "|"
    )
    for name in rows:
        speed = (
            [f"{step[name] * 1e3:,.0f}", f"{step['no exchange'] / step[name]:.0%}"]
            if step[name]
            else ["", ""]
        )
        size = (
            [f"{sent[name] / 1e3:,.0f}", f"{sent['`paper`'] / sent[name]:.0f}x"] if sent[name] else ["", ""]
        )
        print(f"| {' | '.join([name, *speed, *size])} |")


def write_sites(folder: Path, graph: nx.Graph) -> None:
    addresses = [f"198.51.100.{site + 1}:{PORT}" for site in graph]
    entries = [
        create_site(folder / f"site-{at}", f"site-{at}", x, x).model_dump() for at, x in enumerate(addresses)
    ]
    for site in graph:
        others = {"neighbours": graph[site], "further": nx.non_neighbors(graph, site)}
        content = {"name": f"site-{site}", "listen": addresses[site]}
        content |= {kind: [entries[other] for other in sites] for kind, sites in others.items()}
        (folder / f"site-{site}" / SITE_FILE).write_text(json.dumps(content))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--delay", type=int, default=50, help="Milliseconds in each direction.")
    parser.add_argument("--rate", type=int, default=100, help="Mbit/s out of each site.")
    parser.add_argument("--graph", choices=GRAPHS, default="complete")
    parser.add_argument("--step", type=float, default=1, help="About the seconds of a step's two passes.")
    parser.add_argument("--inner-steps", type=int, default=48)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.folder:
        on_host(args)
        return 0
    shared = {
        "WORLD_SIZE": str(SITES),
        "MASTER_ADDR": "198.51.100.1",
        "MASTER_PORT": "29500",
        "OMP_NUM_THREADS": "1",
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        switched_hosts([f"site{at}" for at in range(SITES)]) as hosts,
    ):
        write_sites(Path(folder), GRAPHS[args.graph](SITES))
        command = [sys.executable, "-m", "benchmarks.slow_link", *sys.argv[1:], "--folder", folder]
        ranks = [
            host.start(*command, env=os.environ | shared | {"RANK": str(at)}) for at, host in enumerate(hosts)
        ]
        return int(any([rank.wait() for rank in ranks]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
