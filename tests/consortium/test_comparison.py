"""The intervals of the comparison cover the truth about as often as they say."""

import numpy as np

from deca_ds.training import comparison


def compared(random, count, right):
    """Each model is right with its own probability. An example is as hard for all of them."""
    truth, hardness = random.integers(2, size=count), random.random(count)
    losses = {
        name: 1.0 + (np.arange(2) != np.where(hardness < p, truth, 1 - truth)[:, None])
        for name, p in right.items()
    }
    return comparison.compare(losses, np.ones(count), truth, ["no", "yes"])


def test_intervals_cover_the_truth_and_the_paired_one_is_narrower(monkeypatch):
    monkeypatch.setattr(comparison, "_DRAWS", 200)
    random, right = np.random.default_rng(0), {"base": 0.5, "alone": 0.7, "together": 0.75}
    found = [compared(random, 300, right)["scores"]["accuracy"] for _ in range(60)]
    for name, truth in (right | {comparison.GAIN: 0.05}).items():
        assert np.mean([each[name][1] <= truth <= each[name][2] for each in found]) > 0.85
    width = {name: np.mean([each[name][2] - each[name][1] for each in found]) for name in found[0]}
    assert (
        abs(width["base"] - 2 * 1.96 * (0.25 / 300) ** 0.5) < 0.01
        and width[comparison.GAIN] < 0.6 * width["alone"]
    )


def test_the_verdict_follows_the_interval():
    random = np.random.default_rng(1)
    verdicts = [
        comparison.verdict(compared(random, 200, {"base": 0.5, "alone": 0.7, "together": together}))
        for together in (0.9, 0.7, 0.5)
    ]
    assert [text.split(":")[0] for text in verdicts] == [
        "Joining helped",
        "These examples cannot tell whether joining helped",
        "Joining did not help",
    ]
