"""Products with frozen weights in 8-bit integers, which is not exact. Each row of either operand has its own scale."""

import weakref
from threading import local
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deca_ds.errors import ConfigError
from deca_ds.fast.kernels import compiled_on_gpu
from deca_ds.fast.stream import current_stream

#: In a narrower model, rounding costs about what the product saves.
_WIDE = 512
#: cuBLAS takes no fewer rows.
_FEWEST_ROWS = 32
_KEY = "_deca_int8"
_last = local()


class Rounded(NamedTuple):
    """A matrix, as codes * scales."""

    codes: Tensor
    scales: Tensor


class Weight:
    """A linear layer's weight, [outputs, inputs], for as long as the layer's products are rounded."""

    def __init__(self, kept: bool) -> None:
        """Unless `kept`, it is rounded anew at each use, and takes no memory."""
        self.kept = kept
        self._copy: tuple[int, Tensor, Rounded] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Weight, (self.kept,)

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        """x @ weight.T. An example's first token stays exact: it is attention's sink, with activations a thousand
        times the others', and rounding them would leave little of the gradient."""
        rows, (codes, scales), stream = rounded(x), self._rounded(weight), current_stream.get()
        y = _scaled(_product(rows.codes, codes.t()), x.dtype, rows.scales, scales.t())
        if stream and stream.size == len(x):
            y.index_copy_(0, stream.starts, torch.mm(x.index_select(0, stream.starts), weight.t()))
        return y

    def backward(self, grad: Tensor, weight: Tensor) -> Tensor:
        """grad @ weight"""
        codes, scales = self._rounded(weight)
        rows = Rounded(*_round(grad * scales.t()))
        return _scaled(_product(rows.codes, codes), grad.dtype, rows.scales)

    def _rounded(self, weight: Tensor) -> Rounded:
        # torch counts no write through `.data`, but the diagonal shows one of the whole matrix.
        if self._copy and self._copy[0] == weight._version and self._copy[1].equal(weight.diagonal()):
            return self._copy[2]
        found = Rounded(*_round(weight.detach()))
        self._copy = (weight._version, weight.diagonal().clone(), found) if self.kept else None
        return found


def mark(module: nn.Module, on: bool, kept: bool = False) -> None:
    if not on:
        vars(module).pop(_KEY, None)
    elif _KEY not in vars(module) or vars(module)[_KEY].kept != kept:
        vars(module)[_KEY] = Weight(kept)


def weight_of(module: Any) -> Weight | None:
    """Not in evaluation, in padded rows or for a weight in training. cuBLAS needs sizes that 8 divides."""
    found: Weight | None = vars(module).get(_KEY)
    if found and module.weight.requires_grad:
        found._copy = None
        return None
    fits = (
        found
        and module.training
        and current_stream.get()
        and not any(size % 8 for size in module.weight.shape)
    )
    return found if fits else None


def rounded(x: Tensor) -> Rounded:
    """Projections that share an input share its codes."""
    if x.is_inference():  # it has no version
        return Rounded(*_round(x))
    seen, version, found = getattr(_last, "input", (lambda: None, 0, None))
    if found is None or seen() is not x or x._version != version:
        found = Rounded(*_round(x.detach()))
        _last.input = weakref.ref(x), x._version, found
    return found


def pays(device: torch.device, dtype: torch.dtype, config: Any) -> bool:
    """Whether a run with adapters is known to reach a given loss sooner."""
    width = getattr(config.get_text_config(), "hidden_size", 0)
    return (
        device.type == "cpu" and dtype == torch.float32 and width >= _WIDE and torch.cpu._is_vnni_supported()
    )


def require_support(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise ConfigError("'frozen_int8' needs a GPU of compute capability 8.0 or later; turn it off")
    if device.type == "cpu" and not torch.cpu._is_vnni_supported():
        raise ConfigError("'frozen_int8' would be slow on a CPU without AVX-512 VNNI; turn it off")


def _product(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cpu:
        return torch._int_mm(left, right)
    padded = (
        nn.functional.pad(left, (0, 0, 0, _FEWEST_ROWS - len(left))) if len(left) < _FEWEST_ROWS else left
    )
    return torch._int_mm(padded, right.t().contiguous().t())[
        : len(left)
    ]  # the layout that cuBLAS always takes


@compiled_on_gpu
def _round(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = x.float().contiguous()
    scales = (
        torch.maximum(wide.amax(1, keepdim=True), -wide.amin(1, keepdim=True)).clamp_(min=1e-30).div_(127)
    )
    return (wide * scales.reciprocal()).round_().to(torch.int8), scales


@compiled_on_gpu
def _scaled(sums: Tensor, dtype: torch.dtype, rows: Tensor, columns: Tensor | None = None) -> Tensor:
    # A CPU converts in place, while the sums are in its cache.
    wide = (sums.view(torch.float32).copy_(sums) if sums.is_cpu else sums.float()).mul_(rows)
    return (wide if columns is None else wide.mul_(columns)).to(dtype)
