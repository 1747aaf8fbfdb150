"""Whether joining helped: the base model, a site's own and the joint one, on the same held-out examples."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deca_ds.training.scores import scores_of

#: Examples that are compared, at the most.
MOST = 10_000
_DRAWS = 1000
#: The name of the difference that the question is about.
GAIN = "together - alone"


def compare(
    losses: Mapping[str, NDArray[np.float64]],
    tokens: NDArray[Any],
    truth: NDArray[Any],
    labels: Sequence[str] | None,
) -> dict[str, Any]:
    """`losses` has a row for each example, of the summed loss of each label, or of its one answer.

    Each figure is a value and the ends of its 95% interval. All models get the same resamples of the examples, so
    their difference is known better than their own intervals suggest.
    """
    count, width, random = len(truth), len(labels or [None]), np.random.default_rng(0)
    own = {name: each[np.arange(count), truth] for name, each in losses.items()}
    pairs = {name: truth * width + each.argmin(1) for name, each in losses.items()}
    scores: dict[str, list[dict[str, float]]] = {name: [] for name in losses}
    recalls: dict[str, list[NDArray[Any]]] = {name: [] for name in losses}
    for draw in range(1 + _DRAWS):
        drawn = random.integers(count, size=count) if draw else np.arange(count)
        for name in losses:
            confusion = np.bincount(pairs[name][drawn], minlength=width**2).reshape(width, width)
            loss = own[name][drawn].sum() / tokens[drawn].sum()
            scores[name].append(scores_of(float(loss), confusion if labels else None))
            with np.errstate(invalid="ignore"):
                recalls[name].append(confusion.diagonal() / confusion.sum(1))

    def figures(values: Mapping[str, Any]) -> dict[str, list[float]]:
        values = {name: np.array(each) for name, each in values.items()}
        values[GAIN] = values["together"] - values["alone"]
        return {name: [float(x[0]), *np.nanpercentile(x, [2.5, 97.5]).tolist()] for name, x in values.items()}

    sizes = np.bincount(truth, minlength=width)
    return {
        "examples": count,
        "scores": {
            score: figures({name: [draw[score] for draw in each] for name, each in scores.items()})
            for score in scores["base"][0]
        },
        "classes": [
            {
                "label": label,
                "examples": int(sizes[index]),
                "recall": figures({name: [draw[index] for draw in each] for name, each in recalls.items()}),
            }
            for index, label in enumerate(labels or ())
            if sizes[index]
        ],
    }


def verdict(comparison: Mapping[str, Any]) -> str:
    _, low, high = comparison["scores"]["loss"][GAIN]
    if None in (low, high) or low <= 0 <= high:
        return "These examples cannot tell whether joining helped: the interval of the loss's difference includes zero."
    return (
        "Joining helped: the loss is lower than alone."
        if high < 0
        else "Joining did not help: the loss is higher than alone."
    )
