import json

from tests.training.runs import command, flags


def attempt(**settings):
    return command(["plan", *flags(**settings)[1:]])


def plan(**settings):
    code, text = attempt(**settings, json=True)
    assert code in (0, 2), text
    result = json.loads(text[text.index("{\n") :])
    assert result["fits"] == (code == 0)
    return result
