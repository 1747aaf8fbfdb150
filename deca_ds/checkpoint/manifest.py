"""The format of a checkpoint.

    checkpoints/client-0/step-00000120-5f3a9c1e/
        rank-0.json                    the manifest; written last, so a rank's part exists once this does
        rank-0.optimizer.safetensors   the active block's master, moments and compression state
        rank-0.cache.safetensors       the prefix cache, whose round-off later steps depend on
        rank-0.block-3.safetensors     this rank's slices of a block that has changed since the run began

The suffix names the launch that wrote the folder, so parts from two launches never mix.
"""

import hashlib
import json
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from deca_ds.checkpoint import disk
from deca_ds.errors import CheckpointError

VERSION = 1
OPTIMIZER, CACHE = "optimizer", "cache"
_FOLDER = re.compile(r"step-(\d{8,})-[0-9a-f]{8}")


class DamagedError(CheckpointError):
    """A file is not what was written."""


class Manifest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    step: NonNegativeInt
    shard: NonNegativeInt
    #: How parameters are cut, and among how many ranks.
    layout: tuple[str, PositiveInt]
    #: What a resumed run must have in common with this one.
    identity: dict[str, Any]
    #: The training loop's own state.
    progress: dict[str, Any]
    #: The optimizer's state, less its tensors.
    optimizer: dict[str, Any]
    #: SHA-256 of each tensor file.
    parts: dict[Annotated[str, Field(pattern=r"^(optimizer|cache|block-\d+)$")], str]
    #: This rank's range of each saved parameter, flattened.
    spans: dict[str, tuple[NonNegativeInt, NonNegativeInt]]

    def write(self, folder: Path) -> None:
        content = self.model_dump()
        document = {"version": VERSION, "sha256": _digest(content), "content": content}
        disk.write_text(manifest_path(folder, self.shard), json.dumps(document))

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        try:
            document = json.loads(path.read_bytes())
            if document["version"] != VERSION:
                raise DamagedError(
                    f"{path} has format version {document['version']!r}, and this deca-ds reads {VERSION}"
                )
            if document["sha256"] != _digest(document["content"]):
                raise DamagedError(f"{path} was altered: its checksum does not match")
            return cls.model_validate(document["content"])
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            raise DamagedError(f"{path} is damaged or unreadable ({type(error).__name__})") from None

    def verify(self, folder: Path) -> None:
        for part, expected in self.parts.items():
            path = part_path(folder, self.shard, part)
            try:
                found = checksum(path)
            except OSError as error:
                raise DamagedError(f"{path} cannot be read: {error.strerror}") from None
            if found != expected:
                raise DamagedError(f"{path} is truncated or altered: its checksum does not match")


def folder_name(step: int, launch: str) -> str:
    return f"step-{step:08d}-{launch}"


def step_of(name: str) -> int:
    return int(name.split("-")[1])


def folders(home: Path) -> list[Path]:
    """One client's checkpoints, complete or not."""
    return sorted(path for path in home.glob("step-*") if _FOLDER.fullmatch(path.name))


def manifest_path(folder: Path, shard: int) -> Path:
    return folder / f"rank-{shard}.json"


def part_path(folder: Path, shard: int, part: str) -> Path:
    return folder / f"rank-{shard}.{part}.safetensors"


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
