"""Which client this process belongs to, and how it reaches the others."""

from deca_ds.world.joining import current_world, join, join_own_site, join_sites
from deca_ds.world.view import World, local_worlds

__all__ = ["World", "current_world", "join", "join_own_site", "join_sites", "local_worlds"]
