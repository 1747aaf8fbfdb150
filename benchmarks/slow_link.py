"""Speed and traffic of `paper` and `wan` between two hosts on a slow link with delay. Run as root:

    python -m benchmarks.slow_link

First each host trains alone. The link is then limited so that one block takes as long to cross it as one step
takes to compute, which makes `paper` wait about half of the time.
"""

import argparse
import os
import subprocess
import sys
import time
from typing import Any

import psutil

from benchmarks.hosts import ADDRESSES, INTERFACE, two_hosts

INNER_STEPS, BLOCKS, LENGTH = 48, 2, 128


def train(world: Any, preset: str, steps: int, args: argparse.Namespace) -> dict[str, float]:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    import deca_ds

    torch.manual_seed(0)
    shape = {"hidden_size": args.width, "intermediate_size": args.width * 8 // 3, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2 * BLOCKS, **shape))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".layers." in name)
    optimizer = deca_ds.DECA(model, world=world, preset=preset, inner_steps=INNER_STEPS, layers_per_block=2)
    deca_ds.fast_step(model, cache_bytes=0)
    optimizer.check_weights()
    batches = torch.randint(
        256, (steps, args.batch_size, LENGTH), generator=torch.Generator().manual_seed(world.client)
    )

    def counters() -> list[float]:
        on_interface = psutil.net_io_counters(pernic=True)[INTERFACE].bytes_sent
        return [time.perf_counter(), world.transport.sent_bytes, on_interface]

    world.gather(None)
    before = counters()
    for batch in batches:
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    optimizer.settle()
    seconds = time.perf_counter() - before[0]
    world.gather(None)  # so that the last bytes have left
    _, sent, counted = (after - start for after, start in zip(counters(), before, strict=True))
    times = {"step": seconds / steps, "waiting": optimizer.metrics()["wait_seconds"] / seconds}
    return times | {"sent": sent, "counted": counted, "block": optimizer.blocks[0].size}


def on_host(args: argparse.Namespace) -> None:
    from deca_ds.world import join, local_worlds

    world, steps = join(2, timeout=300), BLOCKS * INNER_STEPS

    def both(result: dict[str, float]) -> dict[str, float]:
        results = list(world.gather(result).values())
        return {key: (sum if key in ("sent", "counted") else max)(r[key] for r in results) for key in result}

    both(train(local_worlds(1)[0], "wan", 3, args))  # warms up
    rows = {"no gossip": both(train(local_worlds(1)[0], "wan", steps, args))}
    alone = rows["no gossip"]
    rate = round(alone["block"] * 32 / alone["step"])
    queue = f"tc qdisc add dev {INTERFACE} root tbf rate {rate}bit burst 64kb latency 200ms"
    subprocess.run(queue.split(), check=True)
    for preset in ("wan", "paper"):
        rows[f"`{preset}`"] = both(train(world, preset, steps, args))
    if not world.is_leader:
        return
    print(
        f"{steps} steps of {args.batch_size * LENGTH} tokens, blocks of {alone['block']:,} parameters, ",
        end="",
    )
    print(f"{rate / 1e6:.0f} Mbit/s, {args.delay} ms each way\n")
    print("| run | step, ms | speed | waiting | sent, MB | on the interfaces, MB | fewer bytes there |")
    print("|---" * 7 + "|")
    for name, row in rows.items():
        fewer = f"{rows['`paper`']['counted'] / row['counted']:.0f}x" if row["sent"] else ""
        print(
            f"| {name} | {row['step'] * 1e3:.0f} | {alone['step'] / row['step']:.0%} | {row['waiting']:.0%} "
            f"| {row['sent'] / 1e6:.2f} | {row['counted'] / 1e6:.2f} | {fewer} |"
        )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--delay", type=int, default=50, help="Milliseconds in each direction.")
    parser.add_argument("--width", type=int, default=192, help="Hidden size of the random-weight Llama.")
    parser.add_argument("--batch-size", type=int, default=24, help=f"Examples of {LENGTH} tokens.")
    args = parser.parse_args()
    if "RANK" in os.environ:
        on_host(args)
        return 0
    shared = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": ADDRESSES["node0"],
        "MASTER_PORT": "29500",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "benchmarks.slow_link", *sys.argv[1:]]
    with two_hosts(args.delay) as hosts:
        ranks = [
            host.start(*command, env=os.environ | shared | {"RANK": str(i)}) for i, host in enumerate(hosts)
        ]
        return int(any(rank.wait() for rank in ranks))


if __name__ == "__main__":
    sys.exit(main())
