"""The processor time of a private step, beside a plain one's and Opacus's, and that of its masks.

    python -m benchmarks.privacy DATA

DATA holds ag_news_train.csv. Every step has the same examples, on SmolLM2-135M and one core.
"""

import argparse
import secrets
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from benchmarks.speed.models import PRETRAINED
from benchmarks.time_to_loss.tasks import parts_of
from deca_ds.data import Batches, Examples, collate
from deca_ds.exchange.masks import Masks
from deca_ds.exchange.words import FixedPoint
from deca_ds.fast.allocator import keep_freed_memory
from deca_ds.privacy.terms import Terms
from deca_ds.sharding.common_ranges import CommonRange
from deca_ds.training.engines import TorchEngine
from deca_ds.training.pretrained import load_weights
from deca_ds.training.private_batches import PrivateBatches
from deca_ds.world import current_world

type Step = Callable[[], Any]
MICRO_BATCH = 8


def engine_with(settings: dict[str, Any], int8: bool | None) -> TorchEngine:
    """At the block in the middle."""
    model = load_weights(PRETRAINED, "float32").train()
    engine = TorchEngine(model, settings | {"total_steps": 16 * 48}, current_world(), 0)
    if int8 is not None:
        engine.fast.round_frozen_layers(int8)
    engine.optimizer._visits.go_to(8 * 48)
    return engine


def private(examples: Examples, int8: bool | None = None) -> tuple[Step, TorchEngine]:
    engine = engine_with({"epsilon": 8}, int8)
    batches = PrivateBatches(
        examples, examples.rows, Terms(len(examples), 1, 1e-5, "row"), MICRO_BATCH, engine
    )
    return lambda: engine.step(batches.at(0)), engine


def plain(examples: Examples, **settings: Any) -> Step:
    engine, batches = (
        engine_with(settings, None),
        Batches(examples, MICRO_BATCH, accumulation=len(examples) // MICRO_BATCH),
    )
    return lambda: engine.step(batches.at(0))


def opacus(examples: Examples, like: TorchEngine | None) -> Step:
    """Ghost clipping on length-grouped batches, with logits only at labels. It trains what `like` does, through PEFT's
    adapters, or else every layer."""
    from opacus.grad_sample import GradSampleModuleFastGradientClipping
    from opacus.optimizers import DPOptimizerFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping
    from peft import LoraConfig, inject_adapter_in_model

    model = load_weights(PRETRAINED, "float32").train()
    model.get_input_embeddings().requires_grad_(False)  # its ghost clipping refuses tied weights
    if like:
        optimizer = like.optimizer
        active = [model.get_parameter(name) for name in optimizer.blocks[8].names]
        targets = [name.removesuffix(".weight") for name in optimizer._visits.adapters.names]
        inject_adapter_in_model(LoraConfig(r=optimizer.config.rank, target_modules=targets), model)
        for parameter in active:
            parameter.requires_grad_()
    wrapped = GradSampleModuleFastGradientClipping(model, max_grad_norm=0.1, loss_reduction="sum")
    adam = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)
    sizes = {"noise_multiplier": 1, "max_grad_norm": 0.1, "expected_batch_size": len(examples)}
    stepper = DPOptimizerFastGradientClipping(adam, loss_reduction="sum", **sizes)
    hands = torch.from_numpy(examples.lengths.argsort()).split(MICRO_BATCH)

    def step() -> None:
        for hand in hands:
            rows = [collate([examples[index]]) for index in hand.tolist()]
            ids = pad_sequence([row["input_ids"][0] for row in rows], True)[:, :-1]
            labels = pad_sequence([row["labels"][0] for row in rows], True, -100)[:, 1:]
            hidden, wanted = model.model(input_ids=ids, use_cache=False).last_hidden_state, labels >= 0
            terms = cross_entropy(model.lm_head(hidden[wanted]), labels[wanted], reduction="none")
            losses = terms.new_zeros(len(rows)).index_add(0, wanted.nonzero()[:, 0], terms)
            DPTensorFastGradientClipping(wrapped, stepper, losses, "sum").backward()
            stepper.signal_skip_step(hand is not hands[-1])
            stepper.step()
            stepper.zero_grad()

    return step


def masks(size: int, sites: int) -> Step:
    """What one site adds to a step."""
    ranges, keys = (
        [CommonRange({}, slice(0, size))],
        {other: secrets.token_bytes(32) for other in range(1, sites)},
    )
    words = FixedPoint(ranges, 1e-3).encode(torch.randn(size))
    return lambda: Masks(0, keys).masked(words, 0)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "--examples", type=int, default=56, help="A site's share of the default batch on AG News."
    )
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()
    warnings.simplefilter("ignore")
    examples = parts_of("ag_news", args.data, PRETRAINED).training.select(slice(args.examples))
    own, engine = private(examples)
    config, state = engine.optimizer.config, engine.optimizer._visits.open()
    steps = {
        "private": own,
        "plain, with the same adapters": plain(
            examples, adapter_rank=config.rank, adapter_depth=config.adapter_depth
        ),
        "plain, with its own defaults": plain(examples),
        "private, without `frozen_int8`": private(examples, False)[0],
        "Opacus, on the same block and adapters": opacus(examples, engine),
        "Opacus, on all layers": opacus(examples, None),
    } | {f"masks among {sites} sites": masks(len(state.gradient), sites) for sites in (4, 16)}
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(args.rounds):
        for name, step in steps.items():
            began = time.process_time()
            step()
            seconds[name].append(time.process_time() - began)
    print("| step | seconds, at the best | over the private step's |\n|---|---|---|")
    for name, times in seconds.items():
        print(f"| {name} | {min(times):.2f} | {min(times) / min(seconds['private']):.3g} |")


if __name__ == "__main__":
    main()
