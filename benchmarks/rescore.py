"""Scores the model of a run on labelled text again, with plain transformers and nothing of this project.

    python benchmarks/rescore.py RUN_FOLDER test.csv

Each label is appended to the prompt that the run's summary records, and the most probable one is the answer.
"""

import csv
import json
from argparse import ArgumentParser
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel


@torch.no_grad()
def answer_losses(model: PreTrainedModel, prompt: list[int], answers: list[list[int]]) -> torch.Tensor:
    longest = max(map(len, answers))
    targets = torch.tensor([answer + [-100] * (longest - len(answer)) for answer in answers])
    ids = torch.cat([torch.tensor([prompt] * len(answers)), targets.clamp(min=0)], dim=1)
    logits = model(ids[:, :-1], logits_to_keep=longest).logits
    return torch.nn.functional.cross_entropy(logits.transpose(1, 2), targets, reduction="none").sum(1)


def rescore(run: Path, data: Path) -> dict[str, float]:
    prompt = json.loads((run / "summary.json").read_text())["prompt"]
    model = AutoModelForCausalLM.from_pretrained(run / "model", dtype=torch.float32).eval()
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    labels = list(prompt["answers"])
    answers = [
        [*tokenizer.encode(text, add_special_tokens=False), prompt["stop_token_id"]]
        for text in prompt["answers"].values()
    ]
    with data.open(newline="", encoding="utf-8") as file:
        rows = [{name: value.strip() for name, value in row.items()} for row in csv.DictReader(file)]
    right, loss, tokens = 0, 0.0, 0
    for row in rows:
        truth = labels.index(row[prompt["answer_column"]])
        losses = answer_losses(model, tokenizer.encode(prompt["template"].format_map(row)), answers)
        right += int(losses.argmin()) == truth
        loss += float(losses[truth])
        tokens += len(answers[truth])

    start = json.loads((run / "run_config.json").read_text())["model"]
    before = dict(AutoModelForCausalLM.from_pretrained(start, dtype=torch.float32).named_parameters())
    changed = sum(not torch.equal(tensor, before[name]) for name, tensor in model.named_parameters())
    return {"accuracy": right / len(rows), "loss": loss / tokens, "changed": changed, "tensors": len(before)}


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path)
    scores = rescore(**vars(parser.parse_args()))
    print("| accuracy | loss | tensors changed |\n|---|---|---|")
    print("| {accuracy:.3f} | {loss:.3f} | {changed} of {tensors} |".format_map(scores))
