"""The data as one client sees it. A client opens no other client's file."""

from dataclasses import dataclass

from deca_ds.data.examples import Examples
from deca_ds.data.labels import all_labels
from deca_ds.data.partition import set_aside, split
from deca_ds.data.source import Source
from deca_ds.errors import DataError
from deca_ds.training.config import TrainConfig, of_client
from deca_ds.training.pretrained import Pretrained
from deca_ds.world import World
from deca_ds.world.agreement import require_same


@dataclass(frozen=True)
class ClientData:
    training: Examples
    #: This rank's share of the evaluation examples.
    evaluation: Examples
    #: Its share of those that choose the best step; none unless the run `validates`.
    validation: Examples
    #: Those to show answers to. Only from a file that all clients have, since reports are passed around.
    shown: Examples
    #: The number of training examples of each client.
    sizes: list[int]
    #: The number of evaluation examples of all clients.
    evaluated: int
    #: Whether each client is scored on examples of its own.
    own_evaluation: bool
    #: Each client's examples of each label. Only for a split file: a private file's counts stay with it.
    label_counts: list[dict[str, int]] | None


def load_data(config: TrainConfig, pretrained: Pretrained, world: World) -> ClientData:
    """Collective across all clients, which learn each other's label names and numbers of examples."""
    run = config.run
    with world.together():
        files = [of_client(paths, world.client) for paths in (run.data, run.eval_data) if paths]
        sources = [Source.open(file, config.data) for file in files]
        own_labels = all_labels(source.labels for source in sources)
    with world.together():
        labels = all_labels(world.survey("their labels", own_labels))
        parts = [pretrained.encode(source, labels) for source in sources]
        given = parts[1] if run.eval_data else None
        training, evaluation, validation = set_aside(parts[0], given, run.seed, config.validates)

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
        portions = split(training, run.clients, run.dirichlet, run.seed)
        training = portions[world.client]
        label_counts = [counts for portion in portions if (counts := portion.label_counts)] or None

    def share(examples: Examples, common: bool) -> Examples:
        ranks = world.transport.shards
        before, sharers = (sum(ranks[: world.client]), sum(ranks)) if common else (0, world.shards)
        return examples.select(slice(before + world.shard, None, sharers))

    shown = validation.select(slice(None if common_training else 0))
    evaluation, validation = share(evaluation, common_evaluation), share(validation, common_training)
    sizes = world.survey("their numbers of examples", len(training))
    evaluated, validated = map(
        sum, zip(*world.gather([len(evaluation), len(validation)]).values(), strict=True)
    )
    if config.validates and not validated:
        with world.together():
            raise DataError(
                "one example cannot serve both training and validation; add data, or --eval-every 0"
            )
    return ClientData(
        training, evaluation, validation, shown, sizes, evaluated, not common_evaluation, label_counts
    )
