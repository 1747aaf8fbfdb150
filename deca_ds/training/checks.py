"""What can be found wrong with a run in a moment, before any process starts or any weight is read."""

from collections.abc import Iterable
from pathlib import Path

from deca_ds.algorithm.topology import build_topology
from deca_ds.data.source import check
from deca_ds.errors import ConfigError, DataError
from deca_ds.sites.job import read_site
from deca_ds.training.config import TrainConfig, of_client
from deca_ds.training.output import Output
from deca_ds.training.resolve import began_with, continuing

_ELSEWHERE = "If {} names it, start where that run was started, or give today's path with {}"


def check_inputs(config: TrainConfig, clients: Iterable[int]) -> None:
    """Looks only at the files of `clients`."""
    run = config.run
    Output(run).check(config.file)
    if run.site:
        read_site(run.site, config.job)
    build_topology(run.topology, run.clients, run.seed)
    files = [of_client(paths, client) for client in clients for paths in (run.data, run.eval_data) if paths]
    earlier = began_with(run)
    continued = continuing(config, earlier)
    if earlier or not run.resume:  # or else another host may hold the settings that the run began with
        continued.check_privacy()
    reading = continued.data
    for file in dict.fromkeys(files):
        try:
            shape = check(file, reading)
        except DataError as error:
            if config.file and str(error).endswith("does not exist"):
                raise DataError(
                    f"{error}. {_ELSEWHERE.format(config.file, '--data or --eval-data')}"
                ) from None
            raise
        if run.dirichlet and shape.kind != "labelled":
            raise DataError(
                f"--dirichlet skews labels, and {file} has none; drop it, or give a file per client"
            )
    if config.job and not config.job.revision and not Path(run.model).is_dir():
        raise ConfigError(
            f"the job begins from a model folder, and {run.model} is none; give your copy with --model"
        )
    # Anything else may be a name on the Hub.
    if not Path(run.model).is_dir() and (run.model[0] in "./~" or run.model.count("/") > 1):
        remedy = f". {_ELSEWHERE.format(config.file, '--model')}" if config.file else ""
        raise ConfigError(f"there is no model folder {run.model}{remedy}")
