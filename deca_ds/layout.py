"""How the launcher's ranks divide into clients."""

from collections.abc import Sequence

from deca_ds.errors import ConfigError


def divide(ranks: int, clients: int, shards: int | Sequence[int] | None) -> tuple[int, ...]:
    """The number of ranks of each client."""
    if not _is_count(clients):
        raise ConfigError(f"clients must be a whole number of at least 1, not {clients!r}")
    if shards is None:
        if ranks % clients:
            raise ConfigError(
                f"{ranks} rank{'s' * (ranks > 1)} cannot be divided evenly among {clients} clients: "
                f"start a multiple of {clients}, as in `deepspeed --num_gpus {clients} ...`, "
                "or give each client's number of shards"
            )
        return (ranks // clients,) * clients
    sizes = tuple(shards) if isinstance(shards, Sequence) else (shards,) * clients
    if len(sizes) != clients or not all(map(_is_count, sizes)):
        raise ConfigError(
            f"shards must be a whole number of at least 1, or {clients} of them, not {shards!r}"
        )
    if sum(sizes) != ranks:
        raise ConfigError(
            f"{clients} clients with shards = {shards} need {sum(sizes)} ranks, but {ranks} were started"
        )
    return sizes


def _is_count(value: object) -> bool:
    return isinstance(value, int) and value >= 1
