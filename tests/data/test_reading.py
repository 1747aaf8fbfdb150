import csv
import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deca_ds.data import DataConfig, Source, all_labels, check, readers, source
from deca_ds.errors import DataError, DecaError
from tests.data.samples import chat, rows, write

RECORDS = [
    {"text": "NA", "label": 0},
    {"text": 'a, "b";\nc', "label": 1},
    {"text": "null", "label": 10},
    {"text": "007", "label": 2},
]
CLEAN = 'text,label\nNA,0\n"a, ""b"";\nc",1\nnull,10\n007,2\n'
EXPECTED = [(f"{record['text']}\nLabel:", str(record["label"])) for record in RECORDS]
SAVED = {
    "clean.csv": CLEAN,
    "bom.csv": "\ufeff" + CLEAN,
    "crlf.CSV": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": 'sep=;\ntext;label\nNA;0\n"a, ""b"";\nc";1,0\nnull;10\n007;2',
    "tabs.tsv": 'text\tlabel\nNA\t0\n"a, ""b"";\nc"\t1\nnull\t10\n007\t2\n',
    "header.csv": CLEAN.replace("text,label", " Text ,LABEL "),
    "spaced.csv": 'label, text\n0, NA\n1, "a, ""b"";\nc"\n10, null\n2, 007\n',
    "empty_rows.csv": "\n" + CLEAN.replace("NA,0\n", "NA,0\n\n,\n") + ",\n\n",
    "title.csv": "Text\nExported, in May\n,\n" + CLEAN,
    "floats.csv": CLEAN.replace(",1\n", ",1.0\n").replace(",2\n", ",2.000e+00\n"),
    "index.csv": ',text,label,\n0,NA,0,\n1,"a, ""b"";\nc",1,\n2,null,10\n3,007,2,,\n',
    "joined.csv": CLEAN.replace("null", "text,label\nnull"),
    "array.json": "\ufeff\n" + json.dumps(RECORDS, indent=2),
    "lines.json": RECORDS,
    "lines.jsonl": [{"Label": float(record["label"]), "Text ": record["text"]} for record in RECORDS],
}


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    for name in ("socket.socket.connect", "socket.getaddrinfo"):
        monkeypatch.setattr(name, lambda *args, **kwargs: pytest.fail("went to the network"))


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_clean_rows(tmp_path, name):
    assert rows(write(tmp_path, SAVED[name], name)) == EXPECTED


@given(
    texts=st.lists(st.text('ab ,;|\t"\né', min_size=1).filter(str.strip), min_size=1, max_size=6),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_text_survives_a_table(tmp_path_factory, texts, delimiter, quoting):
    path = tmp_path_factory.mktemp("table") / "data.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=quoting)
        writer.writerows([("text", "label"), *((text, "x") for text in texts)])
    assert rows(path) == [(f"{text.strip()}\nLabel:", "x") for text in texts]


def test_quotes_are_ordinary_characters_in_an_unquoted_tsv(tmp_path):
    path = write(tmp_path, 'text\tlabel\n"Hi" he said\t0\n"open\t1\n', "a.tsv")
    assert rows(path) == [('"Hi" he said\nLabel:', "0"), ('"open\nLabel:', "1")]


def test_parquet_and_saved_folders_give_the_same_rows(tmp_path):
    import datasets

    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    dataset = datasets.Dataset.from_list(RECORDS)
    datasets.DatasetDict(train=dataset, test=dataset).save_to_disk(tmp_path / "saved")
    assert rows(tmp_path / "a.parquet") == rows(tmp_path / "saved/train") == EXPECTED
    with pytest.raises(DataError, match=r"several splits.*saved/train"):
        rows(tmp_path / "saved")


def test_a_hub_name_gives_its_subset_split_and_class_names(tmp_path, monkeypatch):
    import datasets

    dataset = datasets.Dataset.from_list(RECORDS[:2])
    dataset.cast_column("label", datasets.ClassLabel(names=["no", "yes"])).save_to_disk(tmp_path)
    hub = {("owner/set-v1.0", "en", "test"): datasets.load_from_disk(tmp_path)}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, subset, split: hub[name, subset, split])
    assert [label for _, label in rows("owner/set-v1.0:en:test")] == ["no", "yes"]
    assert [label for _, label in rows("owner/set-v1.0:en:test", label_names=["a", "b"])] == ["a", "b"]


