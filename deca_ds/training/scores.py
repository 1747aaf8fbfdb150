"""Accuracy and macro-F1 from the counts of true against predicted labels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def scores_of(loss: float, confusion: NDArray[Any] | None) -> dict[str, float]:
    scores = {"loss": loss}
    if confusion is not None:
        # F1 = 2 TP / (2 TP + FP + FN), over the labels that occur or are predicted.
        mentions = confusion.sum(0) + confusion.sum(1)
        scores["accuracy"] = float(confusion.trace() / confusion.sum())
        scores["macro_f1"] = float(np.mean(2 * confusion.diagonal()[mentions > 0] / mentions[mentions > 0]))
    return scores
