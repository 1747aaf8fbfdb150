"""The table of patches is true, and complete."""

import ast
import inspect
import sys
from pathlib import Path
from pkgutil import resolve_name

import deepspeed
import torch

import deca_ds
from deca_ds import patches
from tests.dropin.tiny import config, make_model
from tests.ranks import run_ranks

TABLE = (*patches.FREEZING, *patches.DEEPSPEED, *patches.CPU_ZERO3, *patches.SCRIPTS, *patches.CLIENTS)
LIBRARIES = (
    "accelerate",
    "deepspeed",
    "multiprocessing",
    "peft",
    "safetensors",
    "torch",
    "transformers",
    "trl",
)


def our_functions_in_libraries():
    """The identities of this package's functions in the libraries' modules and classes."""
    found = set()
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in LIBRARIES:
            classes = [value for value in vars(module).values() if issubclass(type(value), type)]
            for value in (value for owner in (module, *classes) for value in vars(owner).values()):
                if type(value) is type(our_functions_in_libraries) and "deca_ds" in value.__globals__.get(
                    "__name__", ""
                ):
                    found.add(id(value))
    return found


def patched():
    deca_ds.init_distributed(2, timeout=120)
    deepspeed.initialize(model=make_model(), config=config(3))
    targets = {patch: resolve_name(patch.target) for patch in TABLE}
    functions = [target for target in targets.values() if callable(target)]
    return {
        "untouched": [
            str(each) for each in functions if each.__code__.co_filename != inspect.getfile(patches)
        ],
        "without a handler": [patch.target for patch in TABLE if not callable(patches.handler_of(patch))],
        "unlisted": list(our_functions_in_libraries() - set(map(id, functions))),
    }


def test_every_target_exists_and_is_patched_and_no_other_function_is():
    assert run_ranks(2, patched)[0] == {"untouched": [], "without a handler": [], "unlisted": []}


def test_no_other_module_assigns_into_what_it_imported():
    found = []
    for path in Path(deca_ds.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
        foreign = {
            (alias.asname or alias.name).partition(".")[0]
            for node in imports
            for alias in node.names
            if (getattr(node, "module", None) or alias.name).partition(".")[0] in (*LIBRARIES, "wrapt")
        }
        for node in nodes:
            if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
                target = node
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr":
                target = node.args[0]
            else:
                continue
            if ast.unparse(target).replace("[", ".").partition(".")[0] in foreign:
                found.append(f"{path.name}: {ast.unparse(node)}")
        if path.name != "patches.py" and any("wrapt" in ast.unparse(node) for node in imports):
            found.append(f"{path.name} imports wrapt")
    assert found == []


def without_deepspeed():
    for name in [name for name in sys.modules if name.startswith(("deepspeed", "deca_ds.integrations."))]:
        del sys.modules[name]
    sys.modules["deepspeed"] = None
    deca_ds.init_distributed(2, timeout=120)
    model = torch.nn.Linear(2, 2, bias=False)
    torch.nn.init.ones_(model.weight)
    optimizer = deca_ds.DECA(model)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return optimizer.steps


def test_a_plain_loop_needs_no_deepspeed():
    assert run_ranks(2, without_deepspeed) == [1, 1]
