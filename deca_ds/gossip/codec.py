"""Codes fp32 differences as 8-bit or 4-bit integers, with one scale for each small group."""

from dataclasses import dataclass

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
        scales = groups.abs().amax(1, keepdim=True).div_(self.top).bfloat16()
        codes = (
            groups.div_(scales.float().clamp_(min=torch.finfo().tiny)).round_().clamp_(-self.top, self.top)
        )
        codes = codes.add_(self.top).to(torch.uint8)
        if self.bits == 4:
            codes = codes[:, : GROUP // 2] | codes[:, GROUP // 2 :] << 4
        return torch.cat([scales.view(torch.uint8).view(-1), codes.view(-1)])

    def decode(self, message: Tensor, count: int) -> Tensor:
        """Exact in fp32 (8 bits times 8 bits), so every device decodes the same values."""
        groups = -(-count // GROUP)
        scales = message[: 2 * groups].view(torch.bfloat16).view(-1, 1)
        codes = message[2 * groups :].view(groups, -1)
        if self.bits == 4:
            codes = torch.cat([codes & 15, codes >> 4], 1)
        return codes.float().sub_(self.top).mul_(scales.float()).view(-1)[:count]


CODECS: dict[Compression, Codec | None] = {"none": None, "int8": Codec(8), "int4": Codec(4)}
