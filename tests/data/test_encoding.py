import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from deca_ds.data import DataConfig, Source, collate
from deca_ds.data.tokens import Draft, fitted
from deca_ds.errors import ConfigError, DataError
from tests.data.samples import CHATML, chat, encoded, marked, tiny_tokenizer, write

TINY = tiny_tokenizer()
TOOL = {"name": "f", "parameters": {}}
SHAREGPT = {
    "conversations": [
        {"from": "human", "value": "q"},
        {"from": "function_call", "value": '{"name": "f", "arguments": {"x": 1}}'},
        {"from": "observation", "value": "7"},
        {"from": "gpt", "value": "a"},
    ],
    "tools": json.dumps([TOOL]),
}
CALL = {"type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
OPENAI = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "q"}]},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": "7"},
        {"role": "assistant", "content": "a"},
    ],
    "tools": [{"type": "function", "function": TOOL}],
}


def trained(folder, records, tokenizer=TINY, **settings):
    return marked(encoded(folder, records, tokenizer, **settings), tokenizer)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": "t", "label": "good"}, "<s>t\nLabel:[ good</s>]"),
        ({"prompt": "p ", "completion": "c"}, "<s>p [c</s>]"),
        ({"prompt": "<s>p", "completion": "c</s>"}, "<s>p[c</s>]"),
        ({"prompt": "p", "completion": ""}, "<s>p[</s>]"),
        ({"instruction": "i", "input": "", "output": "o"}, "<s>User: i\nAssistant:[ o</s>]"),
        (
            {"instruction": "i", "context": "c", "response": "r", "category": "k"},
            "<s>User: i\n\nc\nAssistant:[ r</s>]",
        ),
        (
            {"system": "s", "history": [["a", "b"]], "instruction": "i", "output": "o"},
            "<s>System: s\nUser: a\nAssistant:[ b</s>]\nUser: i\nAssistant:[ o</s>]",
        ),
        (
            {"prompt": chat("a", "b", "c"), "completion": chat("", "d")[1:]},
            "<s>User: a\nAssistant: b</s>\nUser: c\nAssistant:[ d</s>]",
        ),
        ({"text": "raw"}, "<s>[raw</s>]"),
    ],
)
def test_each_shape_supervises_its_answer_and_one_end_of_text(tmp_path, record, expected):
    assert trained(tmp_path, [record]) == [expected]


def test_end_of_text_is_learned_although_it_is_also_the_padding_token(tmp_path):
    batch = collate(list(encoded(tmp_path, [{"prompt": "p", "completion": "c"}] * 2)))
    assert batch["labels"][0].tolist() == [-100, -100, TINY.vocab["c"], TINY.pad_token_id] * 2
    assert batch["position_ids"][0].tolist() == [0, 1, 2, 3] * 2


def test_a_template_turns_instructions_into_a_plain_prompt(tmp_path):
    record = {"instruction": "i", "output": "o"}
    assert trained(tmp_path, [record], template="Q: {instruction} A:") == ["<s>Q: i A:[ o</s>]"]


@pytest.mark.parametrize("sentencepiece", [False, True])
@pytest.mark.parametrize(
    ("prompt", "answer"), [("a:", ")"), ("a\n", "\nb"), ("a ", "go"), ("a", "b"), ("a", " b")]
)
def test_no_token_spans_the_end_of_the_prompt(tmp_path, sentencepiece, prompt, answer):
    tokenizer = tiny_tokenizer(sentencepiece=sentencepiece)
    (example,) = encoded(tmp_path, [{"prompt": prompt, "completion": answer}], tokenizer)
    assert example.ids[: example.prompt_length].tolist() == tokenizer(prompt).input_ids[:-1]
    assert tokenizer.decode(example.ids, skip_special_tokens=True).lstrip() == prompt + answer


@pytest.mark.parametrize("labels", [["0", "1"], ["bad", "go", "good"]])
def test_labels_that_share_a_first_token_can_be_told_apart(tmp_path, labels):
    examples = encoded(tmp_path, [{"text": "t", "label": label} for label in labels])
    assert len({answer[0] for answer in examples.choices.answers}) < len(labels)
    assert marked(examples.candidates(0), TINY) == [f"<s>t\nLabel:[ {label}</s>]" for label in labels]


