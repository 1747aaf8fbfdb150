"""Before a model's own layers are trusted, a few tokens go through the fast step and through the stock forward."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from deca_ds.fast.batch import IGNORED, Example
from deca_ds.fast.head import Logits
from deca_ds.fast.own_layers import Layout, OwnLayers
from deca_ds.fast.registered_attention import Unsupported
from deca_ds.fast.stream import Stream, upload

_LENGTH, _SHARED = 16, 9


def verify(model: Any, own: OwnLayers, device: torch.device) -> str | None:
    """Why its own layers would not give this model's result; None if they would. Collective where it is sharded."""
    ids = (10 + np.arange(4 * _LENGTH).reshape(4, _LENGTH)) % own.head.out_features
    ids[1, :_SHARED] = ids[0, :_SHARED]
    examples = [Example(np.stack([row, np.arange(_LENGTH)], 1), np.r_[row[1:], IGNORED]) for row in ids]
    rows, given = upload(ids, device), _logits_to_try(own.head.out_features)
    stream = None if own.padded else Stream(examples, device, share=True)
    layout = Layout.of(stream) if stream else Layout({"input_ids": rows}, np.arange(ids.size))
    try:
        with torch.no_grad(), _evaluating(model):
            with _poisoned(model, stream) if stream else nullcontext():
                hidden, output = own.run(layout, given.clone()[None, None])
            own.logits = _fitted(given, output.logits)
            if device.type != "meta":
                _compare(model, own, rows, own.token_losses(hidden, layout, examples))
    except Unsupported as reason:
        return str(reason)
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        return f"a trial failed with {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    return None


def _compare(model: Any, own: OwnLayers, ids: Tensor, found: Tensor) -> None:
    stock = type(model).forward(model, input_ids=ids, labels=ids, use_cache=False, return_dict=True)
    expected = F.cross_entropy(stock.logits[:, :-1].float().mT, ids[:, 1:], reduction="none")
    coarse = own.head.weight.itemsize < 4 or torch.is_autocast_enabled(ids.device.type) or ids.is_cuda
    tight, loose = (share * expected.mean() for share in (1e-4, 2e-2))
    errors = (found.view(expected.shape) - expected).abs()[[0, 1, 3]]
    if errors.isnan().any():
        raise Unsupported("its layers carry state from one example to the next")
    # Medians, since rounding may send a token to another expert.
    if (errors[:, _SHARED:].median(1).values > (loose if coarse else tight)).any():
        raise Unsupported("its layers gave other results in a trial")
    if (stock.loss - own.router_loss(stock) - expected.mean()).abs() > (
        loose if stock.loss.itemsize < 4 else tight
    ):
        raise Unsupported("its loss is not that of predicting the next token")


def _logits_to_try(count: int) -> Tensor:
    return torch.cat([torch.tensor([2.0**-12, 2.0**40]), torch.linspace(-80, 80, count - 2)]).to(
        "cpu", torch.float32
    )


def _fitted(given: Tensor, made: Tensor) -> Logits:
    if made.shape == (1, 1, len(given)):
        made = made[0, 0].to(given)
        scale = float(made[0] / given[0])
        logits = Logits(scale, float(made[1]) if made[1] < given[1] * scale / 2 else None)
        if torch.allclose(
            made, logits.cap * (given * scale / logits.cap).tanh() if logits.cap else given * scale
        ):
            return logits
    raise Unsupported("it changes its logits by more than a scale and a soft cap")


@contextmanager
def _poisoned(model: Any, stream: Stream) -> Iterator[None]:
    """Whatever reaches another example from the third shows as NaN, in any precision."""
    rows = upload(stream.rows[2], stream.device)
    with model.get_input_embeddings().register_forward_hook(
        lambda _, args, output: output.index_fill(1, rows, torch.nan)
    ):
        yield


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        yield
