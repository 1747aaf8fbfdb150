"""Gives the `TrainingArguments` that a script left unset the defaults that DECA has everywhere."""

import json
from pathlib import Path
from typing import Any

from deca_ds.adapters.factors import adaptable
from deca_ds.algorithm.schedule import warm_up_steps
from deca_ds.checkpoint import disk
from deca_ds.config import PREFERENCE_SCALE, DecaConfig, read_json
from deca_ds.model_status import status_of
from deca_ds.optimizer.rates import Scale

#: In a checkpoint, the defaults that its run was given. Those of format 1 have none, and were given none.
_FILE = "deca_defaults.json"
#: Beside each model of a private run.
_PRIVACY = "deca_privacy.json"


def choose_defaults(
    args: Any, model: Any, given: dict[str, Any], steps: int, checkpoint: str | None
) -> dict[str, Any] | None:
    """By the argument's name. `given` are the settings that the script gave DECA itself."""
    if checkpoint:
        file = Path(checkpoint, _FILE)
        return (
            {name: value for name, value in read_json(file).items() if _applies(args, name)}
            if file.exists()
            else None
        )
    config = DecaConfig.parse({"preset": given.get("preset", "default")})
    prefers = {"DPOConfig", "KTOConfig"} & {kind.__name__ for kind in type(args).__mro__}
    scale = given.get("lr_scale") or (PREFERENCE_SCALE if prefers else 1)
    ours = {
        "learning_rate": config.lr or scale * Scale.of(model).block_rate(_has_adapters(model, given)),
        "adam_beta1": config.betas[0],
        "max_grad_norm": config.max_grad_norm,
    }
    if not config.lr and _is_default(args, "learning_rate", given.get("lr", args.learning_rate)):
        ours["warmup_steps"] = warm_up_steps(steps)  # the default rate comes with its warm-up
    return {name: value for name, value in ours.items() if _applies(args, name)}


def stated_config(given: dict[str, Any]) -> DecaConfig:
    """Of the settings that the script gave DECA, those that Trainer has yet to fill in are left out."""
    stated = {name: value for name, value in given.items() if name != "rule" and "auto" not in str(value)}
    return DecaConfig.parse(stated)


def apply_defaults(defaults: dict[str, Any], args: Any, deepspeed: dict[str, Any]) -> None:
    """Also where they have already filled an "auto" of DeepSpeed's config."""

    def refill(section: Any) -> None:
        for key, value in section.items() if isinstance(section, dict) else enumerate(section):
            if isinstance(value, dict | list):
                refill(value)
            elif name := _FILLED_FROM.get(key):
                section[key] = (
                    defaults[name] if name in defaults and _is_default(args, name, value) else value
                )

    refill(deepspeed)
    for name, value in defaults.items():
        setattr(args, name, value)


def save_defaults(defaults: dict[str, Any], checkpoint: Path) -> None:
    checkpoint.mkdir(parents=True, exist_ok=True)
    disk.write_text(checkpoint / _FILE, json.dumps(defaults))


def save_privacy(spent: dict[str, Any] | None, folder: Path) -> None:
    if spent:
        folder.mkdir(parents=True, exist_ok=True)
        disk.write_text(folder / _PRIVACY, json.dumps(spent, indent=2))


def began_without_privacy(checkpoint: Path) -> bool:
    return not (checkpoint / _PRIVACY).exists()


_FILLED_FROM: dict[Any, str] = {
    "lr": "learning_rate",
    "warmup_max_lr": "learning_rate",
    "gradient_clipping": "max_grad_norm",
    0: "adam_beta1",  # of `betas`
}


def _has_adapters(model: Any, given: dict[str, Any]) -> bool:
    if deca := status_of(model).optimizer:
        return bool(deca.config.rank)
    if "rule" in given:
        return False
    rank = stated_config(given).rank
    trained = {
        name: tuple(getattr(p, "ds_shape", p.shape))
        for name, p in model.named_parameters()
        if p.requires_grad
    }
    return bool(adaptable(model, trained, rank))


def _applies(args: Any, name: str) -> bool:
    return not args.warmup_steps if name == "warmup_steps" else _is_default(args, name, getattr(args, name))


def _is_default(args: Any, name: str, value: Any) -> bool:
    """The very object that a class has as its default, which an equal number typed by the user is not."""
    return any(value is vars(kind).get(name) for kind in type(args).__mro__ if name in vars(kind))
