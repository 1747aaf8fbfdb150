"""`deca-ds selftest`: check the devices and the links between clients."""

__lazy_modules__ = [
    "deca_ds.training.launch",
    "deca_ds.training.selftest",
    "deca_ds.world",
    "deca_ds.world.devices",
]

from argparse import ArgumentParser, Namespace
from typing import Literal

from pydantic import Field

from deca_ds import launcher
from deca_ds.cli.flags import add_settings, given
from deca_ds.config import Count, Settings
from deca_ds.training.launch import launch
from deca_ds.training.selftest import CHECKS
from deca_ds.world import join
from deca_ds.world.devices import count_gpus


class SelftestConfig(Settings):
    clients: Count = Field(2, description="Number of clients.")
    shards: Count | None = Field(
        None, description="Ranks in a client. Unset: the launcher's ranks or the GPUs, divided evenly."
    )
    transport: Literal["torch", "gloo", "mpi"] = Field(
        "torch", description="`torch` is NCCL on GPUs, else gloo."
    )
    timeout: float = Field(120, gt=0, description="Seconds to wait for a silent client.")


def add_arguments(parser: ArgumentParser) -> None:
    add_settings(parser, SelftestConfig)


def run(args: Namespace) -> int | None:
    config = SelftestConfig.parse(given(args, SelftestConfig))
    if launcher.discover().launcher is None:
        shards = config.shards or max(1, count_gpus() // config.clients)
        return launch(args.argv, config.clients * shards, mpi=config.transport == "mpi")

    world = join(config.clients, config.shards, config.transport, config.timeout)

    def say(text: str, end: str = "\n") -> None:
        if world.is_leader:
            print(text, end=end, flush=True)

    carrier = type(world.transport).__name__.removesuffix("Transport").lower()
    say(f"clients: {world.clients}, shards: {world.shards}, device: {world.device.type}, gossip: {carrier}")
    for check in CHECKS:
        # The name comes first, so that a hang shows where it is.
        say(f"{check.__name__:<12}", end="")
        with world.together():
            finding = check(world)
        say(f"ok: {finding}")
    return None
