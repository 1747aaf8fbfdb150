"""Update rules. Each is one file that reads like its equations."""

from deca_ds.config import DecaConfig
from deca_ds.exchange.base import Exchange
from deca_ds.rules.adam import adam, adam_move
from deca_ds.rules.base import ActiveBlock, Rule
from deca_ds.rules.exact import Exact
from deca_ds.rules.gossip import Gossip
from deca_ds.rules.paper import Paper
from deca_ds.rules.tracking import Tracking

__all__ = ["ActiveBlock", "Exact", "Exchange", "Gossip", "Paper", "Rule", "Tracking", "adam", "adam_move"]

RULES: dict[str, type[Rule]] = {"exact": Exact, "tracking": Tracking, "paper": Paper, "none": Gossip}


def named_rule(config: DecaConfig, clients: int) -> Rule:
    """A lone client has nobody to agree with, but the paper's rule feeds its own steps to the moments too."""
    return RULES[config.signal if clients > 1 or config.signal == "paper" else "none"](config)
