"""One training step, whatever shards the model."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from transformers import PreTrainedModel

from deca_ds.algorithm.blocks import find_layers
from deca_ds.data.batches import Step
from deca_ds.errors import ConfigError, DecaError
from deca_ds.fast import FastStep, fast_step
from deca_ds.optimizer import DECA
from deca_ds.sharding.capacity import device_memory
from deca_ds.training import zero_config
from deca_ds.training.config import TrainConfig, of_client
from deca_ds.training.defaults import fit_streaming
from deca_ds.training.objective import Objective
from deca_ds.training.pretrained import load_model, open_config
from deca_ds.world import World


class Engine(ABC):
    model: PreTrainedModel
    #: What to call for a forward pass.
    forward: nn.Module
    optimizer: DECA
    fast: FastStep
    objective: Objective = Objective()
    #: DeepSpeed's, under float16.
    _scaler: Any = None

    @property
    def loss_scaling(self) -> dict[str, float]:
        state = vars(self._scaler) if self._scaler else {}
        return {name: value for name, value in state.items() if isinstance(value, int | float)}

    @loss_scaling.setter
    def loss_scaling(self, state: dict[str, float]) -> None:
        for name, value in state.items():
            setattr(self._scaler, name, value)

    def step(self, batch: Step) -> Tensor:
        """Train on the client's batch. Returns this rank's part of the client's loss."""
        loss = self.gradient(batch)
        self._update()
        return loss

    def gradient(self, batch: Step) -> Tensor:
        losses, world = [], self.optimizer.world
        # In a private step, nothing that depends on the other examples may scale an example's loss.
        parts = self.objective.losses(self.forward, batch._replace(supervised=1) if batch.units else batch)
        for at, micro_batch in enumerate(batch.micro_batches):
            try:
                if batch.units:
                    loss = self.optimizer.privacy.clip(
                        batch.units[at], parts.__next__, self._backward, mixed=batch.mixed
                    )
                    loss = loss / max(1, batch.supervised)
                else:
                    # The parts add up to the client's loss, but gradients are averaged over its ranks.
                    self._backward((loss := next(parts)) * world.shards)
            except torch.OutOfMemoryError:
                raise DecaError(
                    f"client {world.client} ran out of memory on {micro_batch['input_ids'].numel():,} tokens. Add "
                    "--activation-checkpointing, or trade --batch-size for --gradient-accumulation-steps; "
                    "`deca-ds plan` with the same flags shows what fits, and --resume keeps what was saved"
                ) from None
            losses.append(loss.detach().float())
        return torch.stack(losses).sum()

    @abstractmethod
    def _backward(self, loss: Tensor) -> None:
        """Add to the gradient."""

    @abstractmethod
    def _update(self) -> None: ...


class TorchEngine(Engine):
    """A whole model, or one that FSDP2 shards."""

    def __init__(
        self, model: PreTrainedModel, settings: dict[str, Any], world: World, cache_bytes: int | None
    ) -> None:
        self.model = self.forward = model
        self.fast = fast_step(model, cache_bytes)
        self.optimizer = DECA(model, world=world, **settings)

    @classmethod
    def fully_sharded(cls, config: TrainConfig, settings: dict[str, Any], world: World) -> "TorchEngine":
        with world.together():
            model = load_model(config.run)
        # Each call moves just this rank's rows of one layer to the device.
        for module in (*map(model.get_submodule, find_layers(model)), model):
            fully_shard(module)
        return cls(model, settings, world, config.run.cache_bytes)

    def _backward(self, loss: Tensor) -> None:
        loss.backward()
        self.optimizer.accumulate()

    def _update(self) -> None:
        self.optimizer.step(accumulated=True)


class ZeroEngine(Engine):
    def __init__(self, config: TrainConfig, settings: dict[str, Any], hidden_size: int, world: World) -> None:
        import deepspeed
        from transformers.integrations import HfDeepSpeedConfig

        from deca_ds.integrations.startup import prepare_deepspeed

        prepare_deepspeed()
        zero = zero_config.engine_config(config.deepspeed, config.run, settings, world.shards, hidden_size)
        # One meeting, as under FSDP2: clients of both kinds may be in one run.
        with world.together():
            try:
                deepspeed.DeepSpeedConfig(zero)
            except DecaError:
                raise
            except (AssertionError, ValueError, TypeError, deepspeed.DeepSpeedConfigError) as error:
                raise ConfigError(f"DeepSpeed refuses {config.run.deepspeed_config}: {error}") from None
            # While this lives, from_pretrained at stage 3 partitions each module as soon as it is made.
            partitioning = HfDeepSpeedConfig(zero)
            self.model = load_model(config.run)
            del partitioning
        self.fast = fast_step(self.model, config.run.cache_bytes)
        self._engine, *_ = deepspeed.initialize(
            model=self.model, model_parameters=self.model.parameters(), config=zero
        )
        self.forward, self.optimizer = self._engine, self._engine.optimizer.deca
        self._scaler = self._engine.optimizer.loss_scaler

    def _backward(self, loss: Tensor) -> None:
        self._engine.backward(loss, scale_wrt_gas=False)

    def _update(self) -> None:
        self._engine.set_gradient_accumulation_boundary(True)  # after however many micro-batches
        self._engine.step()


def engine_for(config: TrainConfig, hidden_size: int, world: World, settings: dict[str, Any]) -> Engine:
    """Of one rank of a launch. `settings` are the optimizer's."""
    if of_client(config.run.sharding, world.local_client) == "fsdp2":
        return TorchEngine.fully_sharded(config, settings, world)
    if world.device.type == "cuda":
        memory = device_memory(world.device, 1)
        config = fit_streaming(config, open_config(config.run.model), memory, world.shards)
    return ZeroEngine(config, settings, hidden_size, world)
