"""The processor time that one site spends on masking a step's sum, beside that of the step.

python -m benchmarks.masks DATA

DATA holds ag_news_train.csv. The step is one client's with default settings, on one core.
"""

import argparse
import secrets
import time
from pathlib import Path
from statistics import median

import torch

import deca_ds
from benchmarks.speed.models import PRETRAINED
from benchmarks.time_to_loss.tasks import parts_of
from deca_ds.data import Batches
from deca_ds.exchange.masks import Masks, Parts
from deca_ds.sharding.common_ranges import CommonRange
from deca_ds.training.pretrained import load_weights

STEPS = 7


def mask_seconds(gradient: torch.Tensor, sites: int) -> float:
    def add_up(parts: Parts, dtype: torch.dtype) -> None:
        """The other sites' masks would cancel these."""
        if dtype == torch.int64:
            parts[0][0].zero_()

    masks = Masks(0, {other: secrets.token_bytes(32) for other in range(1, sites)})
    parts = [(gradient.clone(), CommonRange({}, slice(0, len(gradient))))]
    began = time.process_time()
    masks.sum(parts, gradient.new_empty(0), 0, add_up)
    return time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--sites", type=int, nargs="+", default=[4, 16])
    args = parser.parse_args()
    torch.set_num_threads(1)
    model = load_weights(PRETRAINED, "float32").train()
    deca_ds.fast_step(model)
    optimizer = deca_ds.DECA(model, inner_steps=1)
    batches, rows = Batches(parts_of("ag_news", args.data, PRETRAINED).training, 8, seed=0), []
    for step in range(STEPS):
        began = time.process_time()
        model(**batches.at(step).micro_batches[0]).loss.backward()
        size = sum(p.numel() for group in optimizer.param_groups for p in group["params"] if p.requires_grad)
        optimizer.step()
        seconds = time.process_time() - began
        rows.append([size, seconds, *(mask_seconds(torch.randn(size), sites) for sites in args.sites)])
    size, seconds, *masks = map(median, zip(*rows, strict=True))
    print(f"A step of {size:,} elements takes {seconds:.2f} s.")
    for sites, own in zip(args.sites, masks, strict=True):
        print(f"Masks among {sites} sites add {own * 1e3:.0f} ms, or {own / seconds:.1%}.")


if __name__ == "__main__":
    main()
