"""Runs a function on several real processes, with the environment that a launcher would give them.

Ranks fork from one server that has already imported the heavy libraries, so a test pays a fraction of a
second for each rank instead of a full start-up.
"""

import multiprocessing
import os
import pickle
import secrets
import socket
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import wait

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preload"])


def free_port():
    """Below the range from which the kernel would give it to another test's connection before it is used."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", 10000 + secrets.randbelow(19000)))
            return probe.getsockname()[1]


def run_ranks(count, function, *args, timeout=240, **kwargs):
    """Return what module-level `function(*args, **kwargs)` returns on each rank; fail if any rank fails."""
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "WORLD_SIZE": count,
        "LOCAL_SIZE": count,
    }
    waiting, processes, results = {}, [], {}
    for rank in range(count):
        env = {name: str(value) for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
        reader, writer = _CONTEXT.Pipe(duplex=False)
        processes.append(_CONTEXT.Process(target=_rank, args=(writer, env, function, args, kwargs)))
        processes[-1].start()
        writer.close()
        waiting[reader] = rank
    deadline = time.monotonic() + timeout
    try:
        while waiting:
            ready = wait(list(waiting), max(0, deadline - time.monotonic()))
            assert ready, f"ranks {sorted(waiting.values())} hang"
            failures = []
            for reader in ready:
                rank = waiting.pop(reader)
                passed, results[rank] = pickle.loads(reader.recv_bytes())
                if not passed:
                    failures.append(f"rank {rank} failed:\n{results[rank]}")
            assert not failures, "\n".join(failures)
    finally:
        for process in reversed(processes):
            process.kill()
            process.join()
    return [results[rank] for rank in range(count)]


def _rank(writer, env, function, args, kwargs):
    os.environ.update(env)
    try:
        outcome = pickle.dumps((True, function(*args, **kwargs)))
    except BaseException:
        outcome = pickle.dumps((False, traceback.format_exc()))
    writer.send_bytes(outcome)
    # Stay until killed: slower ranks may still need this one's store or links.
    time.sleep(3600)