def test_classes_count_in_the_labels_of_all_clients(tmp_path):
    source = Source.open(write(tmp_path, "text,label\nt,b\n"), DataConfig())
    assert source.encode(TINY).classes.tolist() == [0]
    assert source.encode(TINY, ["a", "b"]).label_counts == {"a": 0, "b": 1}
    with pytest.raises(DataError, match="same tokens"):
        source.encode(TINY, ["b", "ß", "ø"])


def test_a_long_text_keeps_its_cue_and_its_length_tells_nothing_of_its_label(tmp_path):
    records = [{"text": "abcdefgh" * 9, "label": label} for label in ("x", "xxxxx")]
    examples = encoded(tmp_path, records, max_length=24)
    assert marked(examples, TINY) == [f"<s>abcdefggh\nLabel:[ {label}</s>]" for label in ("x", "xxxxx")]
    assert examples.truncated.all()


def test_an_answer_that_is_cut_short_teaches_no_end_of_text(tmp_path):
    record = {"prompt": "ab" + "-" * 50 + "yz", "completion": "0123456789"}
    assert trained(tmp_path, [record], max_length=8) == ["<s>ayz[0123]"]


@given(st.integers(1, 30), st.lists(st.booleans(), max_size=40), st.integers(8, 40))
def test_truncation_never_removes_every_label(prompt, rest, limit):
    mask = [False] * prompt + [True, *rest, True]
    draft = fitted(Draft(1, list(range(len(mask))), mask), limit)
    assert len(draft.ids) <= limit and draft.supervised[-1] and not draft.supervised[0]
    assert draft.supervised == [mask[token] for token in draft.ids]
    assert {0, prompt - 1, prompt} <= set(draft.ids)
    assert draft.truncated == (len(draft.ids) < len(mask))


def test_the_length_fits_the_model(tmp_path):
    path = write(tmp_path, [{"text": "a" * 99}])
    assert Source.open(path, DataConfig()).encode(TINY, context=16).lengths.max() == 16
    with pytest.raises(ConfigError, match="at most 16"):
        Source.open(path, DataConfig(max_length=17)).encode(TINY, context=16)


@pytest.mark.parametrize(
    ("name", "content", "stream"),
    [
        ("a.jsonl", [{"text": "first one"}, {"text": "and the next"}], "first one</s><s>and the next</s>"),
        ("a.txt", "one\r\n\r\ntwo\n" * 1500, "one\n\ntwo\n" * 1500 + "</s>"),
    ],
    ids=["documents", "running"],
)
def test_packing_predicts_every_token_once(tmp_path, name, content, stream):
    examples = encoded(tmp_path, content, name=name, max_length=10)
    assert set(examples.lengths[:-1]) == {10}
    assert TINY.decode(np.concatenate([example.ids[example.supervised] for example in examples])) == stream


def test_replies_are_found_without_markers_even_when_the_user_says_the_same(tmp_path):
    assert trained(
        tmp_path, [{"messages": chat("x", "x", "assistant", "y", "unanswered")}], tiny_tokenizer(CHATML)
    ) == [
        "<s><|turn|>user\nx<|end|>\n<|turn|>assistant\n[x<|end|>]\n"
        "<|turn|>user\nassistant<|end|>\n<|turn|>assistant\n[y<|end|>]"
    ]


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_a_conversation_has_the_tokens_of_the_chat_template(tmp_path, sentencepiece):
    tokenizer, messages = tiny_tokenizer(CHATML, sentencepiece), chat("a", "b", "c", "d")
    examples = encoded(tmp_path, [{"messages": messages}], tokenizer)
    whole = tokenizer.apply_chat_template(messages, tokenize=False).rstrip()
    assert examples[0].ids.tolist() == tokenizer(whole, add_special_tokens=False).input_ids
    assert examples.description["stop_token_id"] == tokenizer.vocab["<|end|>"]


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each_reply(tmp_path):
    template = (
        "{% for m in messages %}{{ m.role[0] }}>{{ '(think)' if loop.last and m.role == 'assistant' }}"
        "{{ m.content }}<|end|>{% endfor %}{{ 'a>' if add_generation_prompt }}"
    )
    assert trained(tmp_path, [{"messages": chat("1", "2", "3", "4")}], tiny_tokenizer(template)) == [
        "u>1<|end|>a>[(think)2<|end|>]",
        "u>1<|end|>a>2<|end|>u>3<|end|>a>[(think)4<|end|>]",
    ]


