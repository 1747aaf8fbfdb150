"""Sites as threads, with real links."""

from concurrent.futures import Future
from threading import Thread

import torch

from deca_ds.sites.job import read_site
from deca_ds.sites.transport import SiteTransport
from deca_ds.transport.lone import LoneTransport
from deca_ds.world import World


def site_world(file, timeout=60):
    device = torch.device("cpu")
    return World(SiteTransport(read_site(file), LoneTransport(device), "127.0.0.1", device, timeout), device)


def in_thread(function, *args):
    """As a daemon, so that a hang fails its test and not the whole run."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


def in_threads(function, items, timeout=120):
    return [future.result(timeout) for future in [in_thread(function, item) for item in items]]
