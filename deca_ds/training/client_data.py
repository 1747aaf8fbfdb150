"""The data as one client sees it. A client opens no other client's file."""

from dataclasses import dataclass

import numpy as np

from deca_ds.data.examples import Examples
from deca_ds.data.labels import all_labels
from deca_ds.data.partition import set_aside, split, split_units
from deca_ds.data.source import Source
from deca_ds.errors import DataError
from deca_ds.training import meaning
from deca_ds.training.config import ROW, RunConfig, TrainConfig, of_client
from deca_ds.training.pretrained import Pretrained
from deca_ds.training.resolve import began_with
from deca_ds.world import World
from deca_ds.world.agreement import require_same


@dataclass(frozen=True)
class ClientData:
    training: Examples
    #: This rank's share of the evaluation examples.
    evaluation: Examples
    #: Those of all ranks.
    held_out: Examples
    #: Its share of those that choose the best step; none unless the run `validates`.
    validation: Examples
    #: Those to show answers to. Only from a file that all clients have, since reports are passed around.
    shown: Examples
    #: If rows are kept apart, the privacy unit of each training example.
    units: np.ndarray | None
    #: What a unit is called.
    unit: str
    #: The number of training examples of each client; in a private run, of units.
    sizes: list[int]
    #: The number of evaluation examples of all clients.
    evaluated: int
    #: How many of `held_out` have the input of a training example in this client's file.
    copies: int
    #: Whether each client is scored on examples of its own.
    own_evaluation: bool
    #: Each client's examples of each label. Only for a split file: a private file's counts stay with it.
    label_counts: list[dict[str, int]] | None


def units_of(source: Source, examples: Examples, unit: str | None) -> np.ndarray | None:
    if unit is None:
        return None
    return examples.lines if unit == ROW else source.units(unit, examples.lines)


def divided(examples: Examples, units: np.ndarray | None, run: RunConfig) -> list[Examples]:
    """One file, among the clients."""
    how = run.clients, run.dirichlet, run.seed
    return split(examples, *how) if units is None else split_units(examples, units, *how)


def load_data(
    config: TrainConfig, pretrained: Pretrained, world: World, labels: list[str] | None = None
) -> ClientData:
    """Collective across all clients, which learn each other's columns, label names and numbers of examples.

    `labels` are those to choose among beside the files' own.
    """
    run = config.run
    with world.together():
        files = [of_client(paths, world.client) for paths in (run.data, run.eval_data) if paths]
        sources = [Source.open(file, config.data) for file in files]
        facts = meaning.of_data(*sources) | {"resumed": bool(began_with(run))}
        if config.job:  # it lists all labels, and which of them this site has is its own affair
            facts |= {"labels": config.job.meaning["data"]["labels"], "evaluation labels": None}
    remedy = "Use the same tokenizer files everywhere"
    require_same(
        world, "their tokenizers", meaning.of_tokenizer(pretrained.tokenizer), remedy, quote=False, sites=True
    )
    with world.together():
        told = world.survey("their data", facts)
        labels = config.job.meaning["data"]["labels"] if config.job else labels
        lists = [each["labels"] for each in told] + [
            each["evaluation labels"] for each in told if each["evaluation labels"]
        ]
        # A job has been held against the data, and a checkpoint will be.
        if not (config.job or all(each["resumed"] for each in told)):
            names = [f"site {name}" for name in world.site.roll.names] if world.site else None
            meaning.require_same_data(
                {names[i] if names else f"client {i}": each for i, each in enumerate(told)}
            )
        labels = all_labels([*lists, *(source.labels for source in sources), *([labels] if labels else [])])
        parts = [pretrained.encode(source, labels, bool(config.unit)) for source in sources]
        given = parts[1] if run.eval_data else None
        training, evaluation, validation = set_aside(
            parts[0], given, run.seed, config.validates, run.hold_out, bool(config.unit)
        )
        units = units_of(sources[0], training, config.unit)
        copies = int(np.isin(evaluation.inputs, training.inputs).sum())

    common_training, common_evaluation = (
        len(paths) == 1 and not world.site for paths in (run.data, run.eval_data or run.data)
    )
    common = {
        "--data": common_training and training.fingerprint,
        "--eval-data": common_evaluation and evaluation.fingerprint,
    }
    remedy = "Clients that divide one file need the same copy of it. For private data, list a file per client"
    require_same(world, "the content of", common, remedy, quote=False)
    label_counts = None
    if common_training:
        portions = divided(training, units, run)
        training = portions[world.client]
        units = units_of(sources[0], training, config.unit)
        label_counts = [counts for portion in portions if (counts := portion.label_counts)] or None

    def share(examples: Examples, common: bool) -> Examples:
        ranks = world.transport.shards
        before, sharers = (sum(ranks[: world.client]), sum(ranks)) if common else (0, world.shards)
        return examples.select(slice(before + world.shard, None, sharers))

    shown = validation.select(slice(None if common_training else 0))
    held_out, evaluation, validation = (
        evaluation,
        share(evaluation, common_evaluation),
        share(validation, common_training),
    )
    count = len(np.unique(units)) if config.epsilon and units is not None else len(training)
    sizes = world.survey("their numbers of examples", count)
    evaluated, validated = map(
        sum, zip(*world.gather([len(evaluation), len(validation)]).values(), strict=True)
    )
    if config.validates and not validated:
        with world.together():
            raise DataError(
                "one example cannot serve both training and validation; add data, or --eval-every 0"
            )
    return ClientData(
        training,
        evaluation,
        held_out,
        validation,
        shown,
        units,
        "window of text" if sources[0].reader.running else config.unit or ROW,
        sizes,
        evaluated,
        copies,
        not common_evaluation,
        label_counts,
    )
