"""The fast step for any decoder: the model's own forward, with lean linear layers and norms, and a fused head.

It runs on a stream if its attention comes from transformers' registry and nothing else mixes tokens. Otherwise each
example has a padded row.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from deca_ds.fast.batch import IGNORED, Example, Indices
from deca_ds.fast.forward_override import is_installed
from deca_ds.fast.head import Logits, token_losses
from deca_ds.fast.layers import lean_form
from deca_ds.fast.registered_attention import NAME, Unsupported
from deca_ds.fast.stream import Stream, on_stream, upload

#: Where transformers and torch keep the function that runs a layer again in backward.
_CHECKPOINTERS = ("_gradient_checkpointing_func", "checkpoint_fn")
_lean = ContextVar("lean", default=False)


def ask_for_lean_form(module: nn.Module) -> None:
    """Whenever the fast step calls it."""
    if _ask not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(_ask, with_kwargs=True)


def _ask(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    lean = _lean.get() and len(args) == 1 and not kwargs and is_installed(module)
    return (args, {"via": lean_form(module)}) if lean else None


class _Head(nn.Module):
    """Stands in for the head: it keeps the hidden states, and gives `logits` for the model to go on with."""

    def __init__(self, head: nn.Module, logits: Tensor) -> None:
        super().__init__()
        vars(self).update(weight=head.weight, logits=logits)
        self.given: list[Tensor] = []

    def forward(self, hidden: Tensor) -> Any:
        self.given.append(hidden)
        return self.logits


class Layout(NamedTuple):
    """The examples as the model gets them."""

    inputs: dict[str, Tensor]
    #: The place of each token of each example, in the flattened inputs.
    places: Indices
    stream: Stream | None = None

    @classmethod
    def of(cls, stream: Stream) -> "Layout":
        ids = stream.ids[None]
        # Given a mask, transformers does not wait for the GPU to tell where examples begin.
        inputs = {
            "input_ids": ids,
            "position_ids": stream.positions[None],
            "attention_mask": torch.ones_like(ids),
        }
        return cls(inputs, np.concatenate(stream.rows), stream)


class Outcome(NamedTuple):
    hidden: Tensor
    #: The model's, with what it has made of the stand-in's logits.
    output: Any


class OwnLayers:
    def __init__(self, model: Any, padded: str | None) -> None:
        #: Why each example needs a row of its own, if it does.
        self.padded = padded
        self._model, modules = model, dict(model.named_modules())
        found = (vars(module).get("config") for module in modules.values())
        self._configs = list(
            {id(config): config for config in found if isinstance(config, PreTrainedConfig)}.values()
        )
        self.head = model.get_output_embeddings()
        parent, _, self._head_name = next(name for name, x in modules.items() if x is self.head).rpartition(
            "."
        )
        self._parent, self._modules = modules[parent], list(modules.values())
        #: What the model does to its head's output. None until `verification` has found it.
        self.logits: Logits | None = None

    @property
    def adds_router_loss(self) -> bool:
        return any(getattr(config, "output_router_logits", False) for config in self._configs)

    @property
    def needs_every_token(self) -> bool:
        """A router's loss is a mean over all tokens, and some rotary positions go by the longest example."""
        kinds = str([vars(module).get("rope_type") for module in self._modules])
        return self.adds_router_loss or "dynamic" in kinds or "longrope" in kinds

    @property
    def is_noisy(self) -> bool:
        settings = (item for config in self._configs for item in vars(config).items())
        return self._model.training and any(
            isinstance(value, float) and value and ("drop" in name or "jitter" in name)
            for name, value in settings
        )

    def losses(self, layout: Layout, examples: Sequence[Example]) -> tuple[Tensor, Any]:
        """The loss of each prediction, example by example, and what the model adds to their mean."""
        zeros = torch.zeros(1, 1, self.head.out_features, device=layout.inputs["input_ids"].device)
        hidden, output = self.run(layout, zeros)
        return self.token_losses(hidden, layout, examples), self.router_loss(output)

    def token_losses(self, hidden: Tensor, layout: Layout, examples: Sequence[Example]) -> Tensor:
        """With no label there is one loss all the same, so that backward reaches what it does on other ranks."""
        assert self.logits
        labels = np.concatenate([example.targets for example in examples])
        found = np.stack([layout.places, labels[: len(layout.places)]])
        found = found[:, found[1] != IGNORED]
        wanted, targets = upload(found if found.size else np.zeros((2, 1), np.int64), hidden.device)
        book = layout.stream.book if layout.stream else None
        losses: Tensor = self.head(
            hidden.index_select(0, wanted),
            via=partial(token_losses, targets=targets, logits=self.logits, book=book),
        )
        return losses

    def router_loss(self, output: Any) -> Any:
        if (loss := output.get("aux_loss")) is None:
            return 0
        for owner in (self._model, *self._configs):
            for name in ("router_aux_loss_coef", "aux_loss_coef"):
                if hasattr(owner, name):
                    return getattr(owner, name) * loss
        raise Unsupported("its auxiliary loss has no known weight")

    def run(self, layout: Layout, logits: Tensor) -> Outcome:
        head, stream = _Head(self.head, logits), layout.stream
        with self._on(stream), ExitStack() as stack:
            stack.enter_context(_swapped(self._parent._modules, self._head_name, head))
            for own in (vars(module) for module in self._modules):
                for name in filter(own.get, _CHECKPOINTERS):
                    stack.enter_context(_swapped(own, name, partial(self._checkpoint, stream, own[name])))
            output = type(self._model).forward(
                self._model, **layout.inputs, use_cache=False, return_dict=True
            )
        if [hidden.shape[:-1] for hidden in head.given] != [layout.inputs["input_ids"].shape]:
            raise Unsupported("it does not call its head once, on every token")
        return Outcome(head.given[0].flatten(0, 1), output)

    @contextmanager
    def _on(self, stream: Stream | None) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(_lean.reset, _lean.set(True))
            stack.enter_context(on_stream(stream))
            for config in self._configs if stream else ():
                stack.enter_context(_swapped(vars(config), "_attn_implementation_internal", NAME))
            yield

    def _checkpoint(self, stream: Stream | None, stock: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        def as_at_first(*args: Any, **kwargs: Any) -> Any:
            with self._on(stream):
                return layer(*args, **kwargs)

        return stock(as_at_first, *args, **kwargs)


@contextmanager
def _swapped(table: dict[str, Any], key: str, value: Any) -> Iterator[None]:
    before, table[key] = table[key], value
    try:
        yield
    finally:
        table[key] = before
