"""Lets TRL's `SFTTrainer` reach the fast step."""

from typing import Any

from deca_ds.integrations.hooks import Hook, around


def install() -> None:
    around("trl.trainer.sft_trainer:SFTTrainer.compute_loss", _compute_loss)


def _compute_loss(
    compute: Hook,
    trainer: Any,
    model: Any,
    inputs: dict[str, Any],
    return_outputs: bool = False,
    num_items_in_batch: Any = None,
) -> Any:
    """TRL runs the backbone and a head of its own, which goes around `model.forward` and so the fast step."""
    from transformers import Trainer

    step = vars(trainer.model).get("_deca_fast")
    plain_loss = trainer.args.loss_type == "nll" and not (trainer.compute_loss_func or trainer.label_smoother)
    if not (step and step.is_fast and plain_loss and trainer.model.training) or return_outputs:
        return compute(trainer, model, inputs, return_outputs, num_items_in_batch)
    mask = inputs.get("attention_mask")
    tokens = inputs["input_ids"].new_tensor(inputs["input_ids"].numel()) if mask is None else mask.sum()
    trainer._total_train_tokens += int(trainer.accelerator.reduce(tokens, "sum"))
    trainer._metrics["train"]["num_tokens"] = [trainer._total_train_tokens]
    return Trainer.compute_loss(trainer, model, inputs, num_items_in_batch=num_items_in_batch)
