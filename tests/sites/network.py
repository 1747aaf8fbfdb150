"""Sites as threads, with real links."""

import torch

from deca_ds.sites.job import read_site
from deca_ds.sites.transport import SiteTransport
from deca_ds.transport.lone import LoneTransport
from deca_ds.world import World


def site_world(file, timeout=60):
    device = torch.device("cpu")
    return World(SiteTransport(read_site(file), LoneTransport(device), "127.0.0.1", device, timeout), device)
