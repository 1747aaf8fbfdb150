"""A finished model from one site to another."""

import logging
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from pydantic import BaseModel, Field, NonNegativeInt
from safetensors import SafetensorError

from deca_ds.checkpoint import model_folder
from deca_ds.checkpoint.base_model import SIDE_FILES, weight_files, weights_hash
from deca_ds.checkpoint.model_card import ModelCard
from deca_ds.errors import CheckpointError, ConfigError
from deca_ds.sites import handover
from deca_ds.sites.config import Site
from deca_ds.sites.job import Job
from deca_ds.training.scoring import card_in

logger = logging.getLogger("deca_ds")

_NAME = re.compile(r"(additional_chat_templates/)?\w[\w.-]*")


class Offer(BaseModel):
    card: ModelCard
    #: Their sizes, by name.
    files: dict[str, NonNegativeInt] = Field(max_length=10_000)


def serve_model(folder: Path, site: Site, until: Callable[[], bool]) -> None:
    """Only files that came with the model, and its card without this site's scores."""
    if (card := card_in(str(folder))) is None:
        raise ConfigError(
            f"{folder} holds no model that a run saved; finish the run, or use `deca-ds export`"
        )
    weights = weights_hash(folder)
    if card.weights not in (None, weights):
        raise CheckpointError(f"the weights in {folder} are not those that the run saved; restore them")
    paths = {str(path.relative_to(folder)): path for path in model_folder.written(folder, unrecorded=True)}
    paths = {name: path for name, path in paths.items() if _may_travel(name)}
    sizes = {name: path.stat().st_size for name, path in paths.items()}
    offer = Offer(card=card.model_copy(update={"scores": {}, "weights": weights}), files=sizes)
    names = ", ".join(sorted(other.name for other in (*site.neighbours, *site.further)))
    logger.info(f"Serving {folder} to {names}. Ctrl-C ends this.")
    handover.serve(site, card.job or "", offer.model_dump_json().encode(), list(paths.values()), until)


def fetch_model(
    folder: Path, site: Site, job: Job | None, timeout: float, *, base: bool
) -> tuple[str, ModelCard]:
    """The job's result, or else its `base` model. Returns the site that sent it too."""

    def suits(description: bytes) -> bool:
        with suppress(ValueError):
            card = Offer.model_validate_json(description).card
            return job is None or card.job == job.hash or (base and card.weights == job.weights)
        return False

    with handover.download(site, suits, timeout) as download:
        offer, sender = Offer.model_validate_json(download.description), download.name
        if refused := [name for name in offer.files if not _may_travel(name)]:
            raise CheckpointError(f"{sender} offers {refused[0]!r:.80}, which is no file of a model")
        size = sum(offer.files.values())
        logger.info(f"Fetching {size:,} bytes from {sender}.")
        with model_folder.replacing(folder, offer.card) as draft:
            if (free := shutil.disk_usage(draft).free) < size:
                raise ConfigError(f"the model takes {size:,} bytes, and {folder.parent} has {free:,} free")
            for number, (name, length) in enumerate(offer.files.items(), 1):
                (draft / name).parent.mkdir(exist_ok=True)
                with (draft / name).open("wb") as file:
                    download.fetch(number, length, file)
            if not _is_whole(draft, offer):
                raise CheckpointError(
                    f"the weights that {sender} sent do not have their hash; fetch them again"
                )
    return sender, offer.card


def _may_travel(name: str) -> bool:
    """No code, and no pickle."""
    known = model_folder.MODEL_FILE.fullmatch(name) or any(
        fnmatchcase(name, pattern) for pattern in SIDE_FILES
    )
    return bool(known and _NAME.fullmatch(name) and not name.endswith(".py"))


def _is_whole(folder: Path, offer: Offer) -> bool:
    with suppress(
        OSError, ValueError, LookupError, TypeError, AttributeError, StopIteration, SafetensorError
    ):
        files = weight_files(folder)
        if all(file.suffix == ".safetensors" and file.parent == folder for file in files):
            return weights_hash(folder) == offer.card.weights
    return False
