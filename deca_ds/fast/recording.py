"""The forward and the backward pass of each layer as CUDA graphs, for one padded number of tokens.

A graph holds addresses, not tensors. All read and write one `state`, so any run of layers can be replayed, and
what they save for backward lies in a pool that the next replay overwrites.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from deca_ds.adapters.adapter import Adapter, adapter_of
from deca_ds.fast.batch import Example
from deca_ds.fast.layers import Context
from deca_ds.fast.stream import Stream

type Job = Callable[[], None]
type Forward = Callable[[Any, Tensor, Context], Tensor]


class Pool:
    """Memory for the activations of one pass, which recordings of all sizes share."""

    def __init__(self, layers: Sequence[nn.Module], like: Tensor) -> None:
        self.adapters: list[list[Adapter]] = [
            [*filter(None, map(adapter_of, layer.modules()))] for layer in layers
        ]
        self.factors = [[x for each in own for x in (each.a, each.b)] for own in self.adapters]
        self.ends = np.cumsum([0, *(sum(map(Tensor.numel, own)) for own in self.factors)]).tolist()
        self.gradients = next((own[0] for own in self.factors if own), like).new_empty(self.ends[-1])
        #: The marks of the runs whose activations it holds, from the lowest layers up.
        self.held: list[tuple[int, Stream, int, object]] = []
        self._handle: Any = None

    def record(self, job: Job) -> Job:
        self._handle = self._handle or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which empties the allocator's cache each time. Other threads may go on.
        graph.capture_begin(self._handle, capture_error_mode="thread_local")
        try:
            job()
        finally:
            graph.capture_end()
        return graph.replay


class Recording:
    def __init__(
        self,
        layers: Sequence[nn.Module],
        forward: Forward,
        pool: Pool,
        size: int,
        examples: int,
        like: tuple[Tensor, Context],
    ) -> None:
        hidden, context = like
        self.pool, self._layers, self._forward = pool, layers, forward
        self._saved: dict[int, list[Tensor]] = {}
        with torch.inference_mode(False):
            self.state = hidden.new_zeros(size, hidden.shape[1])
            stream = Stream(
                [Example(np.zeros((size, 2), np.int64), np.zeros(size, np.int64))], hidden.device, False
            )
            stream.bounds = F.pad(stream.bounds, (0, examples), value=size)
            angles: Any = context.angles and tuple(x.new_zeros(size, *x.shape[1:]) for x in context.angles)
            self.context = Context(stream, angles)
            with _aside(hidden.device):
                # Once for real, since whatever is set up at first use must not be part of a graph.
                self._advance(0)
                self._retreat(0)
                self.forwards = [pool.record(partial(self._advance, at)) for at in range(len(layers))]
                self.backwards = [
                    pool.record(partial(self._retreat, at)) for at in reversed(range(len(layers)))
                ][::-1]

    def run(self, layers: range, hidden: Tensor, context: Context) -> Tensor:
        """Each token gets a row of its own, even where the stream shares one."""
        stream, angles = context.stream, [*(context.angles or ())]
        if stream.shared:
            hidden, *angles = (x.index_select(0, stream.tokens) for x in (hidden, *angles))
        factors = [factor for at in layers for factor in self.pool.factors[at]]
        hidden = _Replay.apply(hidden, Run(self, layers, stream, angles, factors), *factors)
        return hidden.index_select(0, stream.firsts) if stream.shared else hidden

    def _advance(self, at: int) -> None:
        layer = self._layers[at]
        with torch.enable_grad(), _detached(layer, self.pool.adapters[at]) as factors:
            x = self.state.clone().requires_grad_()
            y = self._forward(layer, x, self.context)
        self._saved[at] = [y, x, *factors]
        self.state.copy_(y.detach())

    def _retreat(self, at: int) -> None:
        y, *inputs = self._saved.pop(at)
        with torch.autocast(y.device.type, enabled=False), torch.autograd.set_multithreading_enabled(False):
            dx, *gradients = torch.autograd.grad(y, inputs, self.state)
        if gradients:
            place = slice(*self.pool.ends[at : at + 2])
            torch.cat([gradient.view(-1) for gradient in gradients], out=self.pool.gradients[place])
        self.state.copy_(dx)


class Run:
    """Consecutive layers in one pass."""

    def __init__(
        self,
        recording: Recording,
        layers: range,
        stream: Stream,
        angles: Sequence[Tensor],
        factors: list[Tensor],
    ) -> None:
        self._recording, self._layers, self._stream = recording, layers, stream
        self._angles, self._factors = angles, factors
        # Not the run itself, or the pool and its recordings would keep each other alive.
        self._mark = (id(recording), stream, layers.stop, object())

    def forward(self, hidden: Tensor) -> Tensor:
        recording, held, stream = self._recording, self._recording.pool.held, self._stream
        if not held or held[-1][:2] != self._mark[:2] or held[-1][2] > self._layers.start:
            held.clear()
            # The padding is one more example, so that attention writes every row.
            _fill(recording.context.stream.bounds, stream.bounds, len(recording.state))
            for target, angles in zip(recording.context.angles or (), self._angles, strict=True):
                target[: len(angles)] = angles
        held.append(self._mark)
        return self._replay([recording.forwards[at] for at in self._layers], hidden)

    def backward(self, hidden: Tensor, grad: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        recording, pool, layers = self._recording, self._recording.pool, self._layers
        if pool.held[-1:] != [self._mark]:  # another pass came between, or this is a second backward
            self.forward(hidden)
        pool.held.pop()
        grad = self._replay([recording.backwards[at] for at in reversed(layers)], grad)
        if not self._factors:
            return grad, ()
        flat = pool.gradients[pool.ends[layers.start] : pool.ends[layers.stop]].clone()
        return grad, torch._C._nn.unflatten_dense_tensors(flat, self._factors)

    def _replay(self, graphs: Sequence[Job], rows: Tensor) -> Tensor:
        _fill(self._recording.state, rows, 0)
        for graph in graphs:
            graph()
        return self._recording.state[: len(rows)].clone()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, run: Run, *factors: Tensor) -> Tensor:
        ctx.run = run
        ctx.save_for_backward(hidden)
        return run.forward(hidden)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dhidden, gradients = ctx.run.backward(*ctx.saved_tensors, grad)
        return dhidden, None, *gradients


def _fill(target: Tensor, rows: Tensor, rest: int) -> None:
    target[: len(rows)] = rows
    target[len(rows) :].fill_(rest)


@contextmanager
def _detached(layer: nn.Module, adapters: Sequence[Adapter]) -> Iterator[list[Tensor]]:
    """The layer frozen, and with factors that autograd has not tied to another stream."""
    trained = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    own = [(adapter.a, adapter.b) for adapter in adapters]
    try:
        for parameter in trained:
            Tensor.requires_grad_(parameter, False)  # Parameter's own method would pass for the user's wish
        for adapter in adapters:
            adapter.a, adapter.b = (factor.detach().requires_grad_() for factor in (adapter.a, adapter.b))
        yield [factor for adapter in adapters for factor in (adapter.a, adapter.b)]
    finally:
        for parameter in trained:
            Tensor.requires_grad_(parameter, True)
        for adapter, factors in zip(adapters, own, strict=True):
            adapter.a, adapter.b = factors


@contextmanager
def _aside(device: torch.device) -> Iterator[None]:
    """On a stream that can be recorded. A collection that destroyed an old graph would spoil the new one."""
    main, collects = torch.cuda.current_stream(device), gc.isenabled()
    (side := _side_stream(device)).wait_stream(main)
    gc.disable()
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)
        if collects:
            gc.enable()


_side_stream = cache(torch.cuda.Stream)
