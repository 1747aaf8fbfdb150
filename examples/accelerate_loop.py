"""An accelerate loop with the DeepSpeed plugin.

deepspeed --num_gpus 4 examples/accelerate_loop.py --clients 2 --data examples/demo/train.csv
"""

from argparse import ArgumentParser

from accelerate import Accelerator
from accelerate.utils import DeepSpeedPlugin, DummyOptim, DummyScheduler
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

import deca_ds

parser = ArgumentParser()
parser.add_argument("--data", required=True, help="A CSV file with a `text` column.")
parser.add_argument("--model", default="EleutherAI/pythia-14m")
parser.add_argument("--output", default="runs/accelerate_loop")
parser.add_argument("--clients", type=int, default=2)
parser.add_argument("--local_rank", type=int)
args = parser.parse_args()

deca_ds.init_distributed(args.clients)  # before Accelerator

config = {
    "train_micro_batch_size_per_gpu": "auto",
    "zero_optimization": {"stage": 2},
    "optimizer": {"type": "DECA", "params": {"lr": "auto"}},  # in place of "AdamW"
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": {"warmup_max_lr": "auto", "warmup_num_steps": 2, "total_num_steps": "auto"},
    },
}
accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config))
model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32").train()
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
data = [tokenizer(text, truncation=True, max_length=512) for text in Dataset.from_csv(args.data)["text"]]
loader = DataLoader(data, 4, shuffle=True, collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm=False))

epochs = 2
optimizer = DummyOptim(model.parameters(), lr=1e-4)
scheduler = DummyScheduler(optimizer, total_num_steps=epochs * len(loader))
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
for _ in range(epochs):
    for batch in loader:
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

accelerator.unwrap_model(model).save_pretrained(
    args.output, is_main_process=accelerator.is_main_process, state_dict=accelerator.get_state_dict(model)
)
