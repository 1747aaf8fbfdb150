"""The manual's links lead somewhere, and its commands work. The tests of `plan` and `report` run their own pages."""

import contextlib
import os
import re
import shlex
import subprocess

import pytest

from deca_ds.cli import main
from tests.data.samples import tiny_tokenizer
from tests.manual import ROOT, blocks, shell_lines, shown_commands
from tests.ranks import run_ranks
from tests.training.runs import command, summary, write_model

PAGES = sorted(str(path.relative_to(ROOT)) for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")))
MODEL = "EleutherAI/pythia-14m"


def prose(path):
    return re.sub(r"^```.*?^```", "", path.read_text(), flags=re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES)
def test_links_and_named_files_exist(page):
    path = ROOT / page
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(path)):
        target = path.parent / file if file else path
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
    folders = "benchmarks|deca_ds|docs|ds_configs|examples|experiments|launch|tests"
    for file in re.findall(rf"(?<![\w/.-])(?:{folders})/[\w./-]*\w", path.read_text()):
        assert (ROOT / file).exists(), file


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"({page})" not in prose(ROOT / "README.md")] == ["README.md"]


@pytest.mark.parametrize("page", PAGES)
def test_every_flag_that_is_shown_exists(page):
    for words in shell_lines(page):
        for index, word in enumerate(words):
            if word == "deca-ds" or words[index - 1 : index + 1] == ["--module", "deca_ds"]:
                main._parse([word for word in words[index + 1 :] if word != "..."])


def make_demo():
    recipe = subprocess.check_output(["make", "--dry-run", "--silent", "demo"], cwd=ROOT, text=True)
    return shlex.split(recipe.replace("\\\n", "").partition("bin/deca-ds")[2])


def _follow(folder, commands, scripts):
    """Clients are threads here. tests/training starts the launchers."""
    os.chdir(folder)
    for words in commands:
        code, text = command([*words, "--transport", "local"] if words[0] == "train" else words)
        assert code == 0, text
    for script in scripts:
        exec(script, {})


@pytest.fixture
def clone(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return tmp_path


@pytest.mark.parametrize("page", ["README.md", "docs/training.md", "docs/data.md"])
def test_the_commands_of_a_page_run_in_order(page, clone):
    # A folder of the model's name stands in for it.
    tokenizer = tiny_tokenizer()
    for name in (MODEL, "HuggingFaceTB/SmolLM2-135M-Instruct"):
        write_model(clone / name, vocab_size=len(tokenizer), num_hidden_layers=1)
        tokenizer.save_pretrained(clone / name)
    scripts = blocks(page, "python")
    # Measurements need data sets that the project does not ship.
    shown = [words for words in shown_commands(page) if not any("DATA/" in word for word in words)]
    commands = [make_demo()] * bool(scripts) + shown
    assert commands
    run_ranks(1, _follow, clone, commands, scripts)


def test_preview_prints_what_its_page_shows():
    (words, *_), (shown,) = shown_commands("docs/data.md"), blocks("docs/data.md", "text")
    with contextlib.chdir(ROOT):
        assert shown in command(words).text


@pytest.mark.slow
def test_the_demo_learns(clone):
    subprocess.run(["deca-ds", *make_demo()], cwd=clone, check=True, timeout=500)
    scores = summary(clone / "runs/demo")
    assert scores["eval"]["accuracy"] > scores["eval_before"]["accuracy"] + 0.2
