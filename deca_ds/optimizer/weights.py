"""Writes blocks into the model: this client's own values, or the clients' average."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from deca_ds.errors import DivergedError
from deca_ds.gossip.network import Network
from deca_ds.model_status import status_of
from deca_ds.sharding.state import BlockState, FlatBlock

#: Blocks in which clients differ, by index, each with its state if it is the one being visited.
Apart = Mapping[int, BlockState | None]


class Weights:
    def __init__(
        self, model: nn.Module, flats: Sequence[FlatBlock], network: Network, *, alone: bool
    ) -> None:
        """Sites save and evaluate `alone`, whenever each likes. Their agreed model is that of the last block's end."""
        self._alone = alone
        self.flats = flats
        #: While the model holds the average for a moment: this client's own values of finished blocks.
        self.set_aside: dict[FlatBlock, Tensor] = {}
        self._model = model
        self._network = network

    def store(self, flat: FlatBlock, values: Tensor, final_at: int | None = None) -> None:
        """Values that no master copy backs any more are final: they are rounded without bias, keyed by step."""
        flat.store(values, None if final_at is None else f"{self._network.config.seed}:{final_at}")
        status_of(self._model).changed(flat.block.names)

    def close(self, index: int, state: BlockState, step: int) -> None:
        flat = state.flat
        if not self._network.config.closing_average:
            self.store(flat, state.master, step)
            return
        self.store(flat, self.mean(index, state, step), step)
        flat.shards.agreed(flat.block.names)

    def mean(self, index: int, state: BlockState, step: int) -> Tensor:
        """Prepared in scratch space, so that a broken link leaves the master weights whole."""
        scratch = state.gradient.copy_(state.master)
        mean = self._network.average(scratch, state.flat.ranges, index, step, state.start)
        if not mean.sum().isfinite():
            raise DivergedError(
                f"the clients' weights of {state.flat.block.name} are no longer finite; lower the learning rate"
            )
        return mean

    def average(self, apart: Apart, step: int) -> None:
        for index, state in apart.items():
            flat = self.flats[index]
            if not self._alone:
                values, start = (state.master.clone(), state.start) if state else (flat.load(), None)
                self.store(flat, self._network.average(values, flat.ranges, index, step, start), step)
            elif state and state.start is not None:
                self.store(flat, state.start)

    def own(self, apart: Apart) -> dict[FlatBlock, Tensor]:
        finished = (self.flats[index] for index, state in apart.items() if not state)
        return {flat: flat.load_compact("cpu") for flat in finished}

    def keep_own(self, apart: Apart) -> None:
        self.set_aside = self.own(apart)

    def restore_own(self, apart: Apart) -> None:
        for index, state in apart.items():
            self.store(self.flats[index], state.master if state else self.set_aside.pop(self.flats[index]))

    def average_entries(self, state_dict: Mapping[str, Tensor], apart: Apart, step: int) -> dict[str, Tensor]:
        """Among each client's rank 0 alone, from whole tensors."""
        result = dict(state_dict)
        blocks = {name: index for index in apart for name in self.flats[index].block.names if not self._alone}
        means: dict[int, Tensor] = {}
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            if name in blocks and name in result:
                own = result[name]
                values = own.to(self.flats[0].device, torch.float32, copy=True).reshape(-1)
                mean = self._network.average_among_first_ranks(values, blocks[name], step)
                means[id(parameter)] = mean.view(own.shape).to(own)
            if name in result and id(parameter) in means:
                result[name] = means[id(parameter)]
        return result
