"""What a site does by itself once the joint run is over: fetch a model that it missed, and compare with its own."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from deca_ds.config import OF_PRIVACY, read_json
from deca_ds.errors import ConfigError
from deca_ds.sites.config import read_site_file
from deca_ds.sites.job import KEY, read_site
from deca_ds.training import comparison, defaults, display
from deca_ds.training.client_data import ClientData, load_data
from deca_ds.training.config import TrainConfig
from deca_ds.training.engines import Engine, engine_for
from deca_ds.training.evaluation import joined
from deca_ds.training.model_sharing import fetch_model
from deca_ds.training.output import Output
from deca_ds.training.preferences import objective_for
from deca_ds.training.pretrained import Pretrained
from deca_ds.training.rank_run import record_of
from deca_ds.training.resolve import resolve
from deca_ds.training.run_folder import RunFolder
from deca_ds.training.samples import Samples
from deca_ds.training.stored_settings import to_store
from deca_ds.world import World

logger = logging.getLogger("deca_ds")

#: The folder, within a run's, of the run on this site's data alone.
ALONE = "alone"


def is_finished(config: TrainConfig) -> bool:
    """Whether the output folder holds the result that this command asks for."""
    home = RunFolder(config.run.output)
    if not config.run.resume or home.successor.settings.exists() or not home.finished_steps():
        return False
    summary = read_json(home.summary)
    return [summary.get("length"), summary.get("job")] == [config.run.length, config.job and config.job.hash]


class OwnSite:
    """`world` is this site's ranks alone, among which every method is collective."""

    def __init__(self, config: TrainConfig, pretrained: Pretrained, world: World) -> None:
        self._config, self._pretrained, self._world = config, pretrained, world
        self._output = Output(config.run.model_copy(update={"resume": True, "overwrite": False}))

    def fetch_the_result(self) -> None:
        config, output, world, result = self._config, self._output, self._world, None
        assert config.job and config.run.site
        with output.claimed(world):
            folder = output.folder
            with world.together():
                if output.writes:
                    stored = read_json(folder.settings) if folder.wrote(folder.settings) else {}
                    if (stored or folder.model_files()) and stored.get(KEY) != config.job.model_dump(
                        mode="json"
                    ):
                        raise ConfigError(
                            f"{folder.path} holds a run of another job; choose another --output"
                        )
                    output.write(folder.settings, stored or to_store(config))
                    site = read_site(config.run.site, config.job)
                    sender, card = fetch_model(folder.model, site, config.job, config.run.timeout, base=False)
                    result = {"fetched_from": sender, "steps": card.steps, "dtype": card.settings["dtype"]}
                    result |= card.model_dump(include={"weights", "attendance", "privacy"})
            result = self._first(result)
            dtype, data, scores = result.pop("dtype"), self._data(None), []
            objective = objective_for(data.training, config.run.preference_beta, world)
            for model in (config.run.model, folder.model):
                with self._loaded(model, dtype) as engine:
                    objective.refer(engine.forward, data.evaluation)
                    scores.append(objective.evaluate(engine.forward, data.evaluation, world).overall)
            summary = result | record_of(config) | {"eval_before": scores[0], "eval": scores[1]}
            summary |= {"site": read_site_file(config.run.site).name, "links": config.job.edges}
            summary |= {"examples": [len(data.training)], "prompt": data.training.description}
            with world.together():
                # Costs are unknown: the launch that had them was lost.
                output.write(folder.summary, summary | {"sent_bytes": None, "peak_memory_bytes": None})
        if output.writes:
            display.conclude(summary, output.home.model)

    def compare(self, train: Callable[[TrainConfig, list[str] | None], None]) -> None:
        """`train` runs these settings with these labels."""
        config, world, home = self._config, self._world, self._output.home
        with world.together():
            held = [read_json(file) for file in (home.summary, home.settings)] if world.is_leader else None
        summary, stored = self._first(held)
        if "comparison" in summary:
            return
        labels, dtype = list(summary["prompt"].get("answers", ())) or None, stored["dtype"]
        if world.is_leader:
            logger.info("Training on this site's data alone, to compare.")
        gc.collect()
        dropped = {
            "site",
            "compare_alone",
            "client_weight",
            "passes",
            "rounds",
            "max_steps",
            "resume",
            "overwrite",
            *OF_PRIVACY,
        }
        settings = {name: value for name, value in config.given.items() if name not in dropped}
        # Its own model stays with the site, so it needs no privacy. It sees each example as often as the joint one did.
        passes = summary["steps"] * privacy["sample_rate"] if (privacy := summary.get("privacy")) else None
        settings |= {"passes": passes} if passes else {"max_steps": summary["steps"]}
        settings |= {
            "clients": 1,
            "dtype": dtype,
            "output": home.path / ALONE,
            "epsilon": "off",
            "privacy_unit": config.unit,
        }
        train(resolve(settings | {"resume" if config.run.resume else "overwrite": True}), labels)

        whole = self._data(labels).held_out
        examples = whole.select(np.sort(np.random.default_rng(0).permutation(len(whole))[: comparison.MOST]))
        samples, losses, answers = Samples(examples, self._pretrained.tokenizer), {}, {}
        models: dict[str, str | Path] = {
            "base": config.run.model,
            "alone": RunFolder(home.path / ALONE).model,
            "together": home.model,
        }
        objective = objective_for(examples, config.run.preference_beta, world)
        share = examples.select(slice(world.shard, None, world.shards))
        for name, model in models.items():
            with self._loaded(model, dtype) as engine:
                objective.refer(engine.forward, share)
                own, counts = objective.scored(engine.forward, share, world)
                answers[name] = samples.answers(engine.model, world.device, world.shards > 1)
            losses[name] = joined(own, len(examples), world)
        counts, truth = joined(counts, len(examples), world), np.maximum(examples.classes, 0) * bool(labels)
        with self._output.claimed(world), world.together():
            if self._output.writes:
                found = comparison.compare(losses, counts, truth, labels)
                found["samples"] = samples.described(**answers)
                self._output.write(home.summary, summary | {"comparison": found})
                display.compared(found)

    def _data(self, labels: list[str] | None) -> ClientData:
        return load_data(self._config, self._pretrained, self._world, labels)

    @contextmanager
    def _loaded(self, model: str | Path, dtype: str | None) -> Iterator[Engine]:
        """Sharded as in training, since a model may not fit one device."""
        gc.collect()  # the last engine holds itself
        world, size = self._world, self._pretrained.hidden_size
        config = replace(
            self._config, run=self._config.run.model_copy(update={"model": str(model), "dtype": dtype})
        )
        native = all(world.gather(defaults.has_native_bfloat16(world.device)).values())
        config = defaults.fit_settings(config, size, native, world.shards)
        engine = engine_for(config, size, world, defaults.optimizer_settings(config))
        yield engine
        engine.optimizer.release()

    def _first(self, value: Any) -> Any:
        return next(iter(self._world.gather(value).values()))