def test_a_prompt_that_the_template_words_differently_at_inference_is_not_supervised(tmp_path):
    template = (
        "{% for m in messages %}{{ '!' if loop.last and m.role == 'user' }}{{ m.content }}|{% endfor %}"
    )
    assert trained(tmp_path, [{"messages": chat("q", "a")}], tiny_tokenizer(template)) == ["!q|[a|</s>]"]


def test_a_reply_without_reasoning_is_not_trained_inside_an_open_thought(tmp_path):
    template = (
        "{% for m in messages %}{{ '()' if m.role == 'assistant' }}{{ m.content }}<|end|>{% endfor %}"
        "{{ '(?' if add_generation_prompt }}"
    )
    assert trained(tmp_path, [{"messages": chat("q", "a")}], tiny_tokenizer(template)) == [
        "q<|end|>()[a<|end|>]"
    ]


def test_a_template_that_drops_part_of_a_reply_is_refused(tmp_path):
    tokenizer = tiny_tokenizer(CHATML.replace("m.content", "m.content.split('#')[-1]"))
    with pytest.raises(DataError, match=r"line 1: .*part of the assistant's reply"):
        encoded(tmp_path, [{"messages": chat("q", "why#a")}], tokenizer)


def test_examples_do_not_depend_on_the_date(tmp_path):
    tokenizer = tiny_tokenizer("{{ strftime_now('%F') }}" + CHATML)
    assert trained(tmp_path, [{"messages": chat("q", "a")}], tokenizer)[0].startswith("2025-01-01")


def test_a_conversation_that_the_template_refuses_is_named(tmp_path):
    tokenizer = tiny_tokenizer("{{ raise_exception('too long') if messages | length > 2 }}" + CHATML)
    with pytest.raises(DataError, match=r"line 2: .*too long"):
        encoded(tmp_path, [{"messages": chat("a", "b")}, {"messages": chat(*"abcd")}], tokenizer)


def test_a_long_conversation_is_reported_as_shortened(tmp_path):
    examples = encoded(tmp_path, [{"messages": chat(*"ab" * 2000)}], max_length=64)
    assert examples.truncated.all() and 0 < examples.targets[0] < examples.lengths[0] <= 64


@pytest.mark.parametrize("record", [SHAREGPT, OPENAI], ids=["sharegpt", "openai"])
def test_tools_reach_a_template_that_knows_them_and_are_spelled_out_for_others(tmp_path, record):
    assert trained(tmp_path, [record]) == [
        '<s>User: Tools: [{"name": "f", "parameters": {}}]\n\nq\nAssistant:'
        '[ <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call></s>]\n'
        "User: <tool_response>7</tool_response>\nAssistant:[ a</s>]"
    ]
    template = (
        "{{ tools[0].function.name if tools }};{% for m in messages %}{{ m.role[0] }}>{{ m.content }}"
        "{{ m.tool_call_id }}"
        "{% for call in m.tool_calls %}"
        "{{ call.function.name }}(x={{ call.function.arguments.x }}{{ call.function.arguments.at }}){% endfor %}"
        "<|end|>{% endfor %}{{ 'a>' if add_generation_prompt }}"
    )
    assert trained(tmp_path, [record], tiny_tokenizer(template)) == [
        "f;u>q<|end|>a>[f(x=1)<|end|>]t>7call00000<|end|>a>[a<|end|>]"
    ]


def test_plain_transformers_reproduces_the_examples_from_their_description(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    row = {"title": "Café 🙂", "text": "It costs {3} dollars.", "label": "1"}
    examples = encoded(tmp_path, [row, row | {"label": "0"}], tokenizer)
    described = json.loads(json.dumps(examples.description))
    text = described["template"].format(**row) + described["answers"]["1"]
    assert examples[0].ids.tolist() == [*tokenizer(text).input_ids, described["stop_token_id"]]

    messages = chat("Hello?", "Hello.", "And 2 + 2?", "4")
    (example,) = encoded(tmp_path, [{"messages": messages}], tokenizer)
    assert example.ids.tolist() == tokenizer.apply_chat_template(messages).input_ids[:-1]
    assert tokenizer.decode(example.ids[example.supervised]) == "Hello.<|im_end|>4<|im_end|>"
