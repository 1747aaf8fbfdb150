"""A deprecated call fails a test if this package makes it, in whichever process, but not if a library does."""

import subprocess
import sys
import warnings

import pytest

from tests.ranks import run_ranks

KINDS = (DeprecationWarning, PendingDeprecationWarning, FutureWarning)


def fatal_warnings():
    import deca_ds.training.start  # noqa: F401  (no library that it loads may put its own filter first)

    found = []
    for module in ("deca_ds", "deca_ds.optimizer.deca", "torch.optim", "deca_dsx"):
        for kind in KINDS:
            try:
                with warnings.catch_warnings(record=True):
                    warnings.warn_explicit("old", kind, "file.py", 1, module)
            except kind:
                found.append((module, kind.__name__))
    return str(found)


def in_a_subprocess():
    script = "from tests.test_deprecations import fatal_warnings; print(fatal_warnings(), end='')"
    return subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1]


def in_a_rank():
    return run_ranks(1, fatal_warnings)[0]


@pytest.mark.parametrize("ask", [fatal_warnings, in_a_rank, in_a_subprocess])
def test_only_our_own_deprecated_calls_are_errors(ask):
    ours = ("deca_ds", "deca_ds.optimizer.deca")
    assert ask() == str([(module, kind.__name__) for module in ours for kind in KINDS])
