"""A run's settings as its folder and its model keep them. Only the folder's copy names any path."""

import glob
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from deca_ds.checkpoint.model_card import ModelCard
from deca_ds.config import read_json
from deca_ds.data.config import DataConfig
from deca_ds.sites.job import KEY
from deca_ds.training.config import TrainConfig
from deca_ds.training.run_folder import SETTINGS_KEYS, SUCCESSOR, RunFolder

#: The settings that may name a file or folder which a run reads.
INPUTS = ("model", "data", "eval_data", "deepspeed_config", "site")


def to_store(config: TrainConfig) -> dict[str, Any]:
    """With paths that work from any directory. A name that is no path here is the Hub's, or another host's."""

    def absolute(name: str) -> str:
        path = Path(name).expanduser()
        if path.is_absolute() or not (path.exists() or glob.glob(str(path), recursive=True)):
            return name
        # A file that is a link keeps its own name, whose suffix says what it holds.
        return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)

    settings: dict[str, Any] = config.flat() | (
        {KEY: config.job.model_dump(mode="json")} if config.job else {}
    )
    output = str(Path(settings["output"]).resolve())
    return _with_inputs(settings, absolute) | {"output": output, "written_in": output}


def spelled_out(settings: dict[str, Any]) -> dict[str, Any]:
    """A run's file of format 1 gets the settings that it had no names for."""
    unnamed = {
        "hold_out": "rows",
        "ignore": ["*"],
        "epsilon": "off",
        "gradient_rank": 0,
        "adapter_depth": 1.0,
    }
    unnamed |= {"adapter_rank": 0} if settings.get("signal") != "exact" else {}
    return unnamed | settings if settings.keys() >= SETTINGS_KEYS else settings


def read_settings(file: Path, resume: bool = False) -> dict[str, Any]:
    """Any file of `--config`. A run's own follows its folder, and so do inputs that have moved with that."""
    run = RunFolder(file.parent)
    in_place = file == run.settings and run.wrote(file) and (run.metrics.exists() or run.checkpoints.exists())
    values = read_json(
        run.successor.settings if in_place and resume and run.successor.settings.exists() else file
    )
    values = spelled_out(values)
    written_in = values.pop("written_in", None)
    if not in_place or not isinstance(stored := values.get("output"), str):
        return values
    here = run.path.resolve()
    if written_in and here.name == SUCCESSOR != Path(written_in).name:
        here = here.parent
    # Format 1 has only `output`, as it was typed.
    then = Path(written_in or stored)

    def found(name: str) -> str:
        if os.path.exists(name) or os.path.isabs(name) != then.is_absolute():
            return name
        moved = os.path.normpath(here / os.path.relpath(name, then))
        return moved if os.path.exists(moved) else name

    # An `output` that the user has edited stands. In format 1 that does not show, but a resume means this folder.
    follows = stored == written_in if written_in else resume
    return _with_inputs(values, found) | ({"output": str(here)} if follows else {})


def card_of(
    settings: dict[str, Any],
    steps: int,
    prompt: dict[str, Any],
    scores: dict[str, float],
    privacy: dict[str, Any] | None,
) -> ModelCard:
    """Scores on held-out rows are outside the guarantee of `privacy`, so such a card has none."""
    base, private = Path(settings["model"]), {*INPUTS, KEY, "output", *DataConfig.model_fields}
    on_hub = not (base.is_absolute() or base.is_dir())
    return ModelCard(
        base_model=settings["model"] if on_hub else base.resolve().name,
        base_on_hub=on_hub,
        steps=steps,
        prompt=prompt,
        data={name: settings.get(name) for name in DataConfig.model_fields},
        settings={name: value for name, value in settings.items() if name not in private},
        scores={} if privacy else scores,
        privacy=privacy,
    )


def _with_inputs(settings: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    def changed(value: Any) -> Any:
        return (
            list(map(changed, value))
            if isinstance(value, list)
            else change(value)
            if isinstance(value, str)
            else value
        )

    return {name: changed(value) if name in INPUTS else value for name, value in settings.items()}
