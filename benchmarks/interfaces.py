"""Step time through each interface, beside stock ZeRO AdamW and BAdam.

    python benchmarks/interfaces.py [--model NAME] [--scale N]

Two ranks take one pass over the same examples, made of random words, in every row: as two clients of one
rank, then as one client of two. A run covers a whole round, so its time includes every block switch.
"""

import gc
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

RANKS, LR, LAYERS_PER_BLOCK = 2, 1e-5, 2
#: Median tokens in an example, examples in a rank's batch, and steps.
INPUTS = {"small": (24, 4, 20), "large": (192, 4, 10)}


class Trials:
    """Each method trains a fresh model and returns the seconds that its steps took."""

    def __init__(self, name: str, file: Path, batch_size: int, steps: int, world: Any) -> None:
        from transformers import AutoTokenizer, DataCollatorForSeq2Seq

        from deca_ds.data import DataConfig, Source, collate

        self.name, self.file, self.batch_size, self.steps, self.world = name, file, batch_size, steps, world
        tokenizer = AutoTokenizer.from_pretrained(name)
        examples = Source.open(file, DataConfig()).encode(tokenizer, None, context=2048)
        flat = (collate([examples[index]]) for index in range(world.client, len(examples), world.clients))
        self.rows = [{key: row[key][0].tolist() for key in ("input_ids", "labels")} for row in flat]
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        self.collate = DataCollatorForSeq2Seq(tokenizer)
        self.settings = {"lr": LR, "total_steps": steps, "layers_per_block": LAYERS_PER_BLOCK}

    def _model(self, fast: bool = False) -> Any:
        from transformers import AutoModelForCausalLM

        import deca_ds

        model = AutoModelForCausalLM.from_pretrained(self.name, dtype="float32").to(self.world.device).train()
        if fast:
            deca_ds.fast_step(model)
        return model

    def _config(self, stage: int, deca: bool = True) -> dict[str, Any]:
        return {
            "train_micro_batch_size_per_gpu": self.batch_size,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": 1.0,
            "zero_optimization": {"stage": stage},
        } | ({"optimizer": {"type": "DECA", "params": self.settings}} if deca else {})

    def _now(self) -> float:
        import torch

        if self.world.device.type == "cuda":
            torch.cuda.synchronize()
        self.world.gather(None)
        return time.perf_counter()

    def _loop(self, model: Any, backward: Callable[[Any], None], step: Callable[[], None]) -> float:
        from torch.utils.data import DataLoader, DistributedSampler

        loader = DataLoader(
            self.rows, self.batch_size, sampler=DistributedSampler(self.rows), collate_fn=self.collate
        )
        start = self._now()
        for batch in loader:
            backward(model(**batch.to(self.world.device), use_cache=False).loss)
            step()
        return self._now() - start

    def initialize(self, stage: int, fast: bool) -> float:
        import deepspeed

        engine = deepspeed.initialize(model=self._model(fast), config=self._config(stage))[0]
        return self._loop(engine, engine.backward, engine.step)

    def trainer(self, stage: int, fast: bool) -> float:
        from transformers import Trainer, TrainerCallback, TrainingArguments

        times: list[float] = []
        clock = TrainerCallback()
        clock.on_epoch_begin = clock.on_epoch_end = lambda *_, **__: times.append(self._now())
        args = TrainingArguments(
            str(self.file.parent / "trainer"),
            per_device_train_batch_size=self.batch_size,
            num_train_epochs=1,
            learning_rate=LR,
            save_strategy="no",
            disable_tqdm=True,
            deepspeed=self._config(stage),
        )
        Trainer(self._model(fast), args, self.collate, self.rows, callbacks=[clock]).train()
        return times[1] - times[0]

    def pytorch(self, fast: bool) -> float:
        from torch.distributed.fsdp import fully_shard

        import deca_ds

        model = self._model(fast)
        if self.world.shards > 1:
            for module in (*model.base_model.layers, model):
                fully_shard(module)
        optimizer = deca_ds.DECA(model, max_grad_norm=1.0, **self.settings)
        return self._loop(model, lambda loss: loss.backward(), optimizer.step)

    def adamw(self, stage: int) -> float:
        import deepspeed
        import torch

        model = self._model()
        optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)
        engine = deepspeed.initialize(
            model=model, optimizer=optimizer, config=self._config(stage, deca=False)
        )[0]
        return self._loop(engine, engine.backward, engine.step)

    def badam(self) -> float:
        import deepspeed
        import torch
        from transformers.integrations import HfDeepSpeedConfig

        from deca_ds.algorithm.blocks import plan_blocks
        from deca_ds.config import DecaConfig

        model = self._model()
        shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
        blocks = plan_blocks(model, shapes, DecaConfig(layers_per_block=LAYERS_PER_BLOCK))
        visit = max(1, self.steps // len(blocks))
        config = self._config(3, deca=False) | {"zero_allow_untested_optimizer": True}
        detected = HfDeepSpeedConfig(config)  # while this lives, BAdam sees ZeRO-3; also when it is imported
        from badam import BlockOptimizer

        optimizer = BlockOptimizer(
            base_optimizer=torch.optim.AdamW(model.parameters(), LR, fused=True),
            named_parameters_list=list(model.named_parameters()),
            block_prefix_list=[list(block.names) for block in blocks],
            switch_block_every=2 * self.steps,
            switch_mode="ascending",
            verbose=0,
        )
        engine, optimizer.ds_optimizer, *_ = deepspeed.initialize(
            model=model, optimizer=optimizer, config=config
        )
        del detected

        def step() -> None:
            engine.step()
            # BAdam 1.4 fails under this DeepSpeed if it switches within the step, or if this cache outlives a switch.
            if engine.global_steps % visit == 0 and engine.global_steps < self.steps:
                optimizer.switch_trainable_params()
                engine.optimizer._params_with_grad_partition = None

        return self._loop(engine, engine.backward, step)

    def all(self) -> Iterator[tuple[str, Callable[[], float]]]:
        sharded = self.world.shards > 1
        stage = 3 if sharded else 2
        ways: dict[str, Callable[[bool], float]] = {
            f"`deepspeed.initialize`, ZeRO-{stage}": partial(self.initialize, stage),
            f"`Trainer`, ZeRO-{stage}": partial(self.trainer, stage),
            "FSDP2" if sharded else "Plain PyTorch": self.pytorch,
        }
        for name, way in ways.items():
            yield name, partial(way, False)
            yield f"{name}, `fast_step`", partial(way, True)
        if sharded:
            yield "Stock AdamW, ZeRO-2", partial(self.adamw, 2)
            yield "Stock AdamW, ZeRO-3", partial(self.adamw, 3)
            yield "BAdam, ZeRO-3", self.badam


def measure(args: Namespace) -> None:
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    import deca_ds

    world = deca_ds.init_distributed(args.clients)
    results: dict[str, dict[str, float]] = {}
    for size, (_, batch_size, steps) in INPUTS.items():
        trials = Trials(args.model, args.folder / f"{size}.jsonl", batch_size, steps * args.scale, world)
        if not results:
            trials.pytorch(fast=True)  # libraries set themselves up at their first call
        for name, trial in trials.all():
            results.setdefault(name, {})[size] = 1000 * trial() / trials.steps
            unset_hf_deepspeed_config()  # or the next model would be loaded partitioned
            gc.collect()
    if world.is_leader:
        (args.folder / "results.json").write_text(json.dumps(results))


def write_examples(file: Path, median: int, count: int) -> None:
    random = np.random.default_rng(0)
    words = ["the", "of", "and", "to", "in", "is", "for", "on", "that", "with", "as", "was"]
    with file.open("w") as lines:
        for length in np.clip(random.lognormal(np.log(median), 0.4, count), 4, 4 * median).astype(int):
            text = random.choice(words, length)
            halves = {
                "prompt": " ".join(text[: length // 2]),
                "completion": " ".join(["", *text[length // 2 :]]),
            }
            print(json.dumps(halves), file=lines)


def launch(args: Namespace, clients: int, folder: Path) -> dict[str, dict[str, float]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [Path(sys.executable).with_name("deepspeed"), f"--num_gpus={RANKS}", "--master_addr=127.0.0.1"]
    flags = [f"--model={args.model}", f"--scale={args.scale}", f"--clients={clients}", f"--folder={folder}"]
    done = subprocess.run(
        [*launcher, f"--master_port={port}", __file__, *flags],
        env={"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // RANKS))} | os.environ,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise SystemExit(done.stderr[-4000:])
    return dict(json.loads((folder / "results.json").read_text()))


def command_line(args: Namespace, clients: int, folder: Path) -> dict[str, dict[str, float]]:
    """In processes of its own, which have none of the patches that scripts get."""
    stage, config, times = 2 if clients == RANKS else 3, folder / "config.json", {}
    config.write_text(json.dumps({"zero_optimization": {"stage": stage}, "optimizer": {"type": "DECA"}}))
    for size, (_, batch_size, steps) in INPUTS.items():
        settings = {
            "model": args.model,
            "data": folder / f"{size}.jsonl",
            "eval-data": folder / "held-out.jsonl",
            "output": (output := folder / f"{size}-{stage}"),
            "clients": clients,
            "shards": RANKS // clients,
            "batch-size": batch_size,
            "max-steps": steps * args.scale,
            "layers-per-block": LAYERS_PER_BLOCK,
            "dtype": "float32",
            "max-grad-norm": 1.0,
            "deepspeed-config": config,
        }
        flags = (f"--{name}={value}" for name, value in settings.items())
        subprocess.run([sys.executable, "-m", "deca_ds", "train", *flags], check=True, capture_output=True)
        summary = json.loads((output / "summary.json").read_text())
        times[size] = 1000 * summary["seconds"] / summary["steps"]
    return {f"`deca-ds train`, ZeRO-{stage}": times}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument(
        "--scale", type=int, default=1, help="Multiplies the steps; a deeper model needs more."
    )
    for name, kind in (("--clients", int), ("--folder", Path), ("--local_rank", int)):
        parser.add_argument(name, type=kind, help=SUPPRESS)
    args = parser.parse_args()
    if args.folder:
        measure(args)
        return
    print(
        "| Clients x ranks | Interface | "
        + " | ".join(f"{size.title()}, ms a step" for size in INPUTS)
        + " |"
    )
    print("|---|---|" + "---:|" * len(INPUTS))
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_examples(folder / "held-out.jsonl", 8, 4)
        for size, (median, batch_size, steps) in INPUTS.items():
            write_examples(folder / f"{size}.jsonl", median, RANKS * batch_size * steps * args.scale)
        for clients in (RANKS, 1):
            for name, times in (command_line(args, clients, folder) | launch(args, clients, folder)).items():
                cells = " | ".join(f"{value:.0f}" for value in times.values())
                print(f"| {clients} x {RANKS // clients} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
