"""The memory model against the tensors that real steps allocate."""

import json
import random
import weakref

import pytest
from torch import Tensor, ops
from torch.distributed.tensor import DTensor
from torch.nn import Parameter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from deca_ds.planning.moments import WEIGHTS
from deca_ds.planning.plan import Planner
from deca_ds.planning.ranks import ZERO3_DEFAULTS
from deca_ds.training import rank_run
from deca_ds.training.resolve import resolve
from tests.ranks import run_ranks
from tests.training.runs import FILLERS, command, flags, write_model

SIZES = {"hidden_size": 128, "num_hidden_layers": 6, "num_attention_heads": 4, "vocab_size": 3000}
LLAMA = {"intermediate_size": 384, "num_key_value_heads": 2}
FEW_TOKENS = {"batch_size": 1, "max_length": 16}
#: Ranks, the model's family and config, and the run's settings.
CASES = {
    "activations": (1, "llama", LLAMA, {}),
    "no adapters": (1, "llama", LLAMA, {"adapter_rank": 0}),
    "checkpointing": (1, "llama", LLAMA, {"activation_checkpointing": True}),
    "tied embedding": (1, "llama", LLAMA | {"tie_word_embeddings": True, "vocab_size": 20000}, FEW_TOKENS),
    "split embedding": (1, "llama", LLAMA | {"vocab_size": 20000}, FEW_TOKENS | {"max_block_size": 900000}),
    "dropout": (1, "gpt2", {}, {}),
    "plain step": (1, "olmo2", LLAMA, {}),
    "zero3": (2, "llama", LLAMA, {"batch_size": 2}),
    "zero3, few tokens": (2, "llama", LLAMA, FEW_TOKENS),
    "fsdp2": (2, "llama", LLAMA, FEW_TOKENS | {"sharding": "fsdp2"}),
}


class Tracker(TorchDispatchMode):
    """The most bytes that the results of operations have held at once."""

    def __init__(self):
        super().__init__()
        self.peak, self.storages = 0, weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # comes back as operations on its local tensors
        result = function(*args, **kwargs or {})
        if new := storages(result) - storages((args, kwargs)):
            self.storages |= new
            # Summed afresh, since FSDP2 resizes storages. Not after an addition: unwatched, autograd adds in place.
            if function is not ops.aten.add.Tensor and any(storage.nbytes() > 2**15 for storage in new):
                self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))
        return result


def storages(values):
    return {value.untyped_storage() for value in tree_leaves(values) if type(value) in (Tensor, Parameter)}


def peaks_of_steps(runs):
    """Beyond what the rank held before its first step, which is the weights."""
    stock, peaks = rank_run.train_steps, {}

    def tracked(run, engine, *rest):
        with Tracker() as tracker:
            # FSDP2 made its buffers for whole weights, still empty, in the first evaluation.
            for unit in getattr(engine.optimizer.shards, "_units", ()):
                whole = unit._get_fsdp_state()._fsdp_param_group.fsdp_params
                tracker.storages |= storages([parameter.all_gather_outputs for parameter in whole])
            if adapters := engine.optimizer._visits.adapters:
                tracker.storages |= storages([adapters.state.lasting, adapters.state.flat.shards.parameters])
            stock(run, engine, *rest)
        peaks[run.output.name] = tracker.peak

    rank_run.train_steps = tracked
    for settings in runs:
        code, text = command(flags(**settings))
        assert code == 0, text
    return peaks


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folder, words = tmp_path_factory.mktemp("memory"), random.Random(0)
    texts = [{"text": " ".join(words.choices(FILLERS, k=127))} for _ in range(8)]
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, texts)))
    common = {"data": str(folder / "data.jsonl"), "clients": 1, "batch_size": 4, "max_length": 128}
    common |= {"rounds": 1, "inner_steps": 2, "max_steps": 4, "save_every": 0, "layers_per_block": 2}
    runs = {}
    for index, (name, (ranks, family, config, settings)) in enumerate(CASES.items()):
        model = write_model(folder / str(index))
        AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | config)).save_pretrained(
            model
        )
        runs[name] = common | settings | {"model": str(model), "shards": ranks, "output": folder / name}
    peaks = {}
    for ranks in (1, 2):
        peaks |= run_ranks(ranks, peaks_of_steps, [run for run in runs.values() if run["shards"] == ranks])[0]
    return {name: (runs[name], peaks[name]) for name in CASES}


@pytest.mark.parametrize("case", CASES)
def test_the_tensors_of_a_step_are_predicted(measured, case):
    settings, peak = measured[case]
    config = resolve(settings)
    (group,) = Planner(config, None, with_data=True).plan(config).groups
    in_steps = [
        parts for stage in group.footprint.stages for when, parts in stage.moments if "in block" in when
    ]
    parts = max(in_steps, key=lambda parts: parts.total())
    assert parts.total() == pytest.approx(parts[WEIGHTS] + peak, rel=0.1), parts


def test_the_assumed_defaults_are_deepspeeds():
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    assert DeepSpeedZeroConfig().model_dump(by_alias=True).items() >= ZERO3_DEFAULTS.items()
