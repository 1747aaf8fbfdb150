"""Which sites took part in which steps. It travels in the views, so all sites end with the same record."""

from collections.abc import Collection, Mapping, Sequence

#: By a site's name, the steps that had been taken when it came, when it went, when it came again, and so on.
type Marks = Mapping[str, Sequence[int]]


def noted(marks: Marks, members: Collection[str], step: int) -> dict[str, list[int]]:
    """With these `members` from `step` on. Steps beyond it, which a run that went back takes again, are forgotten."""
    record = {
        name: [mark for mark in marks.get(name, ()) if mark < step] for name in sorted({*marks, *members})
    }
    return {name: own + [step] * (len(own) % 2 != (name in members)) for name, own in record.items()}


def spans(marks: Marks, steps: int) -> dict[str, list[tuple[int, int]]]:
    """Each site's first and last step of every stay, counted from 1."""
    return {
        name: [
            (came + 1, went) for came, went in zip(own[::2], [*own[1::2], steps], strict=False) if came < went
        ]
        for name, own in marks.items()
    }


def as_text(stays: Sequence[Sequence[int]]) -> str:
    return ", ".join(f"{first:,} to {last:,}" for first, last in stays) or "none"
