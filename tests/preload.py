"""Imported once by the server from which test ranks fork."""

import deepspeed  # noqa: F401
import torch.distributed.fsdp  # noqa: F401
from transformers import LlamaForCausalLM, Trainer  # noqa: F401
