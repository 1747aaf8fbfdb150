"""Scoring a model folder on a data file, in one process."""

from pathlib import Path
from typing import Any

from deca_ds.config import read_json
from deca_ds.data.config import DataConfig
from deca_ds.data.labels import all_labels
from deca_ds.data.source import Source
from deca_ds.fast import fast_step
from deca_ds.training import defaults
from deca_ds.training.evaluation import evaluate
from deca_ds.training.output import SETTINGS, SUMMARY
from deca_ds.training.pretrained import Pretrained, load_weights
from deca_ds.world import devices, local_worlds


def score(model_name: str, file: str, settings: dict[str, Any]) -> dict[str, float]:
    """A model that is still in its run's folder is prompted as it was trained, and with that run's labels."""
    run, trained_labels = Path(model_name).absolute().parent, []
    if Path(model_name).is_dir() and (run / SETTINGS).exists():
        saved = read_json(run / SETTINGS)
        settings = {name: saved.get(name) for name in DataConfig.model_fields} | settings
        if (run / SUMMARY).exists():
            trained_labels = list(read_json(run / SUMMARY)["prompt"].get("answers", ()))
    source = Source.open(file, DataConfig.parse(settings))
    pretrained = Pretrained.open(model_name)
    labels = source.labels and all_labels([source.labels, trained_labels])
    examples = source.encode(pretrained.tokenizer, labels, pretrained.context)

    device = devices.claim(0)
    dtype = defaults.dtype_for(pretrained.hidden_size, defaults.has_native_bfloat16(device))
    model = load_weights(model_name, dtype).to(device)
    fast_step(model)
    (world,) = local_worlds(1, device)
    try:
        return evaluate(model, examples, world).overall
    finally:
        world.close()
