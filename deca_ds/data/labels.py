"""Class labels: their one spelling, the set that all clients share, and their tokens."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import median_high

from deca_ds.data.rows import RowError
from deca_ds.errors import ConfigError, DataError

MAX_LABELS = 1000
#: Rows of the median label, from which on a label with a single row looks like a slip.
_COMMON = 20
_INTEGER = re.compile(r"-?\d{1,18}")
# Not 01 or 1E32, which may be codes, and not 1,000.
_NUMBER = re.compile(r"[+-]?(0|[1-9]\d{0,14})(\.\d+|,\d\d?)?([eE][+-]\d\d?)?")


@lru_cache(maxsize=MAX_LABELS)
def canonical(label: str) -> str:
    """One spelling for what tools write in several: 1, 1.0 and 1e+00; true and TRUE."""
    label = " ".join(unicodedata.normalize("NFC", label).split())
    digits = unicodedata.normalize("NFKC", label)
    if _NUMBER.fullmatch(digits) and (number := float(digits.replace(",", "."))).is_integer():
        return str(int(number))
    return label.lower() if label.lower() in ("true", "false") else label


def parse_names(entries: Sequence[str] | None) -> dict[str, str]:
    """Label -> name, from names in order or from `label=name` pairs."""
    entries = entries or []
    if len(entries) == 1:
        entries = entries[0].split(",")
    paired = all("=" in entry for entry in entries)
    pairs = [entry.split("=", 1) if paired else [str(index), entry] for index, entry in enumerate(entries)]
    names = {canonical(label): canonical(name) for label, name in pairs}
    if len(names) < len(pairs) or not all(names.values()):
        raise ConfigError(f"'label_names' must give each label one name that is not empty: {list(entries)}")
    return names


def name_of(label: str, names: dict[str, str]) -> str:
    label = canonical(label)
    if not label:
        raise RowError("the label is empty; fill it in or remove the row")
    if label in names:
        return names[label]
    if names and label not in names.values():
        raise RowError(f"--label-names names {', '.join(names)}, but not the label '{label}'")
    return label


class LabelSet:
    """Collects labels, and refuses what is more likely a slip than another class."""

    def __init__(self) -> None:
        self._spellings: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    def add(self, label: str) -> None:
        self._counts[label] += 1
        if self._counts[label] > 1:
            return
        known = self._spellings.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        if known != label:
            raise RowError(
                f"the labels '{label}' and '{known}' differ only in case, width or a full stop; "
                "spell them alike, or give each label a name with --label-names LABEL=NAME ..."
            )
        if len(self._spellings) > MAX_LABELS:
            raise RowError(f"more than {MAX_LABELS:,} different labels. For free text, use --answer-column")

    def strays(self) -> list[str]:
        """Labels with a single row among common ones: a misspelling, say, or a row of totals."""
        common = self._counts and median_high(self._counts.values()) >= _COMMON
        return [label for label, count in self._counts.items() if count == 1] if common else []

    def sorted(self) -> list[str]:
        labels = sorted(self._spellings.values())
        numbers = all(_INTEGER.fullmatch(label) for label in labels)
        return sorted(labels, key=int) if numbers else labels


def all_labels(label_lists: Iterable[Sequence[str] | None]) -> list[str] | None:
    """The sorted union of several `Source.labels`, or None if no file is labelled."""
    lists = list(label_lists)
    if all(labels is None for labels in lists):
        return None
    union = LabelSet()
    for labels in lists:
        if labels is None:
            raise DataError("some data files are labelled and others are not; give all the same columns")
        try:
            for label in labels:
                union.add(label)
        except RowError as error:
            raise DataError(f"across the data files, {error}") from None
    return union.sorted()


@dataclass(frozen=True)
class Choices:
    """The answers among which labelled text chooses. Labels may share their first tokens, so score them whole."""

    labels: tuple[str, ...]
    #: Tokens of each label as an answer, end-of-text included.
    answers: tuple[tuple[int, ...], ...]
