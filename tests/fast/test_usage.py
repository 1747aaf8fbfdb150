"""A model with the fast step still behaves as a transformers model."""

import copy
import inspect
from concurrent.futures import ThreadPoolExecutor

import datasets
import pytest
import torch
import trl
from peft import LoraConfig, inject_adapter_in_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorWithFlattening,
    Trainer,
    TrainingArguments,
)
from transformers.integrations.neftune import activate_neftune

from deca_ds import DECA, DecaError, fast_step
from deca_ds.integrations.trainer import FastSftLoss
from tests.fast.models import assert_same, blocks, build, draw, flat, outcome, padded, stock_loss, train_only
from tests.training.runs import write_model


@pytest.fixture
def model():
    model = build()
    fast_step(model)
    return model


def test_calls_without_labels_are_stock_to_the_bit(model):
    ids = draw()[0][0][None]
    assert inspect.signature(model.forward) == inspect.signature(build().forward)
    assert torch.equal(model(ids).logits, build()(ids).logits)
    assert torch.equal(*(each.eval().generate(ids, max_new_tokens=3) for each in (model, build())))


def test_evaluation_gets_logits_in_the_shape_of_a_flat_batch(model):
    with torch.no_grad():
        output = model.eval()(**flat(draw()))
        assert_same(output.logits, torch.cat([build()(ids[None]).logits for ids, _ in draw()], dim=1))
        assert_same(output.loss, stock_loss(model, draw()))


@pytest.mark.parametrize("case", ["hidden states", "labels on padding"])
def test_a_call_that_it_cannot_answer_takes_the_plain_step_and_says_so_once(model, case, caplog):
    batch = padded(draw())
    batch |= {"output_hidden_states": True} if case == "hidden states" else {"labels": batch["input_ids"]}
    for _ in range(2):
        assert torch.equal(model(**batch).loss, build()(**batch).loss)
    assert caplog.text.count("Taking the plain step") == 1


def test_saved_and_copied_models_stand_alone(model, tmp_path):
    model.save_pretrained(tmp_path)
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), build().state_dict())
    twin = copy.deepcopy(model)
    twin.lm_head.weight.data.mul_(2)
    for each in (model, twin):
        output = each(**flat(draw()))
        assert output.logits is None
        assert_same(outcome(each, output.loss), outcome(each, stock_loss(each, draw())))


def test_a_loaded_model_stays_fast_when_transformers_resets_its_forward_methods(tmp_path):
    build().save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path).train().eval()
    step = fast_step(model)
    for training in (True, False, True):
        model.train(training)
        model.model.layers[0].mlp.forward = type(model.model.layers[0].mlp).forward.__get__(
            model.model.layers[0].mlp
        )
        assert_same(model(**flat(draw())).loss, stock_loss(build(), draw()))
        assert step.is_fast


def test_replaced_forward_methods_are_never_bypassed(model):
    layer = model.model.layers[1]
    for module, fast in ((layer.mlp.up_proj, True), (layer.mlp, False)):
        module.forward = lambda x, module=module: 3 * type(module).forward(module, x)
        assert_same(model(**flat(draw())).loss, stock_loss(model, draw()))
        assert fast_step(model).is_fast == fast


def noisy(x):
    return x + torch.randn(x.shape[0], x.shape[1], 1)


HOOKS = {
    "neftune": lambda model: activate_neftune(model, 5.0),
    "before": lambda model: model.model.layers[0].mlp.register_forward_pre_hook(lambda _, x: noisy(x[0])),
    "head": lambda model: model.lm_head.register_forward_hook(lambda _, x, logits: logits.softmax(2)),
    "backward": lambda model: model.model.norm.register_full_backward_pre_hook(lambda _, g: (noisy(g[0]),)),
    "global": lambda model: torch.nn.modules.module.register_module_forward_hook(
        lambda module, x, y: noisy(y) if module is model.model.embed_tokens else None
    ),
}


@pytest.mark.parametrize("kind", HOOKS)
def test_a_users_hook_gets_the_plain_step_for_as_long_as_it_is_there(model, kind, caplog):
    def run(model):
        DECA(model, model.model.layers[2].parameters())
        model(**batch)  # fills the prefix cache
        with HOOKS[kind](model):
            torch.manual_seed(0)
            return [outcome(model, model(**batch).loss) for _ in range(2)]

    batch = padded(draw())
    assert_same(run(model), run(build()))
    assert caplog.text.count("for calls with the module hook") == 1
    assert model(**batch).logits is None


