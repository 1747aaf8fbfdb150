"""Divides examples between training and evaluation, and among clients. Every rank computes the same."""

import numpy as np

from deca_ds.data.config import Holding
from deca_ds.data.examples import Examples
from deca_ds.errors import DataError

HELD_OUT_SHARE, HELD_OUT_MOST, VALIDATION_MOST = 0.05, 1000, 256


def hold_out(
    examples: Examples, seed: int, most: int = HELD_OUT_MOST, by: Holding = "inputs"
) -> tuple[Examples, Examples]:
    """(training, evaluation): a random 5% of the inputs for evaluation, at least 1 and at `most`."""
    # By row of the file, so that the turns of one conversation stay on one side.
    lines = _first_like(examples) if by == "inputs" else examples.lines
    if len(np.unique(lines)) < 2:  # copies of one input can only be divided
        lines = examples.lines
    rows = np.unique(lines)
    if len(rows) < 2:
        raise DataError(
            "one example cannot serve both training and evaluation; add data, or give --eval-data"
        )
    count = min(max(1, round(HELD_OUT_SHARE * len(rows))), most)
    held = np.isin(lines, np.random.default_rng([seed, 1]).choice(rows, count, replace=False))
    return examples.select(~held), examples.select(held)


def _first_like(examples: Examples) -> np.ndarray:
    """For each example, the first line whose last example has the input that its own line's has."""
    lines, row_of, last = _last_of_rows(examples)
    _, first, group_of = np.unique(examples.inputs[last], return_index=True, return_inverse=True)
    return np.asarray(lines[first[group_of]][row_of])


def hold_out_apart(examples: Examples, seed: int, by: Holding) -> tuple[Examples, Examples]:
    """The same by a hash of each row, so that no row decides where another goes. One is held out at the least."""
    lines, row_of, last = _last_of_rows(examples)
    keys = (examples.inputs if by == "inputs" else examples.digests)[last]
    odd = np.random.default_rng([seed, 5]).integers(2**63, dtype=np.uint64) * 2 + 1
    draws = (keys * odd) / 2.0**64
    held = draws <= max(min(HELD_OUT_SHARE, HELD_OUT_MOST / len(lines)), draws.min())
    if held.all():
        return hold_out(examples, seed, by=by)
    return examples.select(~held[row_of]), examples.select(held[row_of])


def _last_of_rows(examples: Examples) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The lines, each example's index into them, and each line's last example."""
    lines, row_of = np.unique(examples.lines, return_inverse=True)
    last = np.zeros(len(lines), np.int64)
    np.maximum.at(last, row_of, np.arange(len(examples)))
    return lines, row_of, last


def set_aside(
    examples: Examples,
    evaluation: Examples | None,
    seed: int,
    validates: bool,
    by: Holding,
    apart: bool = False,
) -> tuple[Examples, Examples, Examples]:
    """(training, evaluation, validation) of one file. The rows that choose a model are never a given `evaluation`."""
    if evaluation is None:
        examples, evaluation = (hold_out_apart if apart else hold_out)(examples, seed, by=by)
        some = np.random.default_rng([seed, 4]).permutation(len(evaluation))[: VALIDATION_MOST * validates]
        return examples, evaluation, evaluation.select(np.sort(some))
    if not validates or len(np.unique(examples.lines)) < 2:
        return examples, evaluation, examples.select(slice(0))
    examples, validation = hold_out(examples, seed, VALIDATION_MOST, by)
    return examples, evaluation, validation


def split_units(
    examples: Examples, units: np.ndarray, clients: int, dirichlet: float | None, seed: int
) -> list[Examples]:
    """As `split`, with all examples of a unit at the client that has its first."""
    _, firsts, unit_of = np.unique(units, return_index=True, return_inverse=True)
    parts = split(examples.select(firsts), clients, dirichlet, seed)
    return [examples.select(np.isin(examples.rows[firsts], part.rows)[unit_of]) for part in parts]


def split(examples: Examples, clients: int, dirichlet: float | None, seed: int) -> list[Examples]:
    """One part for each client, none of them empty.

    With `dirichlet` None the parts are random and equal. Otherwise each label is divided in proportions drawn
    from a Dirichlet distribution of that concentration: the smaller it is, the stronger the skew.
    """
    if len(examples) < clients:
        raise DataError(
            f"{len(examples)} training example(s) cannot be split among {clients} clients; add data"
        )
    random = np.random.default_rng([seed, 2])
    owners = np.empty(len(examples), np.int32)
    if dirichlet is None:
        owners[random.permutation(len(examples))] = np.arange(len(examples)) % clients
    elif examples.choices is None:
        raise DataError(
            "--dirichlet skews labels, and this data has none; drop it, or give a file per client"
        )
    else:
        for label in np.unique(examples.classes):
            members = random.permutation(np.flatnonzero(examples.classes == label))
            edges = np.cumsum(random.dirichlet(np.full(clients, dirichlet)))[:-1] * len(members)
            owners[members] = np.searchsorted(edges, np.arange(len(members)) + 0.5)
        for empty in np.flatnonzero(np.bincount(owners, minlength=clients) == 0):
            owners[random.choice(np.flatnonzero(owners == np.bincount(owners).argmax()))] = empty
    ends = np.cumsum(np.bincount(owners))[:-1]
    return [examples.select(part) for part in np.split(np.argsort(owners, kind="stable"), ends)]
