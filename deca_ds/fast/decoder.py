"""One forward pass of the fast step: frozen prefix, trained part, head."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from deca_ds.fast.attention import Angles
from deca_ds.fast.batch import FILLER, IGNORED, Example
from deca_ds.fast.cache import Entry, PrefixCache
from deca_ds.fast.families import Family
from deca_ds.fast.head import token_losses
from deca_ds.fast.layers import Context, leaf
from deca_ds.fast.replays import Replays
from deca_ds.fast.stream import Stream, on_stream, upload
from deca_ds.model_status import status_of


class Pass:
    """Stage 0 is the embedding, stage i the i-th layer, and the last stage the final norm and the head."""

    def __init__(
        self,
        model: Any,
        family: Family,
        examples: Sequence[Example],
        device: torch.device,
        share: bool,
        replays: Replays | None,
    ) -> None:
        self.model, self.family, self.examples = model, family, examples
        self.device, self.share, self.replays = device, share, replays
        self.book = status_of(model).book
        self.stack = list(getattr(model.base_model, family.stack))

    def losses(
        self, start: int, frozen: int, entries: Sequence[Entry | None], cache: PrefixCache | None
    ) -> Tensor:
        """The loss of each prediction, example by example.

        Stages from `start` on are called, those below `frozen` without gradients. An example with an
        entry joins at that entry's depth.
        """
        hidden = self.model.base_model(via=lambda _: self._body(start, frozen, entries, cache))
        labels = np.concatenate([example.targets for example in self.examples])
        targets = upload(labels[labels != IGNORED], self.device)
        return self.model.get_output_embeddings()(
            hidden, via=partial(token_losses, targets=targets, book=self.book)
        )

    def _body(
        self, start: int, frozen: int, entries: Sequence[Entry | None], cache: PrefixCache | None
    ) -> Tensor:
        stream = Stream(self.examples, self.device, self.share, self.book)
        hidden = None
        if frozen:
            with torch.no_grad():
                states = self._prefix(start, frozen, entries)
                hidden = stream.collect(states)
            for example, entry, state in zip(self.examples, entries, states, strict=True):
                if cache is not None and (entry is None or entry.depth < frozen):
                    cache.put(example, frozen, state)
            del states, state
        rows = zip(stream.rows, self.examples, strict=True)
        wanted = upload(np.concatenate([at[example.targets != IGNORED] for at, example in rows]), self.device)
        hidden = self._run(range(frozen, len(self.stack) + 1), stream, hidden, wanted)
        return leaf(getattr(self.model.base_model, self.family.norm), hidden)

    def _prefix(self, start: int, stop: int, entries: Sequence[Entry | None]) -> list[Tensor]:
        """Each example's state after the stages below `stop`."""
        depths = [entry.depth if entry else 0 for entry in entries]
        states = {index: entry.state for index, entry in enumerate(entries) if entry}
        if start < min(depths):
            idle = Stream([FILLER], self.device, False)
            self._run(range(start, min(depths)), idle, torch.zeros_like(states[0][:1]))
        joins = sorted({*depths, stop})
        for low, high in pairwise(joins):
            members = [index for index, depth in enumerate(depths) if depth <= low]
            stream = Stream([self.examples[index] for index in members], self.device, self.share)
            hidden = stream.collect([states[index] for index in members]) if low else None
            states.update(
                zip(members, stream.spread(self._run(range(low, high), stream, hidden)), strict=True)
            )
        return [states[index] for index in range(len(entries))]

    def _run(
        self, stages: range, stream: Stream, hidden: Tensor | None, wanted: Tensor | None = None
    ) -> Tensor:
        if stages.start == 0:
            hidden, stages = self._embed(stream), stages[1:]
        assert hidden is not None
        context = Context(stream, self._angles(stream, hidden))
        last, frozen = context._replace(wanted=wanted), self.replays.frozen if self.replays else []
        recording = self.replays.fitting(hidden, context) if self.replays else None
        for replayed, group in groupby(stages, lambda stage: recording and frozen[stage - 1]):
            run = list(group)
            if recording and replayed:
                if any(recording.pool.factors[stage - 1] for stage in run):
                    status_of(
                        self.model
                    ).optimizer.settle()  # a graph passes no hook that would wait for the sum
                hidden = recording.run(range(run[0] - 1, run[-1]), hidden, context)
                hidden = last.keep(hidden) if run[-1] == len(self.stack) else hidden
                continue
            for stage in run:
                own = last if stage == len(self.stack) else context
                hidden = self.stack[stage - 1](hidden, via=partial(self._layer, context=own))
        return hidden

    def _layer(self, layer: Any, hidden: Tensor, context: Context) -> Tensor:
        def run(x: Tensor) -> Tensor:
            with on_stream(context.stream):
                return self.family.layer(layer, x, context)

        if layer.gradient_checkpointing and layer.training and torch.is_grad_enabled():
            # Never reentrant: that form needs an input with a gradient, which the first active layer lacks.
            return checkpoint(run, hidden, use_reentrant=False)
        return run(hidden)

    def _embed(self, stream: Stream) -> Tensor:
        base = self.model.base_model
        hidden = base.get_input_embeddings()(stream.ids)
        if self.family.position_embedding:
            hidden = hidden + getattr(base, self.family.position_embedding)(stream.positions)
        return (
            getattr(base, self.family.embedding_dropout)(hidden) if self.family.embedding_dropout else hidden
        )

    def _angles(self, stream: Stream, like: Tensor) -> Angles:
        if self.family.position_embedding:
            return None
        # Not through __call__: ranks differ in how often they get here, and ZeRO-3 records every call.
        cos, sin = self.model.base_model.rotary_emb.forward(like, stream.positions[None])
        first, second = sin[0, :, None].chunk(2, dim=-1)
        return cos[0, :, None], torch.cat([-first, second], dim=-1)
