"""The fast causal-LM step: the stock loss and gradients from far less work."""

from deca_ds.fast.step import FastStep, fast_step

__all__ = ["FastStep", "fast_step"]
