"""Clients in one process, whose weights are stored once for as long as they are identical."""

import copy
from collections.abc import Collection, Mapping

from torch import Tensor, nn

from deca_ds.algorithm.pieces import Piece
from deca_ds.sharding.replicated import Replicated

COMMON = "_deca_common"


def alias(model: nn.Module) -> nn.Module:
    """A copy of the model whose parameters share the original's memory."""
    twins = {id(p): nn.Parameter(p.data, p.requires_grad) for p in model.parameters()}
    twin = copy.deepcopy(model, twins)
    setattr(twin, COMMON, {name: parameter.data for name, parameter in model.named_parameters()})
    for module in twin.modules():
        module.register_load_state_dict_pre_hook(_unshare)
    return twin


def _unshare(module: nn.Module, state_dict: Mapping[str, Tensor], prefix: str, *_: object) -> None:
    """`load_state_dict` writes in place, which would change the other clients' weights too."""
    for name, parameter in module.named_parameters(recurse=False):
        loaded = state_dict.get(prefix + name)
        if loaded is not None and not parameter.equal(loaded.to(parameter)):
            parameter.data = parameter.data.clone()


class Aliased(Replicated):
    """Copies a parameter at the first write, and returns to the common one after a closing average."""

    shared = True

    def store(self, values: Mapping[Piece, Tensor]) -> None:
        for piece in values:
            parameter = self.parameters[piece.name]
            if parameter.data_ptr() == getattr(self.model, COMMON)[piece.name].data_ptr():
                parameter.data = parameter.data.clone()
        super().store(values)

    def agreed(self, names: Collection[str]) -> None:
        # No lock: every client writes the same values, and none reads the old ones after the average.
        for name in names:
            parameter = self.parameters[name]
            parameter.data = getattr(self.model, COMMON)[name].copy_(parameter.data)
