"""Writing the model as a folder that plain transformers loads."""

from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from deca_ds.checkpoint import disk
from deca_ds.optimizer import DECA


def export(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, optimizer: DECA, path: Path) -> None:
    """Collective within a client, whose first rank writes. A device holds one whole tensor at a time."""
    shards, writes = optimizer.shards, optimizer.world.shard == 0
    state = {}
    for name in shards.parameters:
        tensor = shards.full(name)
        if writes:
            state[name] = tensor.detach().cpu()
    persistent = model.state_dict().keys()
    if not writes:
        return
    state |= {name: buffer.cpu() for name, buffer in model.named_buffers() if name in persistent}
    with disk.new_folder(path) as draft:
        model.save_pretrained(draft, state_dict=state, max_shard_size="5GB")
        tokenizer.save_pretrained(draft)
