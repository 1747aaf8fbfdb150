"""Running an exchange beside the caller's compute: on a thread, on a CUDA stream, or on both."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from threading import Thread

import torch

from deca_ds.transport.base import Pending

Job = Callable[[], None]


class Later:
    """A `Pending` that runs `finish` at the first `wait`, and repeats its outcome at later ones."""

    def __init__(self, finish: Job) -> None:
        self._finish: Job | None = finish
        self._error: Exception | None = None

    def wait(self) -> None:
        if self._finish is not None:
            try:
                self._finish()
            except Exception as error:
                self._error = error
            # Dropped, because it holds the transfer's tensors.
            self._finish = None
        if self._error is not None:
            raise self._error


class SideStream:
    """Keeps a job's kernels and copies off the stream that computes. Does nothing on CPU."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def fork(self) -> None:
        """Order the job after all that the caller has queued."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))

    def run(self, job: Job) -> None:
        if self._stream is None:
            job()
            return
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            job()

    def join(self, job: Job) -> None:
        """Order the caller's later work after `job`, which is passed to keep its tensors alive until now."""
        if self._stream is not None:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)


class Worker:
    """One thread for jobs that block the host.

    Not a ThreadPoolExecutor: the interpreter joins those before any exit handler can close the links, so
    a failed rank would stay until its job timed out.
    """

    def __init__(self, device: torch.device) -> None:
        self._side = SideStream(device)
        self._jobs: SimpleQueue[tuple[Job, bool, Future[None]] | None] = SimpleQueue()
        self._thread = Thread(target=self._serve, name="deca-gossip", daemon=True)

    def submit(self, job: Job) -> Pending:
        if self._thread.ident is None:
            self._thread.start()
        done: Future[None] = Future()
        self._side.fork()
        self._jobs.put((job, torch.is_grad_enabled(), done))
        return Later(partial(self._join, job, done))

    def close(self) -> None:
        self._jobs.put(None)
        if self._thread.is_alive():
            self._thread.join(timeout=2)

    def _join(self, job: Job, done: Future[None]) -> None:
        done.result()
        self._side.join(job)

    def _serve(self) -> None:
        while item := self._jobs.get():
            self._run(*item)
            del item  # or an idle worker would keep the last job's block alive

    def _run(self, job: Job, grad_enabled: bool, done: Future[None]) -> None:
        try:
            with torch.set_grad_enabled(grad_enabled):
                self._side.run(job)
        except BaseException as error:
            done.set_exception(error)
        else:
            done.set_result(None)
