"""Every field that could change what is learnt is used or refused by name. The files in cases/ are model-written."""

import gzip
import json
from pathlib import Path

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deca_ds.data import DataConfig, Source, check, hold_out
from deca_ds.errors import DataError
from tests.data.samples import CHATML, chat, encoded, marked, rows, tiny_tokenizer, write

CASES, TINY = Path(__file__).with_name("cases"), tiny_tokenizer()
CLEAN = "text,label\ncafé,yes\ntea,no\n"
ROWS = [("café\nLabel:", "yes"), ("tea\nLabel:", "no")]


def examples_of(path, tokenizer=TINY, **settings):
    return Source.open(path, DataConfig(**settings)).encode(tokenizer)


def taught(path, **settings):
    examples = examples_of(path, **settings)
    return marked([part for index in range(len(examples)) for part in examples.parts(index)], TINY)


def reply(**fields):
    return {"messages": [*chat("q"), {"role": "assistant", "content": "a"} | fields]}


def test_stray_quotes_merge_no_rows(tmp_path):
    found = rows(CASES / "stray_quotes.tsv")
    assert len(found) == 6 and found[0][0].startswith('"Best kettle') and '20"' in found[2][0]
    commas = (CASES / "stray_quotes.tsv").read_text().replace(",", "").replace("\t", ",")
    with pytest.raises(DataError, match="line 2: the quote"):
        rows(write(tmp_path, commas))
    assert len(rows(write(tmp_path, 'text,label\n"Dear Sir, hello\nbye",good\n'))) == 1


def test_the_cases():
    assert taught(CASES / "reasoning.jsonl")[0].endswith(
        ":[ <think>\nSeven times thirteen is 91.\n</think>\n\nNo.</s>]"
    )
    assert (
        "Assistant: A carrot.</s>\nUser: That is a root.\nAssistant:[ A pear.</s>]"
        in taught(CASES / "not_trained.jsonl")[0]
    )
    assert taught(CASES / "parts.jsonl")[0] == "<s>User: Add these.\n2 and 3\nAssistant:[ 5</s>]"
    assert taught(CASES / "pairs.jsonl")[:2] == [
        "<s>Can I return this?[ Yes, within 30 days.</s>]",
        "<s>Can I return this?[ Go away.</s>]",
    ]
    assert len(examples_of(CASES / "pairs.jsonl")) == 2
    rated = examples_of(CASES / "thumbs.jsonl")
    assert (rated.description["shape"], rated.classes.tolist()) == ("rated", [0, 1])


def test_tool_calls_are_the_same_from_arrow(tmp_path):
    records = [json.loads(line) for line in (CASES / "tool_calls.jsonl").read_text().splitlines()]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    datasets.Dataset(pa.Table.from_pylist(records)).save_to_disk(tmp_path / "structs")
    as_json = datasets.Dataset.from_list(records, datasets.Features(messages=datasets.List(datasets.Json())))
    as_json.save_to_disk(tmp_path / "json")
    as_json.to_parquet(tmp_path / "json.parquet")
    expected = taught(CASES / "tool_calls.jsonl")
    assert '{"city": "Oslo"}' in expected[0]
    for name in ("a.parquet", "structs", "json", "json.parquet"):
        assert taught(tmp_path / name) == expected, name


def test_a_column_that_only_the_last_row_has_is_read(tmp_path):
    records = [{"instruction": "i", "output": "o"}] * 1199 + [
        {"instruction": "i", "input": "late", "output": "o"}
    ]
    for name, content in (("a.jsonl", records), ("a.json", json.dumps(records))):
        assert "late" in rows(write(tmp_path, content, name))[-1][0]
    check(tmp_path / "a.jsonl", DataConfig(text_columns=["instruction", "input"]))