def test_the_hooks_of_transformers_itself_leave_the_step_fast(model):
    model.enable_input_require_grads()
    model(draw()[0][0][None], output_hidden_states=True, output_attentions=True)
    assert model.model.embed_tokens._forward_hooks and model.model.layers[0]._forward_hooks
    assert model(**flat(draw())).logits is None


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_token_beyond_the_embedding_is_refused_even_as_padding(name):
    model, batch = build(name), padded(draw())
    fast_step(model)
    batch["input_ids"][batch["attention_mask"] == 0] = 61
    with pytest.raises(DecaError, match=r"token id 61 is outside the model's 61 .*resize_token_embeddings"):
        model(**batch)
    model.resize_token_embeddings(62, mean_resizing=False)
    assert model(**batch).loss.isfinite()


def test_copies_train_side_by_side_on_threads(model):
    def run(seed, model):
        return [outcome(model, model(**flat(draw(seed=seed + step))).loss) for step in range(3)]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, range(4), [copy.deepcopy(model) for _ in range(4)]))
    assert_same(results, [run(seed, model) for seed in range(4)])


@pytest.mark.parametrize("change", ["adapters", "adapter on the head", "vocabulary", "checkpoint wrappers"])
@pytest.mark.parametrize("first", [False, True])
def test_modules_swapped_before_or_after_are_honoured(change, first):
    model = build()
    if first:
        fast_step(model)
    if change == "vocabulary":
        model.resize_token_embeddings(80, mean_resizing=False)
    elif change == "checkpoint wrappers":
        apply_activation_checkpointing(model, check_fn=lambda module: module in model.model.layers)
    else:
        targets = ["q_proj", "down_proj"] if change == "adapters" else ["lm_head"]
        inject_adapter_in_model(LoraConfig(target_modules=targets, init_lora_weights=False), model)
    step = fast_step(model)
    assert_same(outcome(model, model(**flat(draw())).loss), outcome(model, stock_loss(model, draw())))
    assert step.is_fast == (change != "adapter on the head")


def test_trainer_reaches_the_same_weights_and_scores(model, tmp_path):
    rows = [
        {"input_ids": ids.tolist(), "labels": labels.tolist()}
        for ids, labels in draw((9, 3, 14, 7, 5, 8, 6, 4))
    ]

    def pad(rows):
        return padded([(torch.tensor(row["input_ids"]), torch.tensor(row["labels"])) for row in rows])

    def train(model, collator):
        sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2}
        arguments = TrainingArguments(
            tmp_path, optim="sgd", learning_rate=0.1, save_strategy="no", use_cpu=True, **sizes
        )
        trainer = Trainer(model, arguments, collator, rows)
        trainer.train()
        trainer.data_collator = pad
        return model.state_dict(), torch.from_numpy(trainer.predict(rows).predictions)

    assert_same(train(model, DataCollatorWithFlattening(return_flash_attn_kwargs=True)), train(build(), pad))


def test_frozen_layers_and_head_save_under_half_of_what_the_stock_forward_saves():
    def saved(model):
        train_only(model, blocks(model)[1])
        storages, weights = {}, {p.data_ptr() for p in model.parameters()}

        def note(x):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            loss = model(**padded(draw((40, 40), shared=0))).loss
        assert loss.requires_grad
        return sum(size for at, size in storages.items() if at not in weights)

    model, stock = (build(vocab_size=512, num_hidden_layers=6).bfloat16() for _ in range(2))
    fast_step(model)
    assert saved(model) < saved(stock) / 2


def test_bad_input_is_refused_with_its_cause(model):
    batch = flat(draw())
    with pytest.raises(DecaError, match="label 61 is outside the model's 61 tokens"):
        model(**batch | {"labels": torch.full_like(batch["labels"], 61)})
    with pytest.raises(DecaError, match="must match"):
        model(**batch | {"labels": batch["labels"][:, 1:]})
    with pytest.raises(DecaError, match="per_example needs"):
        model(batch["input_ids"], per_example=True)
    with pytest.raises(DecaError, match="cache_bytes"):
        fast_step(model, -1)


@pytest.mark.parametrize("configured", [False, True])
def test_trls_own_weight_for_a_routers_loss_holds(tmp_path, configured):
    tokenizer = AutoTokenizer.from_pretrained(write_model(tmp_path / "model"))
    rows = datasets.Dataset.from_list([{"input_ids": ids.tolist()} for ids, _ in draw()])
    options = {"use_cpu": True, "bf16": False, "loss_type": "nll", "gradient_checkpointing": False}
    options |= {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2, "max_steps": 1}

    def loss(kind):
        model = build("mixtral", output_router_logits=configured, router_aux_loss_coef=0.5)
        if kind is not trl.SFTTrainer:
            fast_step(model)
        config = trl.SFTConfig(tmp_path, save_strategy="no", **options)
        return kind(model, config, train_dataset=rows, processing_class=tokenizer).train().training_loss

    assert loss(type("Fast", (FastSftLoss, trl.SFTTrainer), {})) == pytest.approx(loss(trl.SFTTrainer))
