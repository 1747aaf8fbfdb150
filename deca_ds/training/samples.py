"""A few held-out prompts with the model's answers, for people to read."""

from typing import Any

import torch

from deca_ds.data.examples import Example, Examples

COUNT, MOST_TOKENS = 3, 24


class Samples:
    """Collective within a client, whose ranks all have the same `examples`."""

    def __init__(self, examples: Examples, tokenizer: Any) -> None:
        self._cases = [_cut(examples[index]) for index in range(min(COUNT, len(examples)))]
        self._tokenizer, self._stop = tokenizer, examples.description["stop_token_id"]

    @torch.no_grad()
    def answers(self, model: Any, device: torch.device, sharded: bool) -> list[str]:
        """Greedy, and no longer than the wanted ones."""
        found, stop = (
            [],
            {} if self._stop is None else {"eos_token_id": self._stop, "pad_token_id": self._stop},
        )
        plain = {
            "do_sample": False,
            "num_beams": 1,
            "repetition_penalty": 1.0,
            "temperature": 1.0,
            "top_p": 1.0,
            "synced_gpus": sharded,
        }
        model.eval()
        for prompt, wanted in self._cases:
            ids = torch.tensor([prompt], device=device)
            output = model.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=len(wanted), **plain, **stop
            )
            found.append(self._text(output[0, len(prompt) :].tolist()))
        model.train()
        return found

    def described(self, **answers: list[str]) -> list[dict[str, str]]:
        return [
            {"prompt": self._text(prompt), "wanted": self._text(wanted)}
            | dict(zip(answers, given, strict=True))
            for (prompt, wanted), *given in zip(self._cases, *answers.values(), strict=False)
        ]

    def _text(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))


def _cut(example: Example) -> tuple[list[int], list[int]]:
    """Raw text has no prompt, so its beginning serves."""
    length = example.prompt_length if example.prompt_length > 1 else max(1, min(len(example.ids) // 2, 64))
    return example.ids[:length].tolist(), example.ids[length : length + MOST_TOKENS].tolist()
