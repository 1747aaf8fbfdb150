"""TRL's SFTTrainer.

deepspeed --num_gpus 4 examples/trl_sft.py --clients 2 --data examples/demo/train.csv
"""

from argparse import ArgumentParser

from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

import deca_ds

parser = ArgumentParser()
parser.add_argument("--data", required=True, help="A CSV file with a `text` column.")
parser.add_argument("--model", default="EleutherAI/pythia-14m")
parser.add_argument("--output", default="runs/trl_sft")
parser.add_argument("--clients", type=int, default=2)
parser.add_argument("--local_rank", type=int)
args = parser.parse_args()

deca_ds.init_distributed(args.clients)  # before SFTConfig

training = SFTConfig(
    args.output,
    per_device_train_batch_size=4,
    num_train_epochs=2,
    learning_rate=1e-4,
    bf16=False,
    deepspeed={
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "zero_optimization": {"stage": 2},
        "optimizer": {"type": "DECA", "params": {"lr": "auto"}},  # in place of "AdamW"
    },
)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
deca_ds.fast_step(model)  # optional
trainer = SFTTrainer(model, training, train_dataset=Dataset.from_csv(args.data).select_columns("text"))
trainer.train()
trainer.save_model()
