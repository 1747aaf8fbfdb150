"""Importing the libraries of a run, which is most of its start-up, with the least work."""

import atexit
import gc
import sys
from importlib import import_module

#: What every rank needs, and what a rank under DeepSpeed needs besides, whatever the model.
TRAINER = ("deca_ds.training.start", "transformers.masking_utils", "transformers.modeling_layers")
DEEPSPEED = "deca_ds.integrations.deepspeed_engine"


def preload(*modules: str) -> None:
    """Imports make a million objects that stay. Collecting among them would cost a quarter of the time."""
    if missing := [module for module in modules if module not in sys.modules]:
        gc.disable()
        try:
            for module in missing:
                import_module(module)
            import_module("pyarrow").array([])  # the first array imports pandas, where that is installed
        finally:
            gc.freeze()
            gc.enable()
            atexit.register(gc.unfreeze)  # or Triton lists its objects as leaks
