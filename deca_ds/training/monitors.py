"""The run's metrics in TensorBoard, W&B, Comet or CSV files, through DeepSpeed's monitors.

The engines get no monitor: each would write one client's loss, all of them under one name and into one place.
"""

__lazy_modules__ = ["deca_ds.integrations.startup"]

import re
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from deca_ds.checkpoint import disk
from deca_ds.config import read_json
from deca_ds.errors import ConfigError
from deca_ds.integrations.startup import prepare_deepspeed
from deca_ds.training.config import RunConfig

#: Each section of DeepSpeed's file, and the package that it needs.
SECTIONS = {"tensorboard": "tensorboard", "wandb": "wandb", "comet": "comet_ml", "csv_monitor": "csv"}
ON_DISK = {"tensorboard", "csv_monitor"}


class Monitors:
    """Takes no notice of metrics until `start`, which only the rank that writes the results calls."""

    def __init__(self, run: RunConfig) -> None:
        file = read_json(run.deepspeed_config) if run.deepspeed_config else {}
        self._run = run
        self._sections = {name: file[name] for name in SECTIONS if (file.get(name) or {}).get("enabled")}
        self._master: Any = None

    def check(self) -> None:
        for name in self._sections:
            if not find_spec(SECTIONS[name]):
                raise ConfigError(
                    f"{self._run.deepspeed_config} enables '{name}'; type `pip install {SECTIONS[name]}`"
                )

    def start(self, folder: Path) -> None:
        if not self._sections:
            return
        for name in self._sections.keys() & ON_DISK:
            if not self._sections[name].get("output_path"):
                self._sections[name] |= {"output_path": str(folder / name)}
                self._sections[name].setdefault("job_name", "")
        # Not lazily, which on the Python 3.12 of GPU images would make every run need DeepSpeed.
        from deepspeed.monitor.config import get_monitor_config
        from deepspeed.monitor.monitor import MonitorMaster

        prepare_deepspeed()  # a client under FSDP2 has not yet
        try:
            self._master = MonitorMaster(get_monitor_config(self._sections))
        except Exception as error:  # each service has error types of its own
            raise ConfigError(f"cannot start the monitors of {self._run.deepspeed_config}: {error}") from None

    def record(self, step: int, metrics: Mapping[str, Any]) -> None:
        if self._master:
            self._master.write_events([(name, value, step) for name, value in _scalars(metrics)])


def monitor_files(folder: Path, first_metrics: bytes) -> Iterator[Path]:
    """Those that a run wrote into its folder, told from the user's by the metrics that they name."""
    for path in (folder / "tensorboard").rglob("events.out.tfevents.*"):
        if b"client_loss/client-0" in disk.head(path):
            yield path
    names = b"|".join(re.findall(rb'"(\w+)":', first_metrics)).decode()
    for path in (folder / "csv_monitor").rglob("*.csv"):
        named = re.fullmatch(
            rf"({names})|(?:{names})_(client-\d+)|eval_(loss|accuracy|macro_f1|examples)", path.stem
        )
        if named and disk.head(path).startswith(f"step,{named[named.lastindex or 0]}\r\n".encode()):
            yield path


def _scalars(metrics: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for name, value in metrics.items():
        if isinstance(value, list):
            value = {f"client-{client}": own for client, own in enumerate(value)}
        if isinstance(value, dict):
            yield from ((f"{name}/{part}", own) for part, own in _scalars(value))
        elif isinstance(value, int | float) and name != "step":
            yield name, value
