"""Hosts on one machine: Linux namespaces joined to each other, and to nothing else. Needs root.

Each has its own name, interfaces, processes and mounts, and everything in it ends when it does.
"""

import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil

INTERFACE = "eth0"
ADDRESSES = {"node0": "198.51.100.1", "node1": "198.51.100.2"}


class Host:
    def __init__(self, name: str, folder: Path, addresses: dict[str, str] = ADDRESSES) -> None:
        self.name = name
        namespaces = ["--net", "--uts", "--ipc", "--pid", "--mount-proc"]
        self._holder = subprocess.Popen(
            # The shell is the host's init: it reaps orphans, and ends when this process closes its input.
            ["unshare", *namespaces, "--kill-child", "bash", "-c", "echo; read"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if not self._holder.stdout or not self._holder.stdout.readline():
            raise SystemExit("cannot make namespaces; run as root")
        self.pid = psutil.Process(self._holder.pid).children()[0].pid
        # As on Debian, a host knows its own name as loopback.
        names = addresses | {name: "127.0.1.1", "localhost": "127.0.0.1"}
        self.names = folder / f"{name}.hosts"
        self.names.write_text("".join(f"{address} {host}\n" for host, address in names.items()))
        self.run(f"hostname {name}; ip link set lo up; mount --bind {self.names} /etc/hosts")
        self.run("mount -t tmpfs none /dev/shm; mount -t tmpfs none /run; mount -t sysfs none /sys")

    def start(self, *command: Any, **options: Any) -> subprocess.Popen[Any]:
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--ipc", "--pid", "--mount"]
        script = f"cd {shlex.quote(os.getcwd())} && exec {shlex.join(map(str, command))}"
        return subprocess.Popen([*enter, "sh", "-c", script], stdin=subprocess.DEVNULL, **options)

    def run(self, script: str) -> None:
        if self.start("sh", "-ec", script).wait(60):
            raise RuntimeError(f"failed on {self.name}: {script}")

    def processes(self) -> list[psutil.Process]:
        def namespace(pid: int) -> str | None:
            try:
                return os.readlink(f"/proc/{pid}/ns/pid")
            except OSError:
                return None

        return [process for process in psutil.process_iter() if namespace(process.pid) == namespace(self.pid)]

    def close(self) -> None:
        self._holder.communicate()


@contextmanager
def two_hosts() -> Iterator[list[Host]]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        hosts = []
        for name in ADDRESSES:
            hosts.append(Host(name, folder))
            stack.callback(hosts[-1].close)
        first, second = hosts
        first.run(f"ip link add {INTERFACE} type veth peer name far")
        move = ["ip", "link", "set", "far", "netns", str(second.pid)]
        subprocess.run(["nsenter", f"--target={first.pid}", "--net", *move], check=True)
        second.run(f"ip link set far name {INTERFACE}")
        for host in hosts:
            host.run(f"ip address add {ADDRESSES[host.name]}/24 dev {INTERFACE}; ip link set {INTERFACE} up")
        yield hosts


@contextmanager
def switched_hosts(names: list[str]) -> Iterator[list[Host]]:
    """On one switch, which is a host of its own."""
    addresses = {name: f"198.51.100.{number}" for number, name in enumerate(names, 1)}
    with ExitStack() as stack:
        folder, hosts = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for name in ("switch", *names):
            hosts.append(Host(name, folder, addresses))
            stack.callback(hosts[-1].close)
        switch = hosts.pop(0)
        switch.run("ip link add name switch type bridge; ip link set switch up")
        for number, host in enumerate(hosts):
            switch.run(
                f"ip link add port{number} type veth peer name far; ip link set port{number} master switch up"
            )
            move = ["ip", "link", "set", "far", "netns", str(host.pid)]
            subprocess.run(["nsenter", f"--target={switch.pid}", "--net", *move], check=True)
            host.run(
                f"ip link set far name {INTERFACE} up; ip address add {addresses[host.name]}/24 dev {INTERFACE}"
            )
        yield hosts
