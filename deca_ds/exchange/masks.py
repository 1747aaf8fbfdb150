"""A sum of which nobody sees a share: fixed-point numbers, under pairwise masks that cancel only in the total.

These are the pairwise masks of Bonawitz et al. (2017), "Practical Secure Aggregation", without their recovery.
A sum that a lost site leaves incomplete is abandoned, so no mask is ever taken off, and a late message stays noise.
"""

import hmac
from collections import Counter
from collections.abc import Callable, Mapping

import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

from deca_ds.algorithm.tiles import tiles
from deca_ds.exchange.words import Parts, from_words, to_words

#: A header has a zero, the site's largest value, and the tally. Its numbers are int64, with these bits after the point.
HEADER, _FRACTION = 2, 32
#: Larger numbers are cut to this, so that the headers of 64 sites cannot wrap.
LARGEST = 2.0**24
#: Bits of an int32 that the total may fill. The one to spare takes the sites' rounding.
_BITS = 30


class Garbled(Exception):
    """The masks did not cancel."""


class KeyStream:
    """AES-256 in counter mode. A key must begin one stream only."""

    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()

    def take(self, count: int, dtype: torch.dtype) -> Tensor:
        """The next integers, on the host."""
        numbers = torch.empty(count, dtype=dtype, device="cpu")
        self._cipher.update_into(bytes(numbers.nbytes), numbers.view(torch.uint8).numpy().data)
        return numbers


class Masks:
    """For one view. Every rank of its members takes the same sums, in the same order."""

    def __init__(self, client: int, keys: Mapping[int, bytes]) -> None:
        self._client, self._keys, self._sums = client, keys, 0

    def sum(
        self, parts: Parts, tally: Tensor, step: int, add_up: Callable[[Parts, torch.dtype], None]
    ) -> None:
        """In place, for fp32 `parts`. A first, small sum bounds their total, and so sets a scale that cannot wrap."""
        headers = [(_header(values, tally), common) for values, common in parts]
        add_up(self.masked(headers, step), torch.int64)
        if any(header[0] for header, _ in headers):
            raise Garbled
        units = [2.0 ** (int(header[1]).bit_length() - _FRACTION - _BITS) for header, _ in headers]
        words = [
            (to_words(values, unit), common) for (values, common), unit in zip(parts, units, strict=True)
        ]
        add_up(self.masked(words, step), torch.int32)
        for (total, _), unit in zip(words, units, strict=True):
            from_words(total, unit)
        if headers:
            tally.copy_(headers[0][0][HEADER:].double() / 2**_FRACTION)

    def masked(self, parts: Parts, step: int) -> Parts:
        """y[i] = x[i] + sum over j > i of stream(key[i][j]) - sum over j < i of it, modulo the integers' range."""
        self._sums += 1
        seen: Counter[tuple[int, ...]] = Counter()
        for values, common in parts:
            # The ranks that hold a range have no other name for it in common.
            seen[holders := tuple(common.holders.values())] += 1
            name = repr((step, self._sums, holders, seen[holders])).encode()
            streams = {
                other: KeyStream(hmac.digest(key, name, "sha256")) for other, key in self._keys.items()
            }
            for (tile,) in tiles(values):
                for other, stream in streams.items():
                    mask = stream.take(len(tile), tile.dtype).to(tile.device)
                    tile.add_(mask, alpha=1 if other > self._client else -1)
        return parts


def _header(values: Tensor, tally: Tensor) -> Tensor:
    bound = torch.stack(values.aminmax()).abs().max()
    if not bound <= LARGEST:
        bound = values.nan_to_num_(0, 0, 0).clamp_(-LARGEST, LARGEST).abs().max()
    numbers = torch.cat([bound.new_zeros(1), bound[None], tally.nan_to_num(0).clamp(-LARGEST, LARGEST)])
    return numbers.double().mul(2**_FRACTION).ceil().long()
