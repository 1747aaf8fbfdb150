"""What every transport puts around the bytes it carries, and how it words a failure."""

import json
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any

import torch
from torch import Tensor

from deca_ds import errors
from deca_ds.errors import DecaError, LinkError
from deca_ds.transport.base import Peer, Stamp

#: Seconds that a rank waits for another. Long, because one client may save or evaluate while others wait.
DEFAULT_TIMEOUT = 1800.0
#: A header is the stamp and the payload's size, as 64-bit integers.
HEADER_BYTES = 8 * (len(Stamp._fields) + 1)

_FAULT = "deca_ds.fault"


def header(stamp: Stamp, payload: Tensor) -> list[int]:
    return [*stamp, payload.nbytes]


def header_tensor(fields: Sequence[int]) -> Tensor:
    return torch.tensor(fields, dtype=torch.int64, device="cpu")


def wire_bytes(sends: Mapping[Peer, Tensor]) -> int:
    return sum(HEADER_BYTES + tensor.nbytes for tensor in sends.values())


def check_header(peer: Peer, got: Sequence[int], expected: Sequence[int]) -> None:
    if list(got) != list(expected):
        raise LinkError(
            f"{named([peer])} is out of step: it sent {got[-1]} bytes for {Stamp(*got[:-1])} where "
            f"{expected[-1]} bytes for {Stamp(*expected[:-1])} were due. Clients must take the same steps"
        )


def named(peers: Iterable[Peer]) -> str:
    names = [f"client {peer.client} (shard {peer.shard})" for peer in sorted(peers)]
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more ranks" if len(names) > 4 else "")


def gone(peers: Iterable[Peer]) -> LinkError:
    return LinkError(f"lost {named(peers)}: the process has ended or cannot be reached; see its own log")


def silent(peers: Iterable[Peer], seconds: float) -> LinkError:
    return LinkError(
        f"no answer from {named(peers)} in {seconds:g} s: it hangs, is cut off, or needs a longer timeout"
    )


def await_all(transfers: Mapping[Future[None], Peer], seconds: float) -> None:
    """Wait for transfers that another thread completes, and raise as soon as one fails."""
    done, late = wait(transfers, seconds, FIRST_EXCEPTION)
    for transfer in transfers:
        if transfer in done:
            transfer.result()
    if late:
        raise silent({transfers[transfer] for transfer in late}, seconds)


def fault(error: DecaError) -> dict[str, list[str]]:
    """A value that makes the `gather` it is given to raise `error` on every rank."""
    return {_FAULT: [type(error).__name__, str(error)]}


def is_fault(value: Any) -> bool:
    return isinstance(value, dict) and _FAULT in value


def decode(texts: Mapping[Peer, str | bytes]) -> dict[Peer, Any]:
    """The result of a `gather` from each rank's JSON."""
    values = {peer: json.loads(texts[peer]) for peer in sorted(texts)}
    faults = {peer: value[_FAULT] for peer, value in values.items() if is_fault(value)}
    if not faults:
        return values
    peer, (kind, message) = next(iter(faults.items()))
    if list(faults.values()).count([kind, message]) < len(values):
        alone = len({other.client for other in values}) == 1
        message = f"rank {peer.shard}: {message}" if alone else f"client {peer.client}: {message}"
    known = getattr(errors, kind, None)
    error = (known if isinstance(known, type) and issubclass(known, DecaError) else DecaError)(message)
    error.shared = True
    raise error


def all_peers(shards: Sequence[int]) -> list[Peer]:
    """Every rank in the launcher's order: consecutive ranks form a client."""
    return [Peer(client, shard) for client, count in enumerate(shards) for shard in range(count)]
