"""When frozen layers are replayed from CUDA graphs.

Python needs about 2 ms to launch a layer's hundred kernels, which on a short batch is longer than they run.
"""

import logging
import math
import threading
from typing import Any

import torch
from torch import Tensor, nn

from deca_ds.adapters.adapter import adapter_of
from deca_ds.fast import attention, forward_override, ops
from deca_ds.fast.families import Family
from deca_ds.fast.layers import Context
from deca_ds.fast.recording import Pool, Recording
from deca_ds.model_status import status_of

logger = logging.getLogger("deca_ds")

REPLAYING = {"cuda"}
#: Tokens times a layer's parameters: with fewer, padding costs nothing; with more, an H100 hides the launches.
_LEAST_WORK, _MOST_WORK = 2**31, 2**38
_FEWEST_TOKENS = 128
#: Of the device's memory, for the graphs' activations.
_SHARE = 1 / 8
_STOCK = ("torch.nn.modules.", "transformers.")


class Replays:
    def __init__(self, model: Any, family: Family) -> None:
        self._layers = layers = list(getattr(model.base_model, family.stack))
        self._forward, self._status, config = family.layer, status_of(model), model.config
        self._head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._modules = [list(layer.modules()) for layer in layers]
        # Other code may read a value back, or gather weights into new memory.
        self._possible = not any(
            not type(module).__module__.startswith(_STOCK)
            or forward_override.is_foreign(module)
            or any(
                hasattr(p, "ds_id") or type(p) is not nn.Parameter for p in module.parameters(recurse=False)
            )
            for modules in self._modules
            for module in modules
        )
        matrices = [[p.shape for p in layer.parameters() if p.ndim == 2] for layer in layers]
        self._parameters = max(1, sum(map(math.prod, matrices[0])))
        #: Numbers that a token leaves for backward, at the most.
        self._activations = sum(sum(shape) for shapes in matrices for shape in shapes)
        self.frozen: list[bool] = []
        self.recordings: dict[tuple[int, int], Recording] = {}
        self._facts: list[Any] = []

    def survey(self) -> bool:
        """Whether this pass may replay. Forgets the graphs if anything that they hold has moved."""
        if (
            not self._possible
            or threading.current_thread() is not threading.main_thread()  # a simulated client
            or any(getattr(layer, "gradient_checkpointing", False) for layer in self._layers)
            or torch._C._autograd._top_saved_tensors_default_hooks(True)
        ):
            return False
        facts: list[Any] = [torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")]
        self.frozen = []
        for modules in self._modules:
            parameters = [p for module in modules for p in module._parameters.values() if p is not None]
            self.frozen.append(not any(p.requires_grad for p in parameters))
            facts += [*map(Tensor.data_ptr, parameters), *map(adapter_of, modules)]
        if facts != self._facts:
            self._facts, self.recordings = facts, {}
        return any(self.frozen)

    def fitting(self, hidden: Tensor, context: Context) -> Recording | None:
        stream, (free, total) = context.stream, (0, 0)
        size = _rounded_up(max(stream.length, _FEWEST_TOKENS, _LEAST_WORK // self._parameters))
        key = size, 1 << max(4, (len(stream.rows) - 1).bit_length())
        if key in self.recordings:
            return self.recordings[key]
        if not (self._possible and attention.has_flash(*ops.autocast(hidden.new_empty(0, self._head)))):
            return None
        needed = size * self._activations * hidden.itemsize
        if (worthwhile := size * self._parameters <= most_work(hidden.device)) or self.recordings:
            free, total = torch.cuda.mem_get_info(hidden.device)
        if 2 * needed > free:
            self.recordings = {}
        if not worthwhile or needed > min(free / 2, _SHARE * total):
            return None
        if size > max(self.recordings, default=(0,))[0]:
            self.recordings = {}  # a pool's blocks would not serve larger tensors
        pool = next((each.pool for each in self.recordings.values()), None) or Pool(self._layers, hidden)
        self._status.optimizer.settle()  # or the active block's hooks would, within a graph
        try:
            self.recordings[key] = Recording(self._layers, self._forward, pool, *key, (hidden, context))
        except RuntimeError as error:
            logger.warning("Going on without CUDA graphs, since recording one failed: %s", error)
            self._possible, self.recordings = False, {}
        return self.recordings.get(key)


def most_work(device: torch.device) -> int:
    return _MOST_WORK if torch.cuda.get_device_capability(device) >= (9, 0) else _MOST_WORK // 4


def _rounded_up(count: int) -> int:
    """To four sizes between powers of two."""
    unit = 1 << count.bit_length() - 3
    return -(-count // unit) * unit
