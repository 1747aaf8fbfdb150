"""Merges the sources of settings: a flag beats the config file, which beats DeepSpeed's file."""

from collections.abc import Container
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from deca_ds.config import DecaConfig, read_json, require_kept_privacy
from deca_ds.data.config import DataConfig
from deca_ds.errors import ConfigError
from deca_ds.sites.job import KEY, parse_job
from deca_ds.training import zero_config
from deca_ds.training.config import GROUPS, ROW, SITE_SETTINGS, RunConfig, TrainConfig
from deca_ds.training.run_folder import RunFolder
from deca_ds.training.stored_settings import read_settings, spelled_out

_GROUP_OF = {
    name: group
    for group, (settings, hidden) in GROUPS.items()
    for name in settings.model_fields
    if name not in hidden
}
#: Of the run's own settings, those that a resume may not change. The length, the batch and the ranks may.
_KEPT = {
    "dtype",
    "frozen_int8",
    "freeze",
    "freeze_embeddings",
    "seed",
    "eval_every",
    "hold_out",
    "privacy_unit",
    "preference_beta",
}


def resolve(flags: dict[str, Any], file: Path | None = None) -> TrainConfig:
    """Validate everything, and note each value that a stronger source replaced."""
    sources = [("the command line", flags)]
    job, stored = None, {}
    if file is not None:
        stored = read_settings(file, bool(flags.get("resume")))
        job = parse_job(stored.pop(KEY), file) if KEY in stored else None
        if job and (foreign := job.settings.keys() & (SITE_SETTINGS - {"model"})):
            raise ConfigError(f"{file}: a job cannot set '{foreign.pop()}', which is each site's own")
        sources.insert(0, (str(file), (job.settings if job else {}) | stored))
    deepspeed = {}
    if path := _merge(sources).get("deepspeed_config"):
        deepspeed = read_json(Path(str(path)))
        sources.insert(0, (str(path), zero_config.stated_settings(deepspeed, str(path))))
    values = _merge(sources)
    if job and not values.get("site"):
        raise ConfigError(f"{file} is a job between sites; add --site with this party's site.json")
    run, data, optimizer = _parse(values)
    if job:
        # A run's own file spells out what was fitted to it.
        terms = stored if "clients" in stored else job.settings
        own = {name: value for name, value in values.items() if name in SITE_SETTINGS}
        agreed = TrainConfig(*_parse(_merge([("", terms | own)])), {}, {}).flat()
        for name, value in TrainConfig(run, data, optimizer, {}, {}).flat().items():
            if value != agreed[name] and name in values:
                raise ConfigError(
                    f"the job fixes '{name}' ({'its default' if agreed[name] is None else agreed[name]}) for all "
                    f"sites. Drop {value}, or make a new job"
                )

    notices = []
    final = TrainConfig(run, data, optimizer, deepspeed, values).flat()
    for name in values.keys() & final.keys() - ({"model"} if job else set()):
        *losers, (winner, _) = [source for source in sources if source[1].get(name) is not None]
        notices += [
            f"{name} = {final[name]} from {winner} overrides {stated[name]} from {loser}."
            for loser, stated in losers
            if stated[name] not in (final[name], values[name]) and [stated[name]] != final[name]
        ]
    if optimizer.lr_schedule and deepspeed.pop("scheduler", None):
        notices.append(f"lr_schedule = {optimizer.lr_schedule} overrides the scheduler in {path}.")
    scheduler = deepspeed.get("scheduler", {}).get("type")
    if scheduler in ("OneCycle", "LRRangeTest") and any("lr" in stated for _, stated in sources[1:]):
        raise ConfigError(f"the scheduler {scheduler} in {path} sets its own rates; drop it or 'lr'")
    return TrainConfig(run, data, optimizer, deepspeed, values, tuple(sorted(notices)), file, job)


def began_with(run: RunConfig) -> dict[str, Any]:
    """The settings of the run that is to be resumed, if this host has them. Every format spells all of them out."""
    home = RunFolder(run.output)
    folders = (folder for folder in (home.successor, home) if run.resume and folder.wrote(folder.settings))
    return next((spelled_out(read_json(folder.settings)) for folder in folders if folder.saved()), {})


def continuing(
    config: TrainConfig, earlier: dict[str, Any], given_elsewhere: Container[str] = ()
) -> TrainConfig:
    """What is left unset stays as the run began, whatever the defaults and presets have become.

    What another host's command gives may be that host's own, such as its 'client_weight'.
    """
    if earlier.get("epsilon") and config.optimizer.epsilon:
        require_kept_privacy(began=earlier["epsilon"] != "off", now=bool(config.epsilon))
    if earlier.get("preset") != config.optimizer.preset:
        earlier = {"epsilon": earlier.get("epsilon")}
    kept = {
        name: value
        for name, value in earlier.items()
        if value is not None
        and name not in given_elsewhere
        and (name in _KEPT or _GROUP_OF.get(name, "run") != "run")
    }
    if not kept:
        return config
    run, data, optimizer = _parse(kept | config.given)
    return replace(config, run=run, data=data, optimizer=optimizer)


def _merge(sources: list[tuple[str, dict[str, Any]]]) -> dict[str, Any]:
    for source, values in sources:
        for name in values.keys() - _GROUP_OF.keys():
            close = get_close_matches(name, _GROUP_OF, n=1)
            hint = f"did you mean '{close[0]}'?" if close else "see `deca-ds train --help`"
            raise ConfigError(f"unknown setting '{name}' in {source} ({hint})")
    return {name: value for _, values in sources for name, value in values.items() if value is not None}


def _parse(values: dict[str, Any]) -> tuple[RunConfig, DataConfig, DecaConfig]:
    def of(group: str) -> dict[str, Any]:
        return {name: value for name, value in values.items() if _GROUP_OF[name] == group}

    run = RunConfig.parse(of("run"))
    shared = run.model_dump(include={"topology", "seed"})
    data = DataConfig.parse(of("data"))
    if (
        (unit := run.privacy_unit)
        and unit not in (ROW, *(data.ignore or ()))
        and not (data.template or data.text_columns)
    ):
        data = data.model_copy(
            update={"ignore": [*(data.ignore or ()), unit]}
        )  # or it might pass for the text
    return run, data, DecaConfig.parse(of("optimizer") | shared)
