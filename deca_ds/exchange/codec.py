"""Codes fp32 differences as 8-bit, 4-bit or 2-bit integers, with one scale for each small group."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from deca_ds.config import Compression

GROUP = 128


@dataclass(frozen=True)
class Codec:
    """A message is the groups' bf16 scales, then their codes. Zero is always coded exactly."""

    bits: int

    @property
    def top(self) -> int:
        return 2 ** (self.bits - 1) - 1

    def message_size(self, count: int) -> int:
        return -(-count // GROUP) * (2 + GROUP * self.bits // 8)

    def encode(self, values: Tensor) -> Tensor:
        groups = pad(values, (0, -len(values) % GROUP)).view(-1, GROUP)
        scales = self._scales(groups.abs()).bfloat16()
        codes = (
            groups.div_(scales.float().clamp_(min=torch.finfo().tiny)).round_().clamp_(-self.top, self.top)
        )
        codes = codes.add_(self.top).to(torch.uint8)
        packed, *others = codes.chunk(8 // self.bits, 1)
        for place, part in enumerate(others, 1):
            packed = packed | part << place * self.bits
        return torch.cat([scales.view(torch.uint8).view(-1), packed.view(-1)])

    def _scales(self, sizes: Tensor) -> Tensor:
        if self.top > 1:
            return sizes.amax(1, keepdim=True).div_(self.top)
        # With three levels, the largest size would round nearly all others to zero. The sizes' mean weighted
        # by size is near the best scale for normal values, and ignores zeros.
        totals = sizes.sum(1, keepdim=True).clamp_(min=torch.finfo().tiny)
        return sizes.square_().sum(1, keepdim=True).div_(totals)

    def decode(self, message: Tensor, count: int) -> Tensor:
        """Exact in fp32 (8 bits times 8 bits), so every device decodes the same values."""
        groups = -(-count // GROUP)
        scales = message[: 2 * groups].view(torch.bfloat16).view(-1, 1)
        codes = message[2 * groups :].view(groups, -1)
        if self.bits < 8:
            codes = torch.cat([codes >> shift & 2**self.bits - 1 for shift in range(0, 8, self.bits)], 1)
        return codes.float().sub_(self.top).mul_(scales.float()).view(-1)[:count]


CODECS: dict[Compression, Codec | None] = {"none": None, "int8": Codec(8), "int4": Codec(4), "int2": Codec(2)}


class Coding(NamedTuple):
    """How values travel: in `dtype`, or through a codec."""

    dtype: torch.dtype
    codec: Codec | None = None
    #: The codec then gets differences from these values, which all clients have...
    start: Tensor | None = None
    #: ...plus what earlier messages have left unsaid (error feedback).
    residual: Tensor | None = None

    def pack(self, values: Tensor, place: slice) -> tuple[Tensor, Tensor]:
        """A message, and what it decodes to."""
        wanted = values[place]
        if self.codec is None:
            message = wanted.to(self.dtype)
            return message, message
        if self.start is not None and self.residual is not None:
            wanted = self.residual[place].add_(wanted - self.start[place])
        message = self.codec.encode(wanted)
        own = self.codec.decode(message, len(wanted))
        if self.residual is not None:
            wanted.sub_(own)
        return message, own

    def unpack(self, message: Tensor, count: int) -> Tensor:
        return self.codec.decode(message, count) if self.codec else message
