"""One turn of a conversation as people store it (OpenAI, Anthropic, ShareGPT), in the one form that is kept.

That form has `role` and `content`, and perhaps `reasoning`, `tool_calls`, `name`, `tool_call_id` and a `weight` of 0.
"""

import json
from collections.abc import Sequence
from functools import reduce
from typing import Any

from deca_ds.data.fields import REASONING, is_empty, is_harmless, truth, unusable
from deca_ds.data.rows import RowError, as_text, column_name, parsed

Message = dict[str, Any]

ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
    "ipython": "tool",
}
#: Fields that say whether a turn is trained, each with the value that says that it is.
_MARKS = dict.fromkeys(
    ("weight", "loss_weight", "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask"), True
) | {"masked": False}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")


def read_turn(turn: dict[str, Any], what: str, ignored: Sequence[str]) -> list[Message]:
    """Several messages if it holds the results of tools."""
    rest = {column_name(key): value for key, value in turn.items() if value is not None}
    rest = {name: value for name, value in rest.items() if name not in ignored}
    speaker = str(rest.pop("role", rest.pop("from", ""))).strip().lower()
    if speaker not in ROLES:
        raise RowError(f"{what} has the role '{speaker}'; known roles are {', '.join(ROLES)}")
    content = rest.pop("content", rest.pop("value", None))
    content = (rest.pop("refusal", None) or content) if is_empty(content) else content
    calls = rest.pop("tool_calls", rest.pop("function_call", None))
    if speaker == "function_call":
        calls, content = content, None
    calls = listed(parsed(calls, f"the tool call in {what}"))
    thoughts = list(
        dict.fromkeys(as_text(rest.pop(name), f"'{name}' of {what}") for name in REASONING if name in rest)
    )
    results: list[Message] = []
    if isinstance(content, list):
        content = _read_parts(content, what, thoughts, calls, results)
    if calls or any(thoughts):
        if ROLES[speaker] != "assistant":
            raise RowError(f"{what} has reasoning or a tool call, which only the assistant's can have")
        content = content or ""
    message: Message = {"role": ROLES[speaker], "content": as_text(content, f"the content of {what}")}
    message |= {"reasoning": _joined(thoughts).strip()} if _joined(thoughts).strip() else {}
    message |= (
        {"tool_calls": [function_of(call, f"the tool call in {what}") for call in calls]} if calls else {}
    )
    message |= {name: rest.pop(name) for name in ("name", "tool_call_id") if name in rest}
    marks = {
        name: truth(rest.pop(name), f"'{name}' of {what}") == on
        for name, on in _MARKS.items()
        if name in rest
    }
    if message["role"] != "assistant":
        # Some files give every turn the weight 1.
        rest |= {name: True for name, trained in marks.items() if trained and name != "weight"}
    elif not all(marks.values()):
        message["weight"] = 0
    if unknown := [
        name for name, value in rest.items() if not (is_empty(value) or is_harmless(name, ignored))
    ]:
        raise unusable(unknown[0], what)
    return [*results, *([] if results and not message["content"] else [message])]


def function_of(entry: Any, what: str) -> Message:
    """A tool or a call, in OpenAI's form."""
    wrapped = isinstance(entry, dict) and "function" in entry
    function = entry["function"] if wrapped else entry
    if not isinstance(function, dict) or "name" not in function:
        raise RowError(f"{what} must be an object with a name, not {entry!r:.60}")
    if "arguments" in function:
        function = function | {"arguments": parsed(function["arguments"], f"'arguments' of {what}") or {}}
    if "input_schema" in function:
        function = {"parameters" if key == "input_schema" else key: value for key, value in function.items()}
    return (entry if wrapped else {}) | {"type": "function", "function": function}


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _read_parts(
    parts: list[Any], what: str, thoughts: list[str], calls: list[Any], results: list[Message]
) -> str:
    """Returns the text, and adds the other parts to their lists."""
    texts = []
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        kind = part.get("type") or "text"
        values = (part[key] for key in (str(kind), "text", "value", "content") if part.get(key) is not None)
        value = next(values, None)
        if kind in _TEXT_PARTS:
            texts.append(as_text(value, f"a part of {what}"))
        elif kind in REASONING:
            thoughts.append(_text_of(value, what))
        elif kind == "tool_use":
            call = {"function": {"name": part.get("name"), "arguments": part.get("input")}}
            calls.append(call | ({"id": part["id"]} if "id" in part else {}))
        elif kind == "tool_call":
            calls += listed(parsed(value, f"the tool call in {what}"))
        elif kind == "tool_result":
            tie = {"tool_call_id": part["tool_use_id"]} if "tool_use_id" in part else {}
            results.append({"role": "tool", "content": _text_of(value, what)} | tie)
        else:
            raise RowError(f"{what} has a part of the type '{kind}'; only text can be trained on")
    return _joined(texts)


def _text_of(value: Any, what: str) -> str:
    if isinstance(value, list):
        return _read_parts(value, what, [], [], [])
    return (
        json.dumps(value, ensure_ascii=False)
        if isinstance(value, dict)
        else as_text(value, f"a part of {what}")
    )


def _joined(texts: Sequence[str]) -> str:
    """A line break goes between two that have no space between them."""
    return reduce(lambda a, b: a + "\n" * bool(a[-1:].strip() and b[:1].strip()) + b, texts, "")
