"""Writing the model as a folder that plain transformers loads."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from deca_ds.checkpoint import model_folder
from deca_ds.checkpoint.base_model import BaseModelFiles, weights_hash
from deca_ds.checkpoint.model_card import ModelCard
from deca_ds.sharding.base import Shards


def export(
    shards: Shards,
    base: BaseModelFiles | None,
    tokenizer: PreTrainedTokenizerBase,
    card: ModelCard,
    path: Path,
    unrecorded: bool = False,
) -> None:
    """Collective within a client, whose first rank has the `base`, writes, and puts the weights' hash on the `card`.

    A device holds one whole tensor at a time.
    """
    model: PreTrainedModel = shards.model
    state = {}
    for name in shards.parameters:
        tensor = shards.full(name)
        if shards.rank == 0:
            state[name] = tensor.detach().cpu()
    persistent = model.state_dict().keys()
    if base is None:
        return
    state |= {name: buffer.cpu() for name, buffer in model.named_buffers() if name in persistent}
    tokenizer.chat_template = tokenizer.chat_template or card.prompt.get("chat_template")
    with model_folder.replacing(path, card, unrecorded) as draft:
        _save_model(
            model,
            base.whole(state),
            card.prompt.get("stop_token_ids") or [card.prompt["stop_token_id"]],
            draft,
        )
        tokenizer.save_pretrained(draft)
        base.complete(draft)
        card.weights = weights_hash(draft)


def _save_model(model: PreTrainedModel, state: dict[str, Any], ends: list[int | None], folder: Path) -> None:
    generation = model.generation_config
    # Generation must stop at the token that training ended each answer with.
    stops = generation.eos_token_id
    stops = [] if stops is None else stops if isinstance(stops, list) else [stops]
    if missing := [end for end in ends if end not in (*stops, None)]:
        generation.eos_token_id = [*stops, *missing]
    # save_pretrained refuses settings that from_pretrained accepts and published models have, such as a
    # temperature without sampling. That must not cost a run its result.
    model.generation_config = type(generation)()
    try:
        model.save_pretrained(folder, state_dict=state, max_shard_size="5GB", save_original_format=False)
    finally:
        model.generation_config = generation
    generation.to_json_file(folder / "generation_config.json")
