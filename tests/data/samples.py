"""Small tokenizers built on the spot, and files to feed them."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from deca_ds.data import DataConfig, Source

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def tiny_tokenizer(template=None, sentencepiece=False):
    """One token a character, but for a few merges. Adds <s> and </s> by itself, and pads with </s>."""
    space = "▁" if sentencepiece else " "
    merges = [(":", ")"), ("\n", "\n"), (space, "g"), (space, "b")]
    alphabet = [space, "\n", "\t", "é", *map(chr, range(33, 127))]
    words = ["<unk>", "<s>", "</s>", *alphabet, *map("".join, merges)]
    backend = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, merges, unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    if sentencepiece:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always", split=False)
        backend.decoder = decoders.Metaspace(prepend_scheme="always")
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 1), ("</s>", 2)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )
    tokenizer.add_tokens(["<|turn|>", "<|end|>"], special_tokens=True)
    return tokenizer


def write(folder, content, name=None):
    """Text or bytes as they are, and a list of records as JSON Lines."""
    path = folder / (name or ("data.jsonl" if isinstance(content, list) else "data.csv"))
    if isinstance(content, list):
        content = "".join(json.dumps(record) + "\n" for record in content)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def rows(path, **settings):
    table = Source.open(path, DataConfig.parse(settings)).table
    return list(zip(table["text"].to_pylist(), table["answer"].to_pylist(), strict=True))


def encoded(folder, content, tokenizer=None, name=None, **settings):
    source = Source.open(write(folder, content, name), DataConfig.parse(settings))
    return source.encode(tokenizer or tiny_tokenizer())


def marked(examples, tokenizer):
    """Each example's text, with its supervised tokens in square brackets."""
    texts = []
    for example in examples:
        words = tokenizer.convert_ids_to_tokens(example.ids.tolist())
        pieces = [f"[{word}]" if on else word for word, on in zip(words, example.supervised, strict=True)]
        texts.append("".join(pieces).replace("][", ""))
    return texts


def chat(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]
