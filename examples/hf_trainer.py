"""transformers' Trainer at ZeRO stage 3, with the fast step.

deepspeed --num_gpus 4 examples/hf_trainer.py --clients 2 --data examples/demo/train.csv
"""

from argparse import ArgumentParser

from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

import deca_ds

parser = ArgumentParser()
parser.add_argument("--data", required=True, help="A CSV file with a `text` column.")
parser.add_argument("--model", default="EleutherAI/pythia-14m")
parser.add_argument("--output", default="runs/hf_trainer")
parser.add_argument("--clients", type=int, default=2)
parser.add_argument("--local_rank", type=int)
args = parser.parse_args()

deca_ds.init_distributed(args.clients)  # before TrainingArguments

training = TrainingArguments(
    args.output,
    per_device_train_batch_size=4,
    num_train_epochs=2,
    learning_rate=1e-4,
    eval_strategy="epoch",
    save_strategy="epoch",
    deepspeed={
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True},
        "optimizer": {"type": "DECA", "params": {"lr": "auto"}},  # in place of "AdamW"
    },
)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
deca_ds.fast_step(model)  # optional
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
data = Dataset.from_csv(args.data).select_columns("text").train_test_split(0.1, seed=0)
data = data.map(lambda row: tokenizer(row["text"], truncation=True, max_length=512))

trainer = Trainer(
    model,
    training,
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=data["train"],
    eval_dataset=data["test"],
    processing_class=tokenizer,
)
trainer.train()
trainer.save_model()
