"""Lazy imports keep the command line quick, and nothing depends on their being lazy."""

import subprocess
import sys

from deca_ds.cli.main import COMMANDS

HEAVY = "{'torch', 'transformers', 'deepspeed', 'datasets', 'pyarrow', 'matplotlib'}"


def printed(script):
    return subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1]


def test_help_loads_nothing_heavy():
    script = f"""
import contextlib, sys
from deca_ds.cli.main import main
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
print({HEAVY} & set(sys.modules))
"""
    assert printed(script) == "set()"


def test_the_package_imports_without_deepspeed_where_python_has_no_lazy_imports():
    script = f"""
import importlib, sys
sys.set_lazy_imports_filter(lambda importer, *_: not (importer or "").startswith("deca_ds"))
sys.modules["deepspeed"] = sys.modules["datasets"] = sys.modules["mpi4py"] = None
import deca_ds
print("torch" in sys.modules, all(importlib.import_module(f"deca_ds.cli.{{name}}") for name in {list(COMMANDS)}))
"""
    assert printed(script) == "True True"