@pytest.mark.parametrize("name", ["gone.csv", "gone/train.csv", "gone/train.xlsx", "here/train", "./a/b"])
def test_a_misspelt_path_stays_off_the_network(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    with pytest.raises(DataError, match="does not exist"):
        check(name, DataConfig())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CLEAN + "one, two,1\n", "a.csv, line 7: 3 cell"),
        ("a.csv", CLEAN + "alone\n", "line 7: 1 cell"),
        ("a.csv", CLEAN + "unlabelled,\n", "line 7: the label is empty"),
        ("a.csv", CLEAN + " ,1\n", "line 7: no text"),
        ("a.csv", CLEAN + '"open,1\nmore,2\n', "line 7: a quoted cell"),
        ("a.csv", CLEAN.encode() + b"caf\xe9,1\n", "line 7: not UTF-8"),
        ("a.csv", "text,label\na,Yes\nb,yes\n", "line 3: .*differ only in case"),
        ("a.csv", "text,label\na,yes\nb,\uff59es.\n", "line 3: .*width or a full stop"),
        ("a.csv", "text,Text,label\na,b,c\n", "two columns"),
        ("a.csv", "text,lable\na,b\n", "'text', 'lable'.*--label-column"),
        ("a.csv", "text,topic,sentiment\na,b,c\n", "choose with --label-column"),
        ("a.csv", "question,answer,label\na,b,c\n", "both an answer and a label"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "", "no rows"),
        ("a.csv", "text,label\n" + "".join(f"a,x{i}\n" for i in range(1001)), "line 1002: more than 1,000"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": \n', "line 3.*not valid JSON"),
        ("a.jsonl", '{"text": "\\ud83d"}\n', "line 1: half of a surrogate"),
        ("a.jsonl", [*RECORDS, {"text": "a", "label": float("nan")}], "line 5: 'label' is missing"),
        ("a.jsonl", [{"text": "a", "label": [1, 2]}], "line 1: 'label' must be text"),
        ("a.jsonl", [{"instruction": None, "input": "i", "output": "o"}], "'instruction' is missing"),
        ("a.jsonl", [{"messages": chat("hello")}], "line 1: .*no assistant reply"),
        ("a.jsonl", [{"messages": [{"role": "robot", "content": "a"}]}], "line 1: .*role 'robot'"),
        ("a.json", '[{"text": "a"},\n 3]', "record 2: expected an object"),
        ("a.json", '[{"text": "a"},\n]', "line 1, column 15: not valid JSON.*trailing comma"),
        ("a.parquet", "not parquet", "cannot read"),
        ("a.xls", "a", "unknown format"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_fault_is_named_with_its_place(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        rows(write(tmp_path, content, name))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"label_column": "kind"}, "no column 'kind'"),
        ({"template": "{text} {label}", "label_column": "label"}, "both in the prompt and its answer"),
        ({"template": "{text.upper}"}, "cannot stand in a prompt template"),
        ({"template": "{text"}, "not valid"),
        ({"label_names": ["a", "b"]}, "line 5: .*not the label '10'"),
        ({"shape": "text", "template": "{text}"}, "--template does not apply"),
    ],
)
def test_settings_that_do_not_fit_the_file_are_refused(tmp_path, settings, message):
    with pytest.raises(DecaError, match=message):
        check(write(tmp_path, CLEAN), DataConfig.parse(settings))


def test_settings_name_columns_labels_and_the_prompt(tmp_path):
    path = write(tmp_path, "Star Count,Their Words\n1,poor\n5,fine\n")
    settings = {"label_column": "star count", "label_names": ["1=bad", "5=good"]}
    assert rows(path, template=r"{{{Their Words}}}\nIt is", **settings) == [
        ("{poor}\nIt is", "bad"),
        ("{fine}\nIt is", "good"),
    ]


def test_a_label_with_one_row_among_common_ones_is_pointed_out(tmp_path, caplog):
    rows(write(tmp_path, CLEAN))
    assert not caplog.text
    assert len(rows(write(tmp_path, "text,label\n" + "a,0\nb,1\n" * 30 + "Total,30\n"))) == 61
    assert "'30' (line 62)" in caplog.text


def test_a_column_that_gives_the_label_away_stays_out_of_the_prompt(tmp_path):
    path = write(tmp_path, "description,label_text,label,title\nd,good,1,t\n")
    assert rows(path) == [("t\nd\nLabel:", "1")]


def test_clients_that_lack_labels_agree_on_the_set():
    assert all_labels([["10", "2"], ["2", "-1"]]) == ["-1", "2", "10"]
    assert all_labels([None, None]) is None
    for lists in ([["a"], None], [["a"], ["A"]]):
        with pytest.raises(DataError):
            all_labels(lists)


@pytest.mark.parametrize(
    ("limit", "message"), [(readers.MAX_JSON_ARRAY, "JSON Lines"), (source.MAX_BYTES, "GiB")]
)
def test_a_file_past_a_limit_is_refused_unread(tmp_path, limit, message):
    path = write(tmp_path, "[", "a.json")
    with path.open("ab") as file:
        file.truncate(limit + 1)
    with pytest.raises(DataError, match=message):
        Source.open(path, DataConfig())


def test_the_check_before_a_launch_reads_only_the_start_and_loads_nothing_heavy(tmp_path):
    path = write(tmp_path, "text,label\n" + "a,b\n" * 2000 + "broken\n")
    script = (
        "import sys; from deca_ds.data import DataConfig, check; print(check(sys.argv[1], DataConfig()), "
        "*{'torch', 'transformers', 'datasets'} & set(sys.modules))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, path], text=True)
        == "labelled (text -> label)\n"
    )
