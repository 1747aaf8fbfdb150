"""A hand-written DeepSpeed loop.

deepspeed --num_gpus 4 examples/deepspeed_loop.py --clients 2 --data examples/demo/train.csv
"""

from argparse import ArgumentParser

import deepspeed
import torch.distributed as dist
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

import deca_ds

parser = ArgumentParser()
parser.add_argument("--data", required=True, help="A CSV file with a `text` column.")
parser.add_argument("--model", default="EleutherAI/pythia-14m")
parser.add_argument("--output", default="runs/deepspeed_loop")
parser.add_argument("--clients", type=int, default=2)
parser.add_argument("--local_rank", type=int)
args = parser.parse_args()

deca_ds.init_distributed(args.clients)  # in place of deepspeed.init_distributed()

model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32").train()
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
data = [tokenizer(text, truncation=True, max_length=512) for text in Dataset.from_csv(args.data)["text"]]

engine, _, loader, _ = deepspeed.initialize(
    model=model,
    model_parameters=model.parameters(),
    training_data=data,
    collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    config={
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {"stage": 2},
        "optimizer": {"type": "DECA", "params": {"lr": 1e-4}},  # in place of "AdamW"
    },
)
for epoch in range(2):
    loader.data_sampler.set_epoch(epoch)
    for batch in loader:
        engine.backward(engine(**batch.to(engine.device)).loss)
        engine.step()

if dist.get_rank() == 0:
    model.save_pretrained(args.output)
    tokenizer.save_pretrained(args.output)
