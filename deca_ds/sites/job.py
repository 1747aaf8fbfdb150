"""A job: all that the sites of a run must have in common, in one file that each party reads and keeps."""

import hashlib
import json
from pathlib import Path
from typing import Any, Literal, Self

import networkx as nx
from pydantic import Field, model_validator

from deca_ds.config import Settings, read_json
from deca_ds.errors import ConfigError
from deca_ds.sites.config import MAX_SITES, Name, Neighbour, Site, SiteConfig, read_keys, read_site_file

#: The one key of a job file. A run's `run_config.json` has it beside its settings.
KEY = "job"
#: What sites tell each other outside the privacy budget.
PUBLIC = ("the names of the columns and labels", "each site's number of training rows or units")


class Job(Settings):
    format: Literal[1] = 1
    #: Those of `deca-ds train` that were given when it was made. The others have their defaults.
    settings: dict[str, Any]
    #: The hash of the base model's weights, and its commit if it is on the Hub.
    weights: str = Field(pattern=r"^[0-9a-f]{64}$")
    revision: str | None = None
    #: What the tokens and labels mean.
    meaning: dict[str, Any]
    public: tuple[str, ...] = PUBLIC
    #: In the order of their names.
    sites: list[Neighbour] = Field(min_length=2, max_length=MAX_SITES)
    links: list[tuple[Name, Name]]
    deadline: float = Field(60, ge=0.1)

    @model_validator(mode="after")
    def _check_sites(self) -> Self:
        parts = ("config", "tokenizer", "data")
        if "model" not in self.settings or not all(
            isinstance(self.meaning.get(part), dict) for part in parts
        ):
            raise ValueError("the job is not as `deca-ds job make` wrote it; make it again")
        if self.public != PUBLIC:
            raise ValueError("'public' only says what the sites tell each other, and cannot be changed")
        addresses = {site.name: site.address for site in self.sites}
        for field in ("name", "public_key", "address"):
            values = [value for site in self.sites if (value := getattr(site, field))]
            if twice := next((value for value in values if values.count(value) > 1), None):
                raise ValueError(f"two sites have the {field} {twice}; every site needs its own")
        for link in self.links:
            if len(addresses.keys() & set(link)) != 2 or not any(map(addresses.get, link)):
                raise ValueError(f"the link {' - '.join(link)} must join two sites, one with an address")
        pieces = sorted(
            nx.connected_components(nx.compose(nx.empty_graph(addresses), nx.Graph(self.links))), key=len
        )
        if len(pieces) > 1:
            raise ValueError(
                f"no link leads to {', '.join(sorted(pieces[0]))}, and sites without an address cannot dial each "
                "other. Take another --topology, such as complete, or give more sites an address"
            )
        return self

    @property
    def hash(self) -> str:
        """Of its content, however the file is laid out."""
        return hashlib.sha256(json.dumps(self.model_dump(mode="json"), sort_keys=True).encode()).hexdigest()

    @property
    def edges(self) -> list[tuple[int, int]]:
        names = [site.name for site in self.sites]
        return [(names.index(one), names.index(other)) for one, other in self.links]

    def site(self, own: SiteConfig) -> Site:
        """An address in the site's own file stands, since a neighbour may be reached in another way from there."""
        key, routes = read_keys(own).public, {other.public_key: other.address for other in own.neighbours}
        me = next((site for site in self.sites if site.public_key == key), None)
        if me is None or me.name != own.name:
            raise ConfigError(
                f"the job does not list this site, {own.name}, with its key {key}. Send its public.json to whoever "
                "makes the job"
            )
        if me.address and not own.listen:
            raise ConfigError(
                f"the job has others dial {me.name} at {me.address}; add 'listen' to its site file"
            )
        near = {name for link in self.links if me.name in link for name in link}
        others = [
            site.model_copy(update={"address": routes.get(site.public_key) or site.address})
            for site in self.sites
            if site is not me
        ]
        return Site.parse(
            dict(own)
            | {"neighbours": [site for site in others if site.name in near], "deadline": self.deadline}
            | {"further": [site for site in others if site.name not in near], "job": self.hash}
        )


def parse_job(content: Any, source: Path) -> Job:
    if not isinstance(content, dict):
        raise ConfigError(f"{source} is no job file; `deca-ds job make` writes one")
    try:
        return Job.parse(content)
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from None


def read_job(path: Path) -> Job:
    return parse_job(read_json(path).get(KEY), path)


def read_site(path: Path, job: Job | None = None) -> Site:
    """Without a job, the file itself must list the neighbours."""
    own = read_site_file(path)
    try:
        return job.site(own) if job else Site.parse(dict(own))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
