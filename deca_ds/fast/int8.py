"""Products with frozen weights in 8-bit integers. Approximate, and so only on request.

Both operands are rounded anew at each use. That costs little beside a product of many rows, and leaves no copy of the
weights to store, shard or keep up to date.
"""

import torch
from torch import Tensor, nn

from deca_ds.errors import ConfigError
from deca_ds.fast.kernels import compiled

#: With fewer rows, rounding the weights costs about what the product saves.
FEWEST_ROWS = 128
_MARK = "_deca_int8"


def mark(module: nn.Module, on: bool) -> None:
    vars(module)[_MARK] = on


def serves(module: nn.Module, x: Tensor) -> bool:
    """Never in evaluation, nor for a weight that is being trained. cuBLAS needs sizes that 8 divides."""
    if not (vars(module).get(_MARK) and module.training and len(x) >= FEWEST_ROWS):
        return False
    weight = module.get_parameter("weight")
    return not weight.requires_grad and not any(size % 8 for size in weight.shape)


def require_support(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise ConfigError("'frozen_int8' needs a GPU of compute capability 8.0 or later; turn it off")
    if device.type == "cpu" and not torch.cpu._is_vnni_supported():
        raise ConfigError("'frozen_int8' would be slow on a CPU without AVX-512 VNNI; turn it off")


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias, outside autograd. Each row of either has its own scale."""
    (rows, row_scales), (columns, column_scales) = _round(x.detach().contiguous()), _round(weight.detach())
    columns = columns.contiguous() if columns.is_cuda else columns  # the one layout that cuBLAS always takes
    y = _scale(torch._int_mm(rows, columns.t()), row_scales, column_scales, x.dtype)
    return y if bias is None else y + bias


@compiled
def _round(x: Tensor) -> tuple[Tensor, Tensor]:
    wide = x.float()
    scales = wide.abs().amax(1).clamp(min=1e-30) / 127
    return (wide * scales.reciprocal()[:, None]).round().to(torch.int8), scales


@compiled
def _scale(sums: Tensor, rows: Tensor, columns: Tensor, dtype: torch.dtype) -> Tensor:
    return (sums * rows[:, None] * columns).to(dtype)
