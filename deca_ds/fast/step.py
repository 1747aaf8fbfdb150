"""Installs the fast step on a model, and decides for each call between it and the stock forward."""

import inspect
import logging
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from types import MethodType
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers.modeling_outputs import CausalLMOutputWithPast

from deca_ds.errors import ConfigError, DataError
from deca_ds.fast import forward_override, int8, units
from deca_ds.fast.allocator import keep_few_kernels, keep_freed_memory
from deca_ds.fast.batch import FILLER, IGNORED, Batch, Example
from deca_ds.fast.cache import PrefixCache
from deca_ds.fast.decoder import Pass
from deca_ds.fast.families import Family, containers, family_of, foreign_hook, need_for_rows, obstacle
from deca_ds.fast.layers import lean_form
from deca_ds.fast.own_layers import Layout, OwnLayers, ask_for_lean_form
from deca_ds.fast.plain import PACKING_HINTS, in_rows, plain_step
from deca_ds.fast.replays import REPLAYING, Replays
from deca_ds.fast.stages import Stages
from deca_ds.fast.stream import Stream, upload
from deca_ds.fast.verification import verify
from deca_ds.fast.vocabulary import check_token_ids
from deca_ds.model_status import status_of

logger = logging.getLogger("deca_ds")

_BATCH = ("input_ids", "labels", "attention_mask", "position_ids")
_ROWS = ("input_ids", "attention_mask", "position_ids")
_UNDERSTOOD = {*_BATCH, "num_items_in_batch", "use_cache", "return_dict", *PACKING_HINTS}
#: In place of a first stage: this rank needs the stock forward.
_STOCK = -1


