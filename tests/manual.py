"""What the README and the pages under docs/ show, so that tests can run it."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    return [text for kind, text in found if re.fullmatch(language, kind)]


def shell_lines(page):
    """The words of each command."""
    text = "".join(blocks(page, "sh|bash|")).replace("\\\n", "")
    lines = (line for line in text.splitlines() if re.search("deca[-_]ds", line))
    return [shlex.split(line, comments=True) for line in lines]


def shown_commands(page):
    """The arguments of each `deca-ds` command."""
    return [words[1:] for words in shell_lines(page) if words[:1] == ["deca-ds"]]
