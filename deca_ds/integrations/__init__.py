"""DECA inside DeepSpeed, transformers and accelerate."""
