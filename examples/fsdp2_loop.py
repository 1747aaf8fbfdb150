"""A plain PyTorch loop under FSDP2.

torchrun --nproc-per-node 4 examples/fsdp2_loop.py --clients 2 --data examples/demo/train.csv
"""

from argparse import ArgumentParser

from datasets import Dataset
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

import deca_ds

parser = ArgumentParser()
parser.add_argument("--data", required=True, help="A CSV file with a `text` column.")
parser.add_argument("--model", default="EleutherAI/pythia-14m")
parser.add_argument("--output", default="runs/fsdp2_loop")
parser.add_argument("--clients", type=int, default=2)
parser.add_argument("--local_rank", type=int)
args = parser.parse_args()

world = deca_ds.init_distributed(args.clients)  # in place of init_process_group()

model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32").train()
for layer in model.base_model.layers:
    fully_shard(layer)  # over the default process group, which is now this client
fully_shard(model)
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
data = [tokenizer(text, truncation=True, max_length=512) for text in Dataset.from_csv(args.data)["text"]]
sampler = DistributedSampler(data)
loader = DataLoader(
    data, 4, sampler=sampler, collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm=False)
)

optimizer = deca_ds.DECA(model, lr=1e-4, max_grad_norm=1.0)  # in place of AdamW and clip_grad_norm_
for epoch in range(2):
    sampler.set_epoch(epoch)
    for batch in loader:
        model(**batch.to(world.device)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
if world.shard == 0:
    model.save_pretrained(args.output, state_dict=weights)
