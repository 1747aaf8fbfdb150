"""How well DECA learns beside its baselines. See docs/learning.md."""
