"""Token ids that a model cannot embed. On a GPU they would end in a device-side assertion that names nothing."""

from typing import Any

from deca_ds.errors import DataError


def embedding_rows(model: Any) -> int | None:
    """None unless this is a text model of transformers: others may have ids that never reach the embedding."""
    if getattr(getattr(model, "config", None), "sub_configs", None) != {}:
        return None
    try:
        embedding = model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    # An adapter keeps the embedding as its base layer.
    return getattr(getattr(embedding, "base_layer", embedding), "num_embeddings", None)


def check_token_ids(model: Any, ids: Any) -> None:
    """`ids` is a tensor or an array."""
    rows = embedding_rows(model)
    if rows and len(wrong := ids[ids >= rows]):
        raise DataError(
            f"token id {int(wrong[0])} is outside the model's {rows} embedding rows; use the model's own "
            "tokenizer, or call model.resize_token_embeddings(len(tokenizer)) before training"
        )
