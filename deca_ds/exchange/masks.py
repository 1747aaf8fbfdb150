"""A sum of which nobody sees a share: fixed-point numbers, under pairwise masks that cancel only in the total.

These are the pairwise masks of Bonawitz et al. (2017), "Practical Secure Aggregation", without their recovery.
A sum that a lost site leaves incomplete is abandoned, so no mask is ever taken off, and a late message stays noise.
"""

import hmac
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

from deca_ds.algorithm.tiles import tile_size, tiles
from deca_ds.sharding.common_ranges import CommonRange

type Parts = Sequence[tuple[Tensor, CommonRange]]

#: A header has a zero, the site's largest value, and the tally. Its numbers are int64, with these bits after the point.
HEADER, _FRACTION = 2, 32
#: Larger numbers are cut to this, so that the headers of 64 sites cannot wrap.
LARGEST = 2.0**24
#: Bits of an int32 that the total may fill. The one to spare takes the sites' rounding.
_BITS = 30


class Garbled(Exception):
    """The masks did not cancel."""


class Masks:
    """For one view. Every rank of its members takes the same sums, in the same order."""

    def __init__(self, client: int, keys: Mapping[int, bytes]) -> None:
        self._client, self._keys, self._sums = client, keys, 0

    def sum(
        self, parts: Parts, tally: Tensor, step: int, add_up: Callable[[Parts, torch.dtype], None]
    ) -> None:
        """In place, for fp32 `parts`. A first, small sum bounds their total, and so sets a scale that cannot wrap."""
        headers = [(_header(values, tally), common) for values, common in parts]
        add_up(self._masked(headers, step), torch.int64)
        if any(header[0] for header, _ in headers):
            raise Garbled
        scales = [2.0 ** (_FRACTION + _BITS - int(header[1]).bit_length()) for header, _ in headers]
        for (values, _), scale in zip(parts, scales, strict=True):
            for (tile,) in tiles(values):
                tile.view(torch.int32).copy_(tile.mul_(scale).round_().int())
        add_up(
            self._masked([(values.view(torch.int32), common) for values, common in parts], step), torch.int32
        )
        for (values, _), scale in zip(parts, scales, strict=True):
            for (tile,) in tiles(values):
                torch.mul(tile.view(torch.int32).float(), 1 / scale, out=tile)
        if headers:
            tally.copy_(headers[0][0][HEADER:].double() / 2**_FRACTION)

    def _masked(self, parts: Parts, step: int) -> Parts:
        """y[i] = x[i] + sum over j > i of stream(key[i][j]) - sum over j < i of it, modulo the integers' range."""
        self._sums += 1
        seen: Counter[tuple[int, ...]] = Counter()
        for values, common in parts:
            # The ranks that hold a range have no other name for it in common.
            seen[holders := tuple(common.holders.values())] += 1
            name = repr((step, self._sums, holders, seen[holders])).encode()
            streams = {
                other: Cipher(
                    algorithms.AES(hmac.digest(key, name, "sha256")), modes.CTR(bytes(16))
                ).encryptor()
                for other, key in self._keys.items()
            }
            size = min(tile_size(values.device), len(values))
            zeros = memoryview(bytes(size * values.itemsize))
            raw = bytearray(len(zeros))
            mask = torch.frombuffer(raw, dtype=values.dtype)
            for (tile,) in tiles(values):
                for other, stream in streams.items():
                    stream.update_into(zeros[: tile.nbytes], raw)
                    tile.add_(mask[: len(tile)].to(tile.device), alpha=1 if other > self._client else -1)
        return parts


def _header(values: Tensor, tally: Tensor) -> Tensor:
    bound = torch.stack(values.aminmax()).abs().max()
    if not bound <= LARGEST:
        bound = values.nan_to_num_(0, 0, 0).clamp_(-LARGEST, LARGEST).abs().max()
    numbers = torch.cat([bound.new_zeros(1), bound[None], tally.nan_to_num(0).clamp(-LARGEST, LARGEST)])
    return numbers.double().mul(2**_FRACTION).ceil().long()
