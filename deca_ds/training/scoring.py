"""Scoring a model folder on a data file, in one process."""

__lazy_modules__ = [
    "transformers.utils",
    "deca_ds.fast",
    "deca_ds.training.defaults",
    "deca_ds.training.preferences",
    "deca_ds.training.pretrained",
    "deca_ds.world",
    "deca_ds.world.devices",
]

import gc
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from transformers.utils import cached_file

from deca_ds.checkpoint.model_card import ModelCard
from deca_ds.checkpoint.model_folder import RECORD
from deca_ds.config import read_json
from deca_ds.data.config import DataConfig
from deca_ds.data.labels import all_labels
from deca_ds.data.source import Source
from deca_ds.errors import ConfigError
from deca_ds.fast import fast_step
from deca_ds.training.config import RunConfig
from deca_ds.training.defaults import dtype_for, has_native_bfloat16
from deca_ds.training.preferences import objective_for
from deca_ds.training.pretrained import Pretrained, load_weights
from deca_ds.training.run_folder import RunFolder
from deca_ds.training.stored_settings import card_of
from deca_ds.world import local_worlds
from deca_ds.world.devices import claim

logger = logging.getLogger("deca_ds")

#: Giving one of these settings drops the trained ones that cannot stand beside it.
_DISPLACES = {
    "template": {"text_columns"},
    "text_columns": {"template"},
    "label_column": {"answer_column"},
    "answer_column": {"label_column", "label_names"},
}


def score(
    model_name: str, file: str, settings: dict[str, Any], reference: str | None = None
) -> dict[str, float]:
    """A model that a run saved is prompted as it was trained, with that run's labels and dtype."""
    card = card_in(model_name)
    trained, prompt, dtype = (card.data, card.prompt, card.settings.get("dtype")) if card else ({}, {}, None)
    kept = (
        DataConfig.model_fields.keys()
        - {"encoding", "sheet"}
        - set().union(*(_DISPLACES.get(name, ()) for name in settings))
    )
    source = Source.open(
        file, DataConfig.parse({name: trained[name] for name in kept & trained.keys()} | settings)
    )
    if prompt and (source.shape.kind, list(source.shape.columns)) != (prompt["shape"], prompt["columns"]):
        logger.warning(
            f"{file} is read as {source.shape}; the model was trained on {prompt['shape']} "
            f"({', '.join(prompt['columns'])}). --text-columns chooses the columns."
        )
    pretrained = Pretrained.open(model_name)
    examples = pretrained.encode(
        source, source.labels and all_labels([source.labels, list(prompt.get("answers", ()))])
    )

    device = claim(0)
    dtype = dtype or dtype_for(pretrained.hidden_size, has_native_bfloat16(device))

    def loaded(name: str) -> Any:
        return fast_step(load_weights(name, dtype).to(device)).model

    (world,) = local_worlds(1, device)
    try:
        beta = (card.settings if card else {}).get(
            "preference_beta", RunConfig.model_fields["preference_beta"].default
        )
        objective = objective_for(examples, beta, world)
        if reference and not objective.has_reference:
            raise ConfigError(f"--reference is for preferences, and {file} has none; drop it")
        if objective.has_reference:
            if not (reference := reference or (card.base_model if card and card.base_on_hub else None)):
                raise ConfigError(
                    "preferences are scored against the model that the run began with; give --reference"
                )
            objective.refer(loaded(reference), examples)
            gc.collect()
        return objective.evaluate(loaded(model_name), examples, world).overall
    finally:
        world.close()


def card_in(name: str) -> ModelCard | None:
    record, run = Path(name, RECORD), RunFolder(Path(name).absolute().parent)
    if not Path(name).is_dir():
        with suppress(OSError, ValueError):  # opening the model will say what is wrong with its name
            record = Path(cached_file(name, RECORD))
    if record.is_file():
        try:
            return ModelCard.model_validate(read_json(record))
        except ValidationError:
            raise ConfigError(f"{record} is not as a run writes it; restore it, or remove it") from None
    # In format 1, only the run's folder describes its model.
    if Path(name).is_dir() and run.wrote(run.settings):
        prompt = read_json(run.summary)["prompt"] if run.wrote(run.summary) else {}
        return card_of(read_json(run.settings), 0, prompt, {}, None)
    return None
