"""A site's record of every step that it has begun to send. No checkpoint takes any of it back."""

import os
from collections import Counter
from collections.abc import Container
from pathlib import Path

from pydantic import Field, ValidationError

from deca_ds.config import Settings
from deca_ds.errors import ConfigError
from deca_ds.privacy.accounting import Mechanism


class _Entry(Settings):
    job: str
    rate: float = Field(gt=0, le=1)
    #: Zero stands for a whole run without privacy.
    noise: float = Field(ge=0)


class Ledger:
    """A line of JSON for each step."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def charge(self, job: str, mechanism: Mechanism) -> None:
        line = _Entry(job=job, rate=mechanism.rate, noise=mechanism.noise).model_dump_json().encode()
        try:
            with open(self.path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                    # A crash cut the last line short, so its step was never sent.
                    file.truncate(self.path.read_bytes().rfind(b"\n") + 1)
                file.write(line + b"\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise ConfigError(
                f"cannot write the privacy ledger {self.path}: {error.strerror}. Make its folder writable, or name "
                "a lasting file as 'ledger' in the site file"
            ) from None

    def steps(self, jobs: Container[str] | None = None) -> Counter[Mechanism]:
        """Of these jobs, or of all."""
        try:
            lines = Counter(self.path.read_bytes().split(b"\n")[:-1] if self.path.exists() else ())
            entries = [(_Entry.model_validate_json(line), count) for line, count in lines.items()]
        except (OSError, ValidationError) as error:
            reason = error.strerror if isinstance(error, OSError) else "a line is damaged"
            raise ConfigError(f"cannot read the privacy ledger {self.path}: {reason}. Restore it") from None
        found: Counter[Mechanism] = Counter()
        for entry, count in entries:
            found[Mechanism(entry.rate, entry.noise)] += count * (jobs is None or entry.job in jobs)
        return +found
