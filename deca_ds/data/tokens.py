"""Text to tokens, so that a prompt has the tokens that it will have at inference, whatever follows it."""

from typing import Any, NamedTuple

from deca_ds.errors import DataError

Ids = list[int]


class Draft(NamedTuple):
    """An example before it is stored."""

    line: int
    ids: Ids
    supervised: list[bool]
    label: int = -1
    truncated: bool = False
    #: In a pair, where the rejected answer's own copy of the prompt begins.
    second: int = 0


class Tokens:
    def __init__(self, tokenizer: Any) -> None:
        if tokenizer.eos_token_id is None:
            raise DataError(
                "the tokenizer has no end-of-text token, so answers could not end; set its eos_token"
            )
        self.tokenizer = tokenizer
        self.eos: int = tokenizer.eos_token_id
        # What the tokenizer puts before a text. Anything that it puts after would end the prompt.
        bare, full = self.bare(["a"])[0], tokenizer("a")["input_ids"]
        self.lead: Ids = full[: full.index(bare[0])] if bare else []
        self._anchors = list(zip("\n0=", self.bare(list("\n0=")), strict=True))

    def bare(self, texts: list[str]) -> list[Ids]:
        if not texts:
            return []
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return encoded["input_ids"]

    def opening(self, texts: list[str]) -> list[Ids]:
        """Texts that start an example: with the model's beginning-of-text token, if any, but never two."""
        return [ids if ids[: len(self.lead)] == self.lead else self.lead + ids for ids in self.bare(texts)]

    def following(self, texts: list[str]) -> list[Ids]:
        """Texts that continue an example.

        Alone, a text gets a leading space from SentencePiece tokenizers; joined to its prompt, it may merge
        with the prompt's last token. So it is tokenized behind a character with which it does not merge.
        """
        found: dict[int, Ids] = {}
        for anchor, head in [*self._anchors, ("", [])]:
            left = [index for index in range(len(texts)) if index not in found]
            for index, ids in zip(left, self.bare([anchor + texts[index] for index in left]), strict=True):
                if ids[: len(head)] == head:
                    found[index] = ids[len(head) :]
        return [found[index] for index in range(len(texts))]

    def after(self, before: str, text: str) -> Ids:
        """Like `following`, for text behind a special token, which may add or swallow a space."""
        head, ids = self.bare([before[-64:], before[-64:] + text])
        return ids[len(head) :] if ids[: len(head)] == head else self.following([text])[0]

    def ended(self, ids: Ids) -> Ids:
        return ids if ids[-1:] == [self.eos] else [*ids, self.eos]


def shorten(prompt: Ids, room: int) -> Ids:
    """Cut from the middle: the start says what the task is, and the end cues the answer."""
    if len(prompt) <= room:
        return prompt
    return prompt[: room // 2] + prompt[len(prompt) - (room - room // 2) :]


def fitted(draft: Draft, limit: int, longest: int = 0) -> Draft:
    """At most `limit` tokens, of which the answer keeps at least half if it needs them.

    Two answers keep the same prompt if each is given the length of the `longest` draft.
    """
    alike, longest = bool(longest), max(longest, len(draft.ids))
    if longest <= limit:
        return draft
    start = draft.supervised.index(True)
    room = min(longest - start, max(limit - start, limit // 2))
    kept = min(room, len(draft.ids) - start)
    while not draft.supervised[start + kept - 1]:
        kept -= 1
    prompt, rest = shorten(draft.ids[:start], limit - (room if alike else kept)), slice(start, start + kept)
    supervised = [False] * len(prompt) + draft.supervised[rest]
    return draft._replace(ids=prompt + draft.ids[rest], supervised=supervised, truncated=True)
