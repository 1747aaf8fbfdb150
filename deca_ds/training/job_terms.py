"""Making a job from a party's own model and data, and holding a site's to it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from deca_ds.algorithm.topology import build_topology
from deca_ds.checkpoint.base_model import folder_of, weights_hash
from deca_ds.config import OwnGraph
from deca_ds.data.labels import all_labels
from deca_ds.data.source import Source
from deca_ds.errors import ConfigError, DisagreementError
from deca_ds.optimizer.elastic import require_closing_average
from deca_ds.optimizer.planning import config_facts
from deca_ds.sites.config import Neighbour
from deca_ds.sites.job import Job
from deca_ds.training import meaning
from deca_ds.training.config import SITE_SETTINGS, TrainConfig
from deca_ds.training.pretrained import Pretrained, load_weights, open_config
from deca_ds.world import World
from deca_ds.world.agreement import differences, require_same

_OWN_LABELS, _UNLISTED = "its data has the labels", "its data has labels that the job does not list"


def make_job(config: TrainConfig, sites: Sequence[Neighbour], deadline: float) -> Job:
    """Of the data, it keeps the names of the columns and labels."""
    run, sites = config.run, sorted(sites, key=lambda site: site.name)
    require_closing_average(config.optimizer)
    config.check_privacy()
    if run.topology == "one-peer-exponential" or (isinstance(run.topology, OwnGraph) and run.topology.matrix):
        raise ConfigError(
            "links between sites have no direction and no weights; name another --topology, or give edges"
        )
    # On slow links every hop counts, and a sum sends as many bytes on either graph.
    few_hops = config.optimizer.gradient_rank and "topology" not in config.given
    graph = build_topology("complete" if few_hops else run.topology, len(sites), run.seed)
    links = [
        (one.name, other.name)
        for i, one in enumerate(sites)
        for other in (sites[j] for j in graph.neighbours(i) if j > i)
        if one.address or other.address
    ]
    pretrained, source = Pretrained.open(run.model), Source.open(run.data[0], config.data)
    labels = source.labels and all_labels([source.labels, list(source.shape.label_names.values())])
    pretrained.encode(source, labels)
    folder, local = _with_weights(run.model), Path(run.model).is_dir()
    settings = {name: value for name, value in config.flat().items() if name in config.given}
    settings["epsilon"] = config.epsilon or "off"
    settings = {name: value for name, value in settings.items() if name not in {*SITE_SETTINGS, "topology"}}
    return Job.parse(
        {
            # A path would mean nothing to the others, and may be private.
            "settings": settings | {"model": folder.resolve().name if local else run.model},
            "weights": weights_hash(folder),
            "revision": None if local else folder.name,
            "meaning": {
                "config": config_facts(open_config(run.model)),
                "tokenizer": meaning.of_tokenizer(pretrained.tokenizer),
                "data": meaning.of_data(source) | {"labels": labels},
            },
            "sites": sites,
            "links": links,
            "deadline": deadline,
        }
    )


def model_faults(job: Job, name: str, pretrained: Pretrained) -> Iterator[str]:
    if weights_hash(_with_weights(name)) != job.weights:
        revision = f"; the job's are those of the revision {job.revision}" if job.revision else ""
        yield f"its model has other weights{revision}"
    own = {"config": config_facts(open_config(name)), "tokenizer": meaning.of_tokenizer(pretrained.tokenizer)}
    for part, facts in own.items():
        if difference := differences(facts, job.meaning[part], common=True):
            yield f"its model's {part} differs in {difference}"


def data_faults(job: Job, sources: Sequence[Source]) -> Iterator[str]:
    wanted = job.meaning["data"]
    if difference := meaning.data_difference(meaning.of_data(sources[0]), wanted):
        yield f"its data differs in {difference}"
    elif unknown := sorted(
        {label for source in sources for label in source.labels or ()} - {*(wanted["labels"] or ())}
    ):
        known = meaning.listed(wanted["labels"] or [])
        yield f"{_OWN_LABELS} {meaning.listed(unknown)}, and the job only {known}"


def require_job(job: Job | None, config: TrainConfig, pretrained: Pretrained, world: World) -> None:
    """Collective among all sites, each of which hears what is wrong at any other."""
    assert world.site
    terms: dict[str, Any] = job.model_dump(mode="json") if job else {}
    terms = {"has a job": bool(job)} | terms.pop("settings", {}) | terms | {"meaning": None}
    remedy = "Give every site the same job file"
    require_same(world, "their jobs", terms, remedy, sites=True)
    if job is None:
        return
    require_same(world, "their jobs' hashes", {"hash": job.hash}, remedy, sites=True)
    run, faults = config.run, []
    with world.together():
        sources = [Source.open(files[0], config.data) for files in (run.data, run.eval_data) if files]
        if world.is_leader:
            faults = [*model_faults(job, run.model, pretrained), *data_faults(job, sources)]
    faults = next(iter(world.gather(faults).values()))
    # Labels that the job does not list are not public.
    told = [_UNLISTED if config.epsilon and fault.startswith(_OWN_LABELS) else fault for fault in faults]
    for site, theirs in enumerate(world.survey("whether they keep to the job", told)):
        if theirs := faults if site == world.client else theirs:
            raise DisagreementError(
                f"site {world.site.named([site])} does not keep to the job: {'; '.join(map(str, theirs))}. "
                "`deca-ds rehearse` there checks a remedy"
            )


def _with_weights(name: str) -> Path:
    """The model's folder. A model on the Hub may have to be downloaded first."""
    if not Path(name).is_dir():
        load_weights(name, "auto")  # which maps the files, and reads nothing
    return folder_of(name)
