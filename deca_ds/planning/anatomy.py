"""A model without weights, and where each of its parameters lies on the way of a backward pass."""

import math
from collections import Counter
from collections.abc import Collection
from functools import cached_property
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from deca_ds.adapters.factors import Factors, adaptable, factor_block
from deca_ds.algorithm.blocks import enclosing, find_layers
from deca_ds.config import DecaConfig
from deca_ds.data.batches import MicroBatch
from deca_ds.planning.activations import Activations, trace
from deca_ds.sharding.replicated import Replicated
from deca_ds.training.config import RunConfig
from deca_ds.training.pretrained import prepare_model


class Anatomy:
    def __init__(self, config: Any, run: RunConfig, optimizer: DecaConfig, on_gpu: bool) -> None:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, dtype=run.dtype, trust_remote_code=False)
        # Checkpointing is left to arithmetic, so that one trace serves with and without it.
        self.model = prepare_model(model, run.model_copy(update={"activation_checkpointing": False}))
        parameters = dict(model.named_parameters())
        self.shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items()}
        self.trainable = {
            name: shape for name, shape in self.shapes.items() if parameters[name].requires_grad
        }
        self.sizes = {name: math.prod(shape) for name, shape in self.shapes.items()}
        self.itemsize: int = max(parameter.itemsize for parameter in parameters.values())

        head = model.get_output_embeddings().weight
        self.head = next(name for name, parameter in parameters.items() if parameter is head)
        self.tied = head is model.get_input_embeddings().weight
        self.vocabulary, self.width = head.shape

        self.layers = list(find_layers(model))
        self.layer_of = {name: enclosing(name, self.layers) for name in parameters}
        #: The lowest layer that backward goes through on its way to each parameter.
        self.depth: dict[str, int] = {}
        below = 0
        for name, layer in self.layer_of.items():
            self.depth[name] = self.layers.index(layer) if layer else below
            below = self.depth[name] + bool(layer)
        #: The weights that have adapters, and the factors of those.
        self.adapted = adaptable(model, self.trainable, rank := optimizer.rank, optimizer.adapter_depth)
        self.factors = factor_block(self.adapted, rank)
        if self.adapted:
            Factors(Replicated(model, 0, 1), self.adapted, rank, 0)
        self._on_gpu = on_gpu
        self._traces: dict[bytes, Activations] = {}

    def size(self, names: Collection[str]) -> int:
        return sum(self.sizes[name] for name in names)

    @cached_property
    def unit_sizes(self) -> tuple[int, int]:
        """Of all that is in no layer, and of the largest layer."""
        sizes: Counter[str | None] = Counter()
        for name, layer in self.layer_of.items():
            sizes[layer] += self.sizes[name]
        return sizes.pop(None, 0), max(sizes.values(), default=0)

    def reached(self, names: Collection[str]) -> list[int]:
        """Sizes of the parameters that backward reads when `names` are trained, from the head down."""
        order = list(self.shapes)
        above = order[min(map(order.index, names)) :]
        return [self.sizes[self.head], *(self.sizes[name] for name in reversed(above) if name != self.head)]

    def activations(self, batch: MicroBatch) -> Activations:
        key = b"".join(tensor.numpy().tobytes() for tensor in batch.values())
        if key not in self._traces:
            self._traces[key] = trace(self.model, batch, self._on_gpu)
        return self._traces[key]
