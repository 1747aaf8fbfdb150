"""Every chat template that TRL ships, with plain, reasoning and tool conversations."""

import re
from contextlib import suppress
from datetime import date
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.data.samples import chat, encoded

TEMPLATES = sorted(Path(find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
SPECIAL = r"<[|\uff5c][^\s<>'\"]+?>|<[\w/]+\|>|</?(?:\w+_\w+|think|s|user|assistant|system)>|\[/?[A-Z_]{4,}\]"
#: By the start of a template's name, the tokens at which that family's generation stops.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<\uff5cend\u2581of\u2581sentence\uff5c>"],
    "gemma4|diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama3": ["<|eot_id|>", "<|eom_id|>"],
    "llava": ["</s>"],
    "mistral|tinyllama|phi3|phi4_mini": ["<eos>"],
    "muse": ["<|eot|>"],
    "olmo": ["<|im_end|>", "<eos>"],
    "": ["<|im_end|>"],
}
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where."}},
    "required": ["city"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "forecast", "description": "Tells the weather.", "parameters": PARAMETERS},
    }
]
CALL = {"type": "function", "function": {"name": "forecast", "arguments": {"city": "Oslo"}}}
#: Each with the texts that each of its replies must teach.
CONVERSATIONS = {
    "plain": (
        {"messages": chat("Hello?", "Good morning.", "Sure?", "Quite certain.")},
        [["Good morning."], ["Quite certain."]],
    ),
    "reasoning": (
        {
            "messages": [
                *chat("Is 91 prime?"),
                {"role": "assistant", "content": "It is not.", "thinking": "Seven divides it."},
            ]
        },
        [["Seven divides it.", "It is not."]],
    ),
    "tools": (
        {
            "messages": [
                *chat("Any rain?"),
                {"role": "assistant", "content": "", "tool_calls": [CALL]},
                {"role": "tool", "content": "Drizzle"},
                {"role": "assistant", "content": "A little."},
            ],
            "tools": TOOLS,
        },
        [["forecast", "city", "Oslo"], ["A little."]],
    ),
}


CONVERSATIONS["calls with text and reasoning"] = (
    {
        "messages": [
            *chat("Any rain?"),
            {
                "role": "assistant",
                "content": "One moment.",
                "reasoning": "I must look.",
                "tool_calls": [CALL, {"name": "tides", "arguments": {"port": "Bergen"}}],
            },
        ]
    },
    [["I must look.", "One moment.", "Oslo", "Bergen"]],
)


def tokenizer_for(source):
    """A token for each byte, and for each marker that the template writes."""
    backend = Tokenizer(
        models.BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(False, use_regex=False),
        decoders.ByteLevel(),
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", chat_template=source
    )
    tokenizer.add_tokens(sorted(set(re.findall(SPECIAL, source))), special_tokens=True)
    return tokenizer


def replies(examples, tokenizer):
    """Each supervised stretch, with the text before it."""
    for example in examples:
        edges = [i for i in range(1, len(example.ids)) if example.supervised[i] != example.supervised[i - 1]]
        for start, stop in zip(edges[::2], [*edges[1::2], None], strict=False):
            yield tokenizer.decode(example.ids[:start]), tokenizer.decode(example.ids[start:stop])


def at_inference(tokenizer, messages, **options):
    """What transformers builds, with the date fixed. Templates for images take only typed parts."""
    template = re.sub(
        r"strftime_now\(\s*(['\"])(.*?)\1\s*\)",
        lambda m: repr(date(2025, 1, 1).strftime(m[2])),
        tokenizer.chat_template,
    )
    parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    for form in (messages, parts):
        with suppress(Exception):
            text = tokenizer.apply_chat_template(
                form, chat_template=template, add_generation_prompt=True, tokenize=False, **options
            )
            if all(message["content"] in text for message in messages):
                return text
    raise AssertionError("no form shows the messages")


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_prompts_are_those_of_inference_and_replies_are_whole_and_end_generation(tmp_path, path):
    tokenizer = tokenizer_for(path.read_text())
    stops = next(tokens for start, tokens in STOPS.items() if re.match(start, path.stem))
    for kind, (record, taught) in CONVERSATIONS.items():
        examples = encoded(tmp_path, [record], tokenizer, max_length=20_000)
        found = list(replies(examples, tokenizer))
        saved = tokenizer.convert_ids_to_tokens(examples.description["stop_token_ids"])
        assert len(found) == len(taught) and set(saved) <= set(stops), (kind, found, saved)
        for (prompt, reply), texts in zip(found, taught, strict=True):
            assert all(text in reply.partition(texts[0])[2] for text in texts[1:]) and texts[0] in reply, (
                kind,
                reply,
            )
            assert texts[-1] not in prompt and "?" not in reply and '"type": "t' not in reply, (kind, reply)
            ends = re.findall("|".join(map(re.escape, saved)), reply)
            assert len(ends) == 1 and reply.endswith(ends[0]), (kind, reply)
            opened = prompt.rpartition("?")[2].rpartition("Drizzle")[2] + reply
            assert opened.count("<think>") <= opened.count("</think>") <= 1, (kind, opened)
        messages, (first, _), (last, _) = record["messages"], found[0], found[-1]
        if kind == "plain":
            assert [first, last] == [at_inference(tokenizer, messages[:count]) for count in (1, 3)]
        elif kind == "reasoning":
            assert first == at_inference(tokenizer, messages[:1], enable_thinking=True, thinking=True)
        elif kind == "tools":
            assert "Tells the weather." in first and "Oslo" in last and "Drizzle" in last
            assert "Tools: [" in first or first == at_inference(tokenizer, messages[:1], tools=TOOLS)
