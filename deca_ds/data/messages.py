"""Conversations as people store them (ShareGPT, OpenAI), turned into the form that chat templates take."""

import json
from itertools import count
from typing import Any

from deca_ds.data.rows import Row, RowError, as_text, parsed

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
}


def read_messages(value: Any, column: str) -> list[Message]:
    turns = parsed(value, f"'{column}'")
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise RowError(f"'{column}' must be a list of messages, not {value!r:.60}")
    return [_message(turn, f"message {number}") for number, turn in enumerate(turns, 1)]


def conversation(messages: list[Message], row: Row) -> str:
    """The messages with the row's system prompt and tools, as JSON."""
    if row.get("system") and messages and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": as_text(row["system"], "'system'")}, *messages]
    if not any(is_trained(message) for message in messages[1:]):
        raise RowError("the conversation has no assistant reply to learn from; complete or remove it")
    tools = [_function(tool, "a tool") for tool in _listed(parsed(row.get("tools"), "'tools'"))]
    return json.dumps({"messages": messages, "tools": tools}, ensure_ascii=False, default=str)


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Tie each tool result to its call, as some templates demand. Results come in the order of the calls."""
    tied: list[Message] = []
    waiting: list[Message] = []
    numbers = count()
    for message in messages:
        if "tool_calls" in message:
            calls = [{"id": f"call{next(numbers):05}"} | call for call in message["tool_calls"]]
            message, waiting = message | {"tool_calls": calls}, calls[::-1]
        elif message["role"] == "tool" and waiting and "tool_call_id" not in message:
            call = waiting.pop()
            message = {"tool_call_id": call["id"], "name": call["function"]["name"]} | message
        tied.append(message)
    return tied


def tools_as_text(messages: list[Message], tools: list[Message]) -> list[Message]:
    """Spell out tools, calls and results in the messages' text, for a chat template that would drop them."""
    spelled: list[Message] = []
    offer = f"Tools: {_dumps([tool['function'] for tool in tools])}\n\n" if tools else ""
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            role, content = "user", f"<tool_response>{content}</tool_response>"
        # Not in a system message: some templates refuse one, and others would lose their default.
        if role == "user":
            content, offer = offer + content, ""
        calls = [
            f"<tool_call>{_dumps(call['function'])}</tool_call>" for call in message.get("tool_calls", [])
        ]
        content = "\n".join(filter(None, [content, *calls]))
        if message["role"] == "tool" and spelled and spelled[-1]["role"] == "user":
            spelled[-1]["content"] += f"\n{content}"
        else:
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            spelled.append(rest | {"role": role, "content": content})
    return spelled


def _message(turn: dict[str, Any], what: str) -> Message:
    # Arrow gives every message the keys of all, with None for those that it lacks.
    rest = {key: value for key, value in turn.items() if value is not None}
    speaker = str(rest.pop("role", rest.pop("from", ""))).strip().lower()
    content = rest.pop("content", rest.pop("value", None))
    calls = rest.pop("tool_calls", rest.pop("function_call", None))
    if speaker not in ROLES:
        raise RowError(f"{what} has the role '{speaker}'; known roles are {', '.join(ROLES)}")
    if speaker == "function_call":
        calls, content = content, None
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise RowError(f"{what} has a part that is not text; only text can be trained on")
        content = "".join(part["text"] for part in content)
    if calls := _listed(parsed(calls, f"the tool call in {what}")):
        rest["tool_calls"] = [_function(call, f"the tool call in {what}") for call in calls]
        content = content or ""
    return {"role": ROLES[speaker], "content": as_text(content, f"the content of {what}"), **rest}


def _function(entry: Any, what: str) -> Message:
    wrapped = isinstance(entry, dict) and "function" in entry
    function = entry["function"] if wrapped else entry
    if not isinstance(function, dict) or "name" not in function:
        raise RowError(f"{what} must be an object with a name, not {entry!r:.60}")
    if "arguments" in function:
        function = function | {"arguments": parsed(function["arguments"], f"'arguments' of {what}") or {}}
    return (entry if wrapped else {}) | {"type": "function", "function": function}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