@pytest.mark.parametrize(
    "record",
    [
        reply(thinking="t"),
        reply(Reasoning="t", reasoning_content="t"),
        reply(
            content=[{"type": "thinking", "thinking": "t", "signature": "x"}, {"type": "text", "text": "a"}]
        ),
        reply(content=[{"type": "reasoning", "value": "t"}, {"type": "output_text", "text": "a"}]),
        {"instruction": "q", "reasoning": "t", "output": "a"},
    ],
)
def test_reasoning_under_any_name_is_trained(tmp_path, record):
    assert taught(write(tmp_path, [record])) == ["<s>User: q\nAssistant:[ <think>\nt\n</think>\n\na</s>]"]


def test_reasoning_in_the_text_survives_a_template_that_strips_it(tmp_path):
    tokenizer = tiny_tokenizer(CHATML.replace("m.content", "m.content.split('</think>')[-1]"))
    (text,) = marked(encoded(tmp_path, [reply(content="<think>why</think>a")], tokenizer), tokenizer)
    assert text.endswith("[<think>\nwhy\n</think>\n\na<|end|>]")


@pytest.mark.parametrize(
    "mark", [{"train": False}, {"weight": 0.0}, {"loss_mask": 0}, {"masked": True}, {"loss": "false"}]
)
def test_a_turn_that_is_marked_as_context_is_not_trained(tmp_path, mark):
    record = {"messages": reply(**mark)["messages"] + chat("r", "b")}
    assert taught(write(tmp_path, [record])) == ["<s>User: q\nAssistant: a</s>\nUser: r\nAssistant:[ b</s>]"]


def test_anthropic_s_tool_parts_are_calls_and_results(tmp_path):
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {"x": 1}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "7"}]}
    (text,) = taught(write(tmp_path, [{"messages": chat("q", [use], [result], "a")}]))
    assert (
        '[ <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call></s>]\nUser: <tool_response>7<' in text
    )


@pytest.mark.parametrize(
    ("record", "named"),
    [
        (reply(weight=0.5), "weight"),
        (reply(reasoning_details=[{"text": "t"}]), "reasoning_details"),
        (reply(verdict="wrong"), "verdict"),
        (reply() | {"score": 1}, "score"),
        (reply() | {"images": ["cat.png"]}, "images"),
        ({"instruction": "q", "output": "a", "weight": 0}, "weight"),
        ({"prompt": "q", "completion": "a", "system": "s"}, "system"),
    ],
)
def test_what_cannot_be_used_is_refused_until_it_is_ignored(tmp_path, record, named):
    with pytest.raises(DataError, match=f"line 1: .*'{named}'"):
        taught(write(tmp_path, [record]))
    assert len(taught(write(tmp_path, [record]), ignore=[named])) == 1


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": chat("q"), "chosen": chat("", "a")[1:], "rejected": chat("", "b")[1:]},
        {"chosen": chat("q", "a"), "rejected": chat("q", "b")},
        {"prompt": "q", "chosen": chat("q", "a"), "rejected": chat("q", "b"), "messages": chat("q", "a")},
        {
            "conversations": [{"from": "human", "value": "q"}],
            "chosen": {"from": "gpt", "value": "a"},
            "rejected": {"from": "gpt", "value": "b"},
        },
        {"instruction": "q", "input": "", "chosen": "a", "rejected": "b"},
        {"system": "", "question": "q", "Chosen": "a", "Rejected": "b"},
    ],
)
def test_pairs_in_every_usual_form(tmp_path, record):
    assert taught(write(tmp_path, [record])) == [f"<s>User: q\nAssistant:[ {answer}</s>]" for answer in "ab"]


def test_what_two_answers_share_is_their_prompt(tmp_path):
    assert taught(write(tmp_path, [{"chosen": "It is blue.", "rejected": "It is black."}])) == [
        "<s>It is[ blue.</s>]",
        "<s>It is[ black.</s>]",
    ]
    longer = {"chosen": chat("q", "same", "r", "a"), "rejected": chat("q", "same", "r", "b")}
    assert taught(write(tmp_path, [longer]))[0].count("[") == 1


