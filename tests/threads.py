"""Functions side by side. Imports nothing of the package, since released versions run it too."""

from concurrent.futures import Future
from threading import Thread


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
