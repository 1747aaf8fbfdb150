import json
import re
import shlex
from pathlib import Path

from tests.training.runs import command, flags

ROOT = Path(__file__).parents[2]


def attempt(**settings):
    return command(["plan", *flags(**settings)[1:]])


def plan(**settings):
    code, text = attempt(**settings, json=True)
    assert code in (0, 2), text
    result = json.loads(text[text.index("{\n") :])
    assert result["fits"] == (code == 0)
    return result


def shown_commands(page):
    """The words of each `deca-ds` command in a page's shell blocks."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("deca-ds")]