@pytest.mark.parametrize(
    "record",
    [
        reply() | {"label": False},
        reply() | {"kto_tag": "false"},
        {"instruction": "q", "output": "a", "kto_tag": 0},
    ],
)
def test_rated_answers_in_every_usual_form(tmp_path, record):
    examples = examples_of(write(tmp_path, [record]))
    assert (marked(examples, TINY), examples.classes.tolist()) == (["<s>User: q\nAssistant:[ a</s>]"], [0])


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 40), st.integers(8, 50))
def test_a_shortened_pair_keeps_one_prompt(tmp_path_factory, prompt, chosen, rejected, limit):
    record = {"prompt": ("abcdefg" * 6)[:prompt], "chosen": "x" * chosen, "rejected": "y" * rejected}
    first, second = encoded(tmp_path_factory.mktemp("pair"), [record], max_length=limit).parts(0)
    assert first.ids[~first.supervised].tolist() == second.ids[~second.supervised].tolist()
    assert max(len(first.ids), len(second.ids)) <= limit and first.supervised[-1] and second.supervised[-1]


def test_copies_of_an_input_are_held_out_together(tmp_path):
    examples = encoded(tmp_path, [{"text": f"t{i % 40}", "label": "ab"[i // 40 % 2]} for i in range(200)])
    training, held = hold_out(examples, 0)
    assert len(held) == 10 and not set(training.lines % 40) & set(held.lines % 40)


def test_compressed_and_encoded_files(tmp_path):
    with pa.output_stream(tmp_path / "a.csv.zst") as file:
        file.write(CLEAN.encode())
    as_json = json.dumps([{"text": "café", "label": "yes"}, {"text": "tea", "label": "no"}])
    assert (
        rows(tmp_path / "a.csv.zst")
        == rows(write(tmp_path, gzip.compress(as_json.encode()), "a.json.GZ"))
        == ROWS
    )
    for encoding in ("utf-16", "windows-1252"):
        path = write(tmp_path, CLEAN.encode(encoding))
        assert rows(path, encoding=encoding) == ROWS
        with pytest.raises(DataError, match=f"not UTF-8.*--encoding {encoding}"):
            rows(path)
    with pytest.raises(DataError, match="cannot read"):
        rows(write(tmp_path, gzip.compress(CLEAN.encode())[:-12], "cut.csv.gz"))


def test_a_workbook(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    book.active.append(["Notes on this file"])
    sheet = book.create_sheet("May")
    for row in (
        ["Export of May"],
        [],
        [None, "Text", "LABEL"],
        [None, "café", "yes"],
        [],
        [None, "tea", "no"],
    ):
        sheet.append(row)
    book.save(path)
    assert rows(path) == ROWS
    book.copy_worksheet(sheet).append([None, 12, "#N/A"])
    book.save(path)
    assert rows(path, sheet="may") == ROWS
    for settings, message in (({}, "--sheet"), ({"sheet": "May Copy"}, "cell C7: the error #N/A")):
        with pytest.raises(DataError, match=message):
            rows(path, **settings)


def test_a_folder_or_a_pattern_of_shards(tmp_path):
    write(tmp_path, "text,label\ncafé,yes\n", "train-0.csv")
    write(tmp_path, gzip.compress(b"label;text\nno;tea\n"), "train-1.csv.gz")
    write(tmp_path, "About", "README.md")
    assert rows(tmp_path) == rows(tmp_path / "train-*") == ROWS
    assert len(set(examples_of(tmp_path).lines)) == 2
    write(tmp_path, "text,label\nmilk,\n", "test-0.csv")
    for name, message in (
        ("", r"several kinds \(test, train\)"),
        ("test*", "test-0.csv, line 2: the label is empty"),
    ):
        with pytest.raises(DataError, match=message):
            rows(tmp_path / name)
