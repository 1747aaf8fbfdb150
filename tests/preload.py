"""Imported once by the server from which test ranks fork. It does what every rank would do alike."""

import gc

import datasets  # noqa: F401
import deepspeed  # noqa: F401
import hypothesis.strategies  # noqa: F401
import pytest  # noqa: F401
from transformers import LlamaForCausalLM, Trainer  # noqa: F401
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import deca_ds.training.start  # noqa: F401

get_checkpoint_conversion_mapping("llama")  # compiles a thousand patterns
# Or each rank's collector would visit, and so copy, every page of the libraries.
gc.freeze()
