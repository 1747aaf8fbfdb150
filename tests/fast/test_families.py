"""Every family of causal language models in the installed transformers is fast and exact, or plain with a reason."""

import inspect
from functools import cache

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from deca_ds import fast_step
from deca_ds.errors import ConfigError
from deca_ds.training.pretrained import open_config
from tests.fast import zoo
from tests.fast.models import draw, flat, outcome, padded

pytestmark = pytest.mark.filterwarnings("ignore")
POPULAR = (
    "gemma2 gemma3 gemma3n_text gemma4 qwen3_moe gpt_oss phi3 olmo2 olmo3 smollm3 deepseek_v3 granite cohere2"
)
RECURRENT = "qwen3_5 qwen3_next mamba mamba2 jamba lfm2 rwkv xlstm recurrent_gemma"


@cache
def verdict(kind):
    """Why it is plain, and why it is padded, once its loss and gradients have been held to the stock ones."""
    model, examples = zoo.build(kind), draw()
    batch = padded(examples)
    if "position_ids" in inspect.signature(model.forward).parameters:
        batch["position_ids"] = torch.arange(batch["labels"].shape[1]).expand_as(batch["labels"])
    expected, step = outcome(model, model(**batch, use_cache=False).loss), fast_step(model)
    step.verify()
    if step.is_fast:
        output = model(**flat(examples))
        assert output.logits is None
        torch.testing.assert_close(outcome(model, output.loss), expected, atol=2e-5, rtol=1e-3)
        if not step.padded:
            left = padded(examples, "left")
            stock = type(model).forward(model, **left, use_cache=False)
            torch.testing.assert_close(model(**left).loss, stock.loss, atol=2e-5, rtol=0)
    return step.reason, step.padded


@pytest.mark.parametrize("kind", zoo.KINDS)
def test_a_family_is_exact_and_none_is_trained_on_the_wrong_token(kind, tmp_path):
    reason, padding = verdict(kind)
    if kind in POPULAR.split() + RECURRENT.split():
        assert not reason and bool(padding) == (kind in RECURRENT.split())
    if reason == "its loss is not that of predicting the next token":
        zoo.config_of(kind).save_pretrained(tmp_path)
        with pytest.raises(ConfigError, match="not a causal language model"):
            open_config(str(tmp_path))


def test_nine_families_in_ten_are_fast():
    verdicts = list(map(verdict, zoo.KINDS))
    fast, unpadded = (sum(not any(each[:count]) for each in verdicts) for count in (1, 2))
    print(f"{len(verdicts)} families: {fast} are fast, {unpadded} of them on a stream")
    assert fast >= 0.9 * len(verdicts) and unpadded >= 0.55 * len(verdicts)


def test_what_a_trial_in_16_bits_or_on_few_tokens_could_miss():
    def step_of(kind, **changes):
        config = AutoConfig.for_model(kind, **zoo.shrunk(AutoConfig.for_model(kind)) | changes)
        step = fast_step(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))
        step.verify()
        return step

    assert step_of("bamba").is_fast and not step_of("bamba", z_loss_coefficient=1e-3).is_fast
    assert step_of("roberta").padded and step_of("llama4_text", layer_types=["full_attention"] * 4).padded
