"""Unbiased rounding of fp32 values to 16 bits, with the same result on every client and any sharding."""

import zlib

import torch
from torch import Tensor

from deca_ds.algorithm.tiles import tiles


def round_randomly(values: Tensor, dtype: torch.dtype, key: str, start: int) -> Tensor:
    """Round each value to one of its two neighbours in `dtype`, so that the expected result is the value.

    The draw depends only on `key` and on the element's index, `start` being that of the first.
    """
    if dtype.itemsize >= values.itemsize:
        return values
    rounded = torch.empty_like(values, dtype=dtype)
    for exact, result in tiles(values, rounded):
        draw = _draw(key, start, len(exact), values.device)
        if dtype == torch.bfloat16:
            # bf16 is the upper half of fp32, so the draw carries into it with just the right probability.
            result.view(torch.int16).copy_(draw.add_(exact.view(torch.int32)).bitwise_right_shift_(16))
        else:
            near = exact.to(dtype)
            error = exact - near
            far = torch.nextafter(near, torch.full_like(near, torch.inf).copysign_(error))
            gap = far.float().sub_(near).abs_()
            torch.where(gap.mul_(draw) < error.abs_().mul_(2**16), far, near, out=result)
        start += len(exact)
    return rounded


def _draw(key: str, start: int, count: int, device: torch.device) -> Tensor:
    """16 random bits for each index: MurmurHash3's finalizer, in wrapping int32 arithmetic."""
    first = (start + zlib.crc32(key.encode())) % 2**32 - 2**31
    bits = torch.arange(count, dtype=torch.int32, device=device).add_(first)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits ^= (bits >> shift).bitwise_and_((1 << 32 - shift) - 1)
        bits *= factor - 2**32
    return bits.bitwise_right_shift_(16).bitwise_and_(0xFFFF)
