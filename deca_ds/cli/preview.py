"""`deca-ds preview`: examples exactly as they are trained, with the supervised tokens marked."""

__lazy_modules__ = [
    "deca_ds.data.examples",
    "deca_ds.data.labels",
    "deca_ds.data.shapes",
    "deca_ds.data.source",
    "deca_ds.training.pretrained",
]

import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from deca_ds.cli.flags import add_settings, given
from deca_ds.data.config import DataConfig
from deca_ds.data.examples import Example, Examples
from deca_ds.data.labels import all_labels
from deca_ds.data.shapes import PAIR
from deca_ds.data.source import Source
from deca_ds.errors import ConfigError
from deca_ds.training.pretrained import Pretrained

OPEN, CLOSE = "⟦", "⟧"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="NAME_OR_DIR", help="Its weights are not loaded.")
    parser.add_argument("--data", required=True, nargs="+", metavar="FILE", help="One data file, or several.")
    parser.add_argument(
        "--count", type=int, default=3, metavar="N", help="Examples from each file. Default: 3."
    )
    parser.add_argument("--truncated", action="store_true", help="Show only examples that were shortened.")
    add_settings(parser, DataConfig, "data")


def run(args: Namespace) -> None:

    if args.count < 0:
        raise ConfigError("--count cannot be negative")
    config = DataConfig.parse(given(args, DataConfig))
    sources = [Source.open(file, config) for file in args.data]
    labels = all_labels(source.labels for source in sources)

    model = Pretrained.open(args.model)
    for source in sources:
        examples = model.encode(source, labels)
        _show(*_summary(source, examples))
        shown = (examples.select(examples.truncated) if args.truncated else examples).select(
            slice(args.count)
        )
        for index, line in enumerate(shown.lines):
            names = {"pairs": PAIR, "rated": [("bad", "good")[shown.classes[index]]]}.get(
                source.shape.kind, [""]
            )
            for name, part in zip(names, shown.parts(index), strict=True):
                title = ", ".join(filter(None, (source.place(line), name)))
                _show(f"--- {title}: {len(part.ids)} tokens", _marked(part, model.tokenizer))


def _summary(source: Source, examples: Examples) -> Iterator[str]:
    lengths = examples.lengths
    yield f"{source.name}: {source.shape}"
    yield f"{len(source):,} rows give {len(examples):,} examples of {lengths.min()} to {lengths.max()} tokens"
    yield f"{lengths.sum():,} tokens, {examples.targets.sum():,} of them {OPEN}supervised{CLOSE}"
    yield f"{examples.truncated.sum():,} shortened to fit {examples.description['max_length']} tokens"
    if counts := examples.label_counts:
        yield "labels: " + ", ".join(f"{label} ({count:,})" for label, count in counts.items())


def _marked(example: Example, tokenizer: Any) -> str:
    # Decoded from the start each time: alone, a run of tokens can lose its leading space.
    marked, done, end = "", 0, 0
    for supervised, tokens in groupby(example.supervised):
        end += len(list(tokens))
        text = tokenizer.decode(example.ids[:end], clean_up_tokenization_spaces=False)
        marked += f"{OPEN}{text[done:]}{CLOSE}" if supervised else text[done:]
        done = len(text)
    return marked


def _show(*lines: str) -> None:
    """Control characters in the data are spelled out, so that they do not act on the terminal."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], "\n".join(lines))
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="\n\n")
