"""A site's file, and the key that it names."""

import os
import re
import socket
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, NamedTuple, Self

import zmq
from pydantic import AfterValidator, Field, model_validator
from zmq.utils import z85

from deca_ds.config import Settings, read_json
from deca_ds.errors import ConfigError

MAX_SITES = 64
SITE_FILE, SECRET_FILE, PUBLIC_FILE = "site.json", "secret.key", "public.json"
LEDGER_FILE = "ledger.jsonl"


def _key(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", key := text.strip().lower()):
        raise ValueError("a key is 64 hexadecimal digits, as `deca-ds keys` prints it")
    return key


def _address(text: str) -> str:
    match = re.fullmatch(r"(?:\[[0-9a-fA-F:.]+\]|[\w.-]+):([0-9]{1,5})", text)
    if not match or not 0 < int(match[1]) < 2**16:
        raise ValueError(f"'{text}' is no address; write HOST:PORT, such as 192.0.2.7:7400")
    return text


Key = Annotated[str, AfterValidator(_key)]
Address = Annotated[str, AfterValidator(_address)]
Name = Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")]


class Neighbour(Settings):
    name: Name = Field(description="What messages call it.")
    public_key: Key = Field(description="As its `deca-ds keys` printed it.")
    address: Address | None = Field(None, description="Where it listens. Unset: it dials this site.")


class SiteConfig(Settings):
    name: Name = Field(description="Clients are numbered in the order of their names.")
    secret_key: Path = Field(Path(SECRET_FILE), description="The key's file, relative to this one.")
    ledger: Path | None = Field(
        None,
        description=f"The record of privacy spent, relative to this file. Unset: {LEDGER_FILE} beside the key.",
    )
    listen: Address | None = Field(None, description="This site's one open port. Unset: it only dials out.")
    neighbours: list[Neighbour] = Field(
        [], max_length=MAX_SITES - 1, description="Each must list this site too."
    )
    further: list[Neighbour] = Field(
        [], max_length=MAX_SITES - 1, description="The other sites, whose keys the masks need too."
    )
    deadline: float = Field(
        60,
        ge=0.1,
        description="Seconds after which a silent or stuck site is dropped. The same at all sites.",
    )


class Site(SiteConfig):
    """With the other sites, which come from its own file or from a job."""

    #: The job's hash.
    job: str = ""

    @model_validator(mode="after")
    def _check_neighbours(self) -> Self:
        if not self.neighbours:
            raise ValueError(
                "'neighbours' is empty; give a job with --config, or add the line that `deca-ds keys` printed "
                "at each of them"
            )
        if len({neighbour.public_key for neighbour in self.neighbours}) < len(self.neighbours):
            raise ValueError("two neighbours have the same key; every site needs its own")
        for neighbour in self.neighbours:
            if not self.listen and not neighbour.address:
                raise ValueError(
                    f"nobody can dial: give {neighbour.name} an 'address', or this site 'listen'"
                )
        return self


class KeyPair(NamedTuple):
    public: str
    secret: str

    @classmethod
    def new(cls) -> "KeyPair":
        return cls(*(z85.decode(key).hex() for key in zmq.curve_keypair()))

    def __repr__(self) -> str:
        return f"KeyPair(public={self.public})"


def read_site_file(path: Path) -> SiteConfig:
    content = read_json(path)
    try:
        config = SiteConfig.parse(content)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    key = path.parent / config.secret_key
    ledger = path.parent / config.ledger if config.ledger else key.parent / LEDGER_FILE
    return config.model_copy(update={"secret_key": key, "ledger": ledger.absolute()})


def read_keys(config: SiteConfig) -> KeyPair:
    path = config.secret_key
    try:
        mode, secret = path.stat().st_mode, _key(path.read_text("ascii"))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}. `deca-ds keys` makes a key") from None
    except ValueError:
        raise ConfigError(f"{path} does not hold a key made by `deca-ds keys`") from None
    if mode & 0o077:
        raise ConfigError(f"other users have access to {path}; type `chmod 600 {path}`")
    public = z85.decode(zmq.curve_public(z85.encode(bytes.fromhex(secret)))).hex()
    if {public, secret} & {neighbour.public_key for neighbour in config.neighbours}:
        raise ConfigError(
            f"{config.name} lists its own key as a neighbour's; list theirs, and give them yours"
        )
    return KeyPair(public, secret)


def create_site(folder: Path, name: str, address: str | None, listen: str | None = None) -> Neighbour:
    """Write a new key and a file without neighbours. Returns what the other parties need, which it writes too."""
    keys = KeyPair.new()
    entry = Neighbour.parse({"name": name, "public_key": keys.public, "address": address})
    own = SiteConfig.parse({"name": name, "listen": listen or (address and _bound(address))})
    files = {
        folder / SECRET_FILE: keys.secret,
        folder / SITE_FILE: own.model_dump_json(include={"name", "listen", "neighbours"}, indent=2),
        folder / PUBLIC_FILE: entry.model_dump_json(exclude_none=True),
    }
    if taken := next(filter(os.path.lexists, files), None):
        raise ConfigError(f"{taken} exists, and a site's key is never replaced; choose another folder")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path, text in files.items():
            with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                print(text, file=file)
    except OSError as error:
        raise ConfigError(f"cannot write to {folder}: {error.strerror}") from None
    return entry


def _bound(address: str) -> str:
    """An IP address of this host stays. A name or a router's address does not say where the calls come in."""
    host, _, port = address.rpartition(":")
    host = "127.0.0.1" if host.lower() == "localhost" else host
    with suppress(ValueError, OSError):
        if not (ip := ip_address(host.strip("[]"))).is_loopback:
            with socket.socket(socket.AF_INET if ip.version == 4 else socket.AF_INET6) as probe:
                probe.bind((str(ip), 0))
        return f"{host}:{port}"
    return f"{'[::]' if host[0] == '[' else '0.0.0.0'}:{port}"