def fast_step(
    model: nn.Module, cache_bytes: int | None = None, *, frozen_int8: bool | None = None
) -> "FastStep":
    """Make `model(input_ids, labels=...)` compute its loss the fast way, and return no logits in training.

    `cache_bytes` is the prefix cache's budget: by default 1/32 of the device's memory, and 0 turns it off.
    With `frozen_int8`, training multiplies by the layers outside the active block in 8 bits, which is not exact.
    Unset, it does so beside DECA's adapters, where that is known to pay. A further call changes only what it names.
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"fast_step takes a torch model, not {type(model).__name__}")
    if cache_bytes is not None and (not isinstance(cache_bytes, int) or cache_bytes < 0):
        raise ConfigError(f"cache_bytes must be a whole number of bytes, 0 or more, not {cache_bytes!r}")
    while isinstance(getattr(model, "module", None), nn.Module):  # a DeepSpeed engine, or DDP
        model = model.get_submodule("module")
    if "_deca_fast" not in vars(model):
        vars(model)["_deca_fast"] = FastStep(model)
    step: FastStep = vars(model)["_deca_fast"]
    if getattr(model.forward, "__func__", None) is type(model).forward:  # also after pickling
        step.take_calls()
    if cache_bytes is not None:
        step.cache = PrefixCache(cache_bytes)
    if frozen_int8 is not None:
        step.round_frozen_layers(frozen_int8)
    return step


class FastStep:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.cache = PrefixCache(None)
        #: Why the model takes the plain step; None if it takes the fast one.
        self.reason: str | None = None
        self._stock = model.forward
        self._signature = inspect.signature(model.forward)
        #: Of a fast model, one of these: its layers as written out here, or its own.
        self._family: Family | None = None
        self._own: OwnLayers | None = None
        #: What the user has said of 'frozen_int8', and whether it is on.
        self._int8_asked: bool | None = None
        self._int8 = False
        self._told: set[str] = set()
        self._modules: list[nn.Module] = []
        self._overridden: list[nn.Module] = []
        keep_few_kernels()
        self._adopt()
        model.register_load_state_dict_post_hook(self._loaded)
        self._listen()
        self.take_calls()

    def take_calls(self) -> None:
        def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return vars(self)["_deca_fast"](*args, **kwargs)

        # A true method with the stock signature: Trainer picks columns by it, and accelerate rebinds it.
        own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        vars(forward)["__signature__"] = self._signature.replace(
            parameters=[own, *self._signature.parameters.values()]
        )
        self.model.forward = MethodType(forward, self.model)

    @property
    def is_fast(self) -> bool:
        return self.reason is None

    @property
    def padded(self) -> str | None:
        """Why a fast model still gives each example a padded row, if it does."""
        return self._own.padded if self._own else None

    @property
    def adds_router_loss(self) -> bool:
        return bool(self._own and self._own.adds_router_loss)

    def separates_examples(self) -> bool:
        """Whether one pass can give the gradient's norm of each of its examples. Collective if it is sharded."""
        self._adopt()
        self.verify()
        mixes = self._own and (self._own.padded or self._own.needs_every_token)
        plain = not self.is_fast or mixes or foreign_hook(self.model, self._modules)
        return not plain and units.are_rowwise(self.model)

    def round_frozen_layers(self, on: bool) -> None:
        if on and not self.is_fast:
            raise ConfigError(f"'frozen_int8' is part of the fast step, and {self.reason}; turn it off")
        self._int8_asked = on

    def rounds_frozen_layers(self) -> bool:
        """Whether 'frozen_int8' is in force."""
        if self._int8_asked is not None:
            return self._int8_asked
        optimizer = status_of(self.model).optimizer
        adapted = (
            self.is_fast and optimizer and optimizer.config.rank and not torch.is_autocast_enabled("cpu")
        )
        return bool(adapted) and int8.pays(self._device(), self.model.dtype, self.model.config)

    def _mark_rounded(self, device: torch.device, per_example: bool) -> None:
        # Preferences take small differences between such losses and a reference's exact ones.
        if on := self.rounds_frozen_layers() and (self._int8_asked or not per_example):
            int8.require_support(device)
        if on != self._int8:
            self.cache.invalidate()
        # A GPU has no memory to spare for a copy, and a sharded model none for a whole one.
        kept = (
            device.type == "cpu" and self.model.dtype == torch.float32 and not self._sharded if on else False
        )
        for module in self._overridden if on or self._int8 else ():
            int8.mark(module, on, kept)
        self._int8 = on

    def load_cache(self, saved: Mapping[str, Tensor]) -> None:
        """Take over a `cache.state_dict()` that was saved with the weights which the model holds now."""
        if self._family:
            self.cache.load_state_dict(saved, self._device())
            self._stages.vouch()

    @torch.compiler.disable
    def __call__(self, *args: Any, per_example: bool = False, **kwargs: Any) -> Any:
        self._adopt()
        self._listen()
        inputs = dict(zip(self._signature.parameters, args, strict=False)) | kwargs
        ids, labels, mask, positions = (inputs.get(name) for name in _BATCH)
        if isinstance(ids, Tensor) and labels is not None and not ids.is_meta:  # as `plan` traces it
            check_token_ids(self.model, ids)
        # Without positions, a model that takes the plain step has no flat batch to unpack.
        concerned = self.is_fast or per_example or positions is not None
        tokenwise = all(
            x is None or (isinstance(x, Tensor) and x.ndim == 2) for x in (ids, labels, mask, positions)
        )
        if ids is None or labels is None or not tokenwise or not concerned:
            if per_example:
                raise DataError("per_example needs input_ids and labels of shape [rows, tokens]")
            return self._stock(*args, **kwargs)
        if (
            not per_example
            and _foreign(inputs)
            and any(x is not None and x.shape != ids.shape for x in (labels, mask))
        ):
            return self._stock(*args, **kwargs)  # they also cover a cache, or an image
        batch = Batch(ids, labels, mask, positions)
        wants_logits = not (per_example or self.model.training or torch.is_grad_enabled())
        output = None if wants_logits or not self.is_fast else self._fast(batch, inputs, per_example)
        if output is None:
            output = plain_step(self._stock, batch, inputs, per_example, self._device())
        return output

    def verify(self) -> None:
        """Try the model's own layers, as the first call with labels does. Collective if it is sharded."""
        while (own := self._own) and not own.logits:
            reason = verify(self.model, own, self._device())
            if self._agree(_STOCK if reason else 0) != _STOCK:
                return
            reason = reason or "it failed a trial on another rank"
            if own.padded:
                self._refuse(reason)
            else:
                logger.info("The fast step keeps this model's padding: %s.", reason)
                self._own = OwnLayers(self.model, reason)

    def _fast(self, batch: Batch, inputs: dict[str, Any], per_example: bool) -> Any:
        """The output, or None if a rank of the client has a call that only the stock forward answers."""
        if self._own:
            if self._agree(0 if self._understands(batch, inputs) else _STOCK) == _STOCK:
                return None
            self.verify()
            if not self.is_fast:
                return None
        # Unless it is given positions, a model may count them from the mask.
        rows = self.padded or (inputs.get("position_ids") is None and not batch.real[:, 0].all())
        whole = bool(self._own and (rows or self._own.needs_every_token))
        trimmed = batch.examples if whole else [example.trimmed() for example in batch.examples]
        examples = [example for example in trimmed if len(example.tokens)] or [FILLER]
        self._check_range(examples)
        device, deterministic = self._device(), not any(map(_drops, self._modules))
        if device.type == "cpu":
            keep_freed_memory()
        self._mark_rounded(device, per_example)
        counts, book = (
            [int((example.targets != IGNORED).sum()) for example in trimmed],
            status_of(self.model).book,
        )
        if book and not (self._own and rows):
            book.lay_out([len(example.tokens) for example in trimmed], counts, device)
        added, share = 0, deterministic and not book
        with units.watched(self._modules, book):
            if not self._own:
                losses = self._written_out(examples, self._understands(batch, inputs), share)
            elif rows:
                given, kept = in_rows(
                    batch, {name: inputs[name] for name in _ROWS if inputs.get(name) is not None}, device
                )
                losses, added = self._own.losses(Layout(given, np.flatnonzero(kept)), examples)
            else:
                stream = Stream(examples, device, share and not (whole or self._own.is_noisy), book)
                losses, added = self._own.losses(Layout.of(stream), examples)
        if losses is None:
            if book:
                book.laid_out = False
            return None
        losses = losses[: sum(counts)]  # drops the filler's
        if per_example:
            owners = upload(np.repeat(np.arange(len(counts)), counts), device)
            loss = losses.new_zeros(len(counts)).index_add(0, owners, losses)
        else:
            items = inputs.get("num_items_in_batch")
            items = max(1, sum(counts)) if items is None else items
            loss = losses.sum() / (
                items.to(device, non_blocking=True) if isinstance(items, Tensor) else items
            )
            loss = loss + added if isinstance(added, Tensor) else loss
        return (loss,) if inputs.get("return_dict") is False else CausalLMOutputWithPast(loss=loss)

    def _written_out(
        self, examples: Sequence[Example], understood: bool, deterministic: bool
    ) -> Tensor | None:
        assert self._family is not None
        status, device = status_of(self.model), self._device()
        frozen, unchanged = self._stages.survey()
        self.cache.invalidate(unchanged)
        frozen = frozen if torch.is_grad_enabled() else 0
        # Only under DECA is every write to the weights announced.
        caching = deterministic and status.active is not None and self.cache.budget != 0 and frozen > 1
        entries = [self.cache.get(example, frozen) if caching else None for example in examples]
        start = self._agree(min(entry.depth if entry else 0 for entry in entries) if understood else _STOCK)
        if start == _STOCK:
            return None
        replays = self._replays(device) if deterministic and status.optimizer else None
        return Pass(self.model, self._family, examples, device, deterministic, replays).losses(
            start, frozen, entries, self.cache if caching else None
        )

    def _replays(self, device: torch.device) -> Replays | None:
        if device.type not in REPLAYING or self._int8 or not torch.is_grad_enabled():
            return None
        assert self._family is not None
        status = status_of(self.model)
        status.replays = replays = status.replays or Replays(self.model, self._family)
        return replays if replays.survey() else None

    def _understands(self, batch: Batch, inputs: dict[str, Any]) -> bool:
        reasons = [f"'{name}'" for name in _foreign(inputs)]
        if not batch.separable:
            reasons.append("labels that are predicted from padding, or a mask with holes")
        if hook := foreign_hook(self.model, self._modules):
            reasons.append(f"{hook}, which may need whole batches or add noise")
        for reason in set(reasons) - self._told:
            self._told.add(reason)
            logger.warning("Taking the plain step, not the fast one, for calls with %s.", reason)
        return not reasons

    def _check_range(self, examples: Sequence[Example]) -> None:
        size = self.model.config.get_text_config().vocab_size
        targets = np.concatenate([example.targets for example in examples])
        wrong = targets[(targets != IGNORED) & ((targets < 0) | (targets >= size))]
        if len(wrong):
            raise DataError(
                f"label {wrong[0]} is outside the model's {size} tokens; use {IGNORED} for no label"
            )

    def _agree(self, start: int) -> int:
        """The lowest `start` of the ranks that gather weights together: all must call the same modules."""
        if not self._sharded or dist.get_world_size() == 1:
            return start
        lowest = torch.tensor(start)
        dist.all_reduce(lowest, dist.ReduceOp.MIN, _host_group(dist.group.WORLD))
        return int(lowest)

    @property
    def _sharded(self) -> bool:
        return isinstance(self.model, FSDPModule) or hasattr(next(self.model.parameters()), "ds_id")

    def _device(self) -> torch.device:
        first = next(self.model.parameters())
        mesh = getattr(first, "device_mesh", None)  # an offloaded FSDP2 shard lies elsewhere than it computes
        return first.device if mesh is None else torch.device(mesh.device_type)

    def _adopt(self) -> None:
        """Fit the step to the model, again whenever a module has been swapped, as for a larger vocabulary."""
        model, modules, before = self.model, list(self.model.modules()), self._modules
        # transformers' hub kernels set `forward` anew at each switch between train() and eval().
        if modules == self._modules and all(map(forward_override.is_installed, self._overridden)):
            return
        self._modules, self._overridden = modules, []
        if modules != before:
            self.cache.invalidate()
            status_of(model).replays = self._own = None
        if reason := obstacle(model):
            self._refuse(reason)
            return
        self.reason, family = None, family_of(model)
        if family and (modules != before or not self._family):
            self._stages = Stages(model, family)
        self._family, self._own = (
            family,
            None if family else self._own or OwnLayers(model, need_for_rows(model)),
        )
        leaves = [
            module for module in modules if lean_form(module) and not forward_override.is_foreign(module)
        ]
        self._overridden = [*(containers(model, family) if family else ()), *leaves]
        for module in self._overridden:
            forward_override.install(module)
        for module in () if family else leaves:
            ask_for_lean_form(module)

    def _refuse(self, reason: str) -> None:
        self.reason, self._family, self._own, self._overridden = reason, None, None, []
        logger.warning("Taking the plain step, not the fast one: %s.", reason)

    def _listen(self) -> None:
        """Repeated at every call, since a copy of the model has a new status."""
        found = status_of(self.model)
        # Every weight is read inside its module's call, where the optimizer's hooks wait for gossip.
        found.overlaps = True
        if self._changed not in found.listeners:
            found.listeners.append(self._changed)

    def _changed(self, names: Collection[str]) -> None:
        self.cache.invalidate(self._stages.first_named(names) if self._family else 0)

    def _loaded(self, *_: Any) -> None:
        self.cache.invalidate()


def _foreign(inputs: Mapping[str, Any]) -> list[str]:
    return [
        name for name, x in inputs.items() if x is not None and x is not False and name not in _UNDERSTOOD
    ]


def _drops(module: nn.Module) -> bool:
    rate = module.p if isinstance(module, nn.Dropout) else vars(module).get("attention_dropout")
    return bool(module.training and rate)


@cache
def _host_group(world: dist.ProcessGroup) -> Any:
    """A group for host tensors: agreeing over NCCL would make the host wait for the GPU."""
    return world if "gloo" in dist.get_backend(world) else dist.new_group(backend="gloo")
