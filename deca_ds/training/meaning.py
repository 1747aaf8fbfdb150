"""What a client's tokens and labels mean. Clients that differ in it would train one model towards several ends."""

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from deca_ds.data.source import Source
from deca_ds.errors import DisagreementError
from deca_ds.world.agreement import differences, digest

type Facts = Mapping[str, Any]

#: The parts of a fast tokenizer that decide a text's tokens.
_RULES = ("added_tokens", "normalizer", "pre_tokenizer", "model", "post_processor")
_MOST_SHOWN = 30


def of_tokenizer(tokenizer: Any) -> dict[str, Any]:
    rules = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {}
    return {
        "vocabulary": digest(tokenizer.get_vocab()),
        "rules": digest([tokenizer.split_special_tokens, *map(rules.get, _RULES)]),
        "first token": tokenizer.bos_token,
        "last token": tokenizer.eos_token,
        "chat template": digest(tokenizer.chat_template),
    }


def of_data(training: Source, evaluation: Source | None = None) -> dict[str, Any]:
    shape, config = training.shape, training.config
    return {
        # Instructions become conversations, so the two may be mixed.
        "shape": "chat" if shape.kind == "instruction" else shape.kind,
        "columns": [*shape.columns, shape.answer],
        "chosen": bool(config.text_columns or config.label_column or config.answer_column or config.template),
        "template": shape.template,
        "label_names": shape.label_names,
        "labels": training.labels,
        "evaluation labels": evaluation.labels if evaluation else None,
    }


def data_difference(first: Facts, second: Facts) -> str | None:
    """Columns that were recognised may have other names, as long as they give the same prompt."""
    names = ["shape", *(["columns"] if first["chosen"] or second["chosen"] else [])]
    names += ["template"] if _prompt(first) != _prompt(second) else []
    names += ["label_names"] if first["label_names"] and second["label_names"] else []
    return differences(*({name: facts[name] for name in names} for facts in (first, second)))


def require_same_data(clients: Mapping[str, Facts]) -> None:
    """`clients` are by what a message calls them."""
    for name, facts in clients.items():
        for other, theirs in clients.items():
            if difference := data_difference(facts, theirs):
                raise DisagreementError(
                    f"{name} and {other} read their data differently: {difference}. Give all the same columns, "
                    "--template and --label-names"
                )
    labels = {name: facts["labels"] or [] for name, facts in clients.items()}
    used = set().union(*labels.values())
    named = [list(facts["label_names"].values()) for facts in clients.values() if facts["label_names"]]
    # Where one file has them all, the others just lack some. Otherwise skew looks like another spelling.
    complete = named or [
        facts[key] or [] for facts in clients.values() for key in ("labels", "evaluation labels")
    ]
    if not any(used <= set(known) for known in complete):
        fullest = max(
            labels, key=lambda name: len(set(labels[name]).intersection(named[0] if named else used))
        )
        other = next(name for name in labels if set(labels[name]) - set((named or [labels[fullest]])[0]))
        pairs = shlex.join(f"{label}={label}" for label in sorted(used)[:_MOST_SHOWN])
        raise DisagreementError(
            f"{fullest} has the labels {listed(labels[fullest])}, and {other} has {listed(labels[other])}. Spell and "
            f"number them alike. If they are all different classes, say so everywhere: --label-names {pairs}"
            + " ..."
            * (len(used) > _MOST_SHOWN)
        )


def listed(labels: Sequence[str]) -> str:
    return ", ".join(map(repr, labels[:_MOST_SHOWN])) + ", ..." * (len(labels) > _MOST_SHOWN)


def _prompt(facts: Facts) -> str | None:
    columns = {name: f"{{{place}}}" for place, name in enumerate(facts["columns"][:-1])}
    return facts["template"] and str(facts["template"].format_map(columns))
