"""Random numbers that nobody can predict or repeat: AES-256 in counter mode, never the job's seed."""

import math
import secrets

import torch
from torch import Tensor

from deca_ds.exchange.masks import KeyStream


class Secret:
    def __init__(self, key: bytes | None = None) -> None:
        self._stream = KeyStream(key or secrets.token_bytes(32))

    def uniform(self, count: int) -> Tensor:
        """In [0, 1), on the host."""
        return self._stream.take(count, torch.int64).double().mul_(2.0**-64).add_(0.5).remainder_(1)

    def normal(self, count: int, device: torch.device) -> Tensor:
        """By Box and Muller. The radius comes from 63 bits, so that the tails reach past 9 deviations."""
        bits = self._stream.take(2 * -(-count // 2), torch.int64).to(device)
        radius, angle = bits.float().chunk(2)
        radius.abs_().clamp_(min=1).mul_(2.0**-63).log_().mul_(-2).sqrt_()
        angle.mul_(math.pi * 2.0**-63)
        return torch.cat([angle.cos().mul_(radius), angle.sin_().mul_(radius)])[:count]
