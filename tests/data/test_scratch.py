import os
import subprocess
import sys
import tempfile
import time

import pyarrow as pa
import pytest

from deca_ds.data import DataConfig, Source
from deca_ds.data.scratch import shared_table
from deca_ds.errors import DataError
from tests.data.samples import CHATML, chat, encoded, rows, tiny_tokenizer, write
from tests.ranks import run_ranks

READER = (
    "import sys; from deca_ds.data import DataConfig, Source; "
    "print(len(Source.open(sys.argv[1], DataConfig())), flush=True); sys.stdin.read()"
)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"deca-ds-data-{os.getuid()}"


def ask_for_table(folder):
    tempfile.tempdir = str(folder)

    def build():
        (folder / f"built-by-{os.getpid()}").touch()
        for number in range(3):
            time.sleep(0.3)
            yield pa.record_batch({"x": [number]})

    return shared_table("key", pa.schema({"x": pa.int64()}), build)["x"].to_pylist()


def test_ranks_that_ask_at_once_share_one_build(tmp_path):
    assert run_ranks(3, ask_for_table, tmp_path) == [[0, 1, 2]] * 3
    assert len(list(tmp_path.glob("built-by-*"))) == 1


def test_private_text_goes_with_its_last_reader_or_after_a_kill_with_the_next(tmp_path, scratch):
    def start(name):
        path = write(tmp_path, f"text,label\n{name},x\n", f"{name}.csv")
        reader = subprocess.Popen(
            [sys.executable, "-c", READER, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert reader.stdout.readline() == b"1\n"
        return reader

    killed, first, last = map(start, "abb")
    assert scratch.stat().st_mode & 0o777 == 0o700
    killed.kill()
    killed.communicate()
    assert len(list(scratch.iterdir())) == 4
    first.communicate()
    assert len(list(scratch.iterdir())) == 2
    last.communicate()
    assert not list(scratch.iterdir())


def test_a_folder_that_others_can_enter_is_not_used(tmp_path, scratch):
    scratch.mkdir()
    scratch.chmod(0o755)
    with pytest.raises(DataError, match="private"):
        rows(write(tmp_path, "text\na\n"))


def test_a_changed_file_or_tokenizer_never_gets_the_old_table(tmp_path):
    path = write(tmp_path, "text\na\n")
    assert rows(path) == [("a", "")]
    before = path.stat()
    os.utime(write(tmp_path, "text\nb\n"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert rows(path) == [("b", "")]
    tokenizers = tiny_tokenizer(), tiny_tokenizer(CHATML), tiny_tokenizer(CHATML, sentencepiece=True)
    assert (
        len({encoded(tmp_path, [{"messages": chat("a", "b")}], each).fingerprint for each in tokenizers}) == 3
    )


def test_rows_and_tokens_are_mapped_and_not_held(tmp_path):
    path = write(tmp_path, "text,label\n" + "".join(f"{row} {'word ' * 20},x\n" for row in range(5000)))
    before = pa.total_allocated_bytes()
    source = Source.open(path, DataConfig())
    examples = source.encode(tiny_tokenizer())
    assert len(examples) == len(source) == 5000
    assert pa.total_allocated_bytes() - before < examples.table.nbytes / 100
    numbers = tiny_tokenizer().batch_decode([example.ids[1:6].tolist() for example in examples])
    assert [int(text.split()[0]) for text in numbers] == list(range(5000))
