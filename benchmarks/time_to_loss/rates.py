"""The validation loss at the default rates of the block and the adapters, and with both multiplied.

python -m benchmarks.time_to_loss.rates DATA runs/time-to-loss
"""

import argparse
from pathlib import Path

import torch

from benchmarks.speed.models import PRETRAINED
from benchmarks.time_to_loss.tasks import TASKS
from benchmarks.time_to_loss.trial import Trial, Trials
from deca_ds.config import DecaConfig
from deca_ds.optimizer.rates import Scale
from deca_ds.training.pretrained import load_weights

MODELS = [PRETRAINED, "EleutherAI/pythia-14m", f"{PRETRAINED}-Instruct", "openai-community/gpt2"]
FACTORS = (0.5, 1, 2)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--task", choices=TASKS, default="code")
    parser.add_argument("--examples", type=int, default=160)
    parser.add_argument("--factors", type=float, nargs="+", default=FACTORS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    args.output.mkdir(parents=True, exist_ok=True)
    trials = Trials(args.data, args.output / "trials.jsonl")
    print("| model | rms | `lr` | `adapter_lr` |" + "".join(f" {factor:g}x |" for factor in args.factors))
    print("|---" * (4 + len(args.factors)) + "|")
    for model in args.models:
        scale = Scale.of(load_weights(model, "float32"))
        rates = scale.fill(DecaConfig.parse({})).model_dump(include={"lr", "adapter_lr"})
        cells = [model, f"{scale.rms:.3f}", *(f"{rate:.1e}" for rate in rates.values())]
        for factor in args.factors:
            settings = {name: rate * factor for name, rate in rates.items()} | {"lr_schedule": "linear"}
            result = trials.run(Trial("deca", args.task, args.examples, 4, settings, model), to_beat=0)
            cells.append(f"{result.validation:.3f}")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
