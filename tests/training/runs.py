"""A tiny model and data set, and ways to run `deca-ds train` on them."""

import contextlib
import csv
import io
import json
import os
import random
from pathlib import Path
from typing import NamedTuple

from tests.ranks import run_ranks

TOPICS = {
    "food": ["bread", "soup", "salt", "rice"],
    "sea life": ["crab", "whale", "squid", "reef"],
    "sea travel": ["ferry", "port", "sail", "deck"],
}
FILLERS = ["the", "a", "some", "old", "new", "big"]


def write_topics(path, count, seed, labels=tuple(TOPICS)):
    """Two labels share their first token, and texts differ in length."""
    generator = random.Random(seed)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for index in range(count):
            label = labels[index % len(labels)]
            words = generator.choices(FILLERS, k=generator.randint(0, 6)) + generator.choices(
                TOPICS[label], k=3
            )
            writer.writerow([" ".join(words), label])
    return path


def write_model(path, seed=0, kind="llama", **overrides):
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    words = ["<eos>", "<unk>", *FILLERS, "food", "sea", "life", "travel"]
    words += [word for topic in TOPICS.values() for word in topic]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.content }} <eos> {% endfor %}"
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<eos>", unk_token="<unk>", chat_template=template
    ).save_pretrained(path)
    sizes = {"vocab_size": len(words), "num_attention_heads": 2}
    sizes |= {"hidden_size": 32, "intermediate_size": 45, "num_hidden_layers": 3}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, eos_token_id=0, **sizes | overrides)
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(path)
    # As published models have it, though save_pretrained refuses a temperature without sampling.
    (path / "generation_config.json").write_text('{"eos_token_id": 0, "temperature": 0.7}')
    return path


def flags(**settings):
    words = ["train"]
    for name, value in settings.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        words += [f"--{name.replace('_', '-')}", *map(str, values)] if value is not None else []
    return words


class Outcome(NamedTuple):
    code: int
    text: str


def command(words):
    """Run the command in this process, which should be a forked rank."""
    from deca_ds.cli import main

    main._GRACE_SECONDS = 0
    text = io.StringIO()
    with contextlib.redirect_stderr(text), contextlib.redirect_stdout(text):
        code = main.main(words)
    return Outcome(code, text.getvalue())


def _in_turn(runs):
    return [command(flags(**settings)) for settings in runs]


def _typed(lines, directory):
    os.chdir(directory)
    return [command(list(map(str, line))) for line in lines]


def typed(*lines, directory="."):
    """The outcome of each command line, all in one process."""
    return run_ranks(1, _typed, lines, directory)[0]


def contents(folder):
    """Every file below the folder, with its bytes."""
    files = (Path(home, name) for home, _, names in os.walk(folder, followlinks=True) for name in names)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def attempt(ranks, *runs):
    """The first rank's outcome of each run, all in one launch."""
    outcomes = run_ranks(ranks, _in_turn, runs)
    for own in outcomes[1:]:
        assert [outcome.code for outcome in own] == [outcome.code for outcome in outcomes[0]], outcomes
    return outcomes[0]


def train(ranks, *runs):
    outcomes = attempt(ranks, *runs)
    for outcome in outcomes:
        assert outcome.code == 0, outcome.text
    return [outcome.text for outcome in outcomes]


def weights(run):
    from safetensors.torch import load_file

    return load_file(run / "model" / "model.safetensors")


def distance(first, second):
    first, second = weights(first), weights(second)
    assert first.keys() == second.keys()
    return max(float((first[name].float() - second[name].float()).abs().max()) for name in first)


def summary(run):
    return json.loads((run / "summary.json").read_text())


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
