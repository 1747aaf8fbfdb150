"""Whole conversations: from a row's columns, and with their tools in the form that a chat template takes."""

import json
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from deca_ds.data.rows import Row, RowError, as_text, parsed
from deca_ds.data.turns import Message, function_of, listed, read_turn


def is_messages(value: Any) -> bool:
    """Tables hold them as JSON in a string."""
    if isinstance(value, str):
        return (
            value.lstrip("[{ \n").startswith(('"role"', '"from"', '"content"')) and value.lstrip()[0] in "[{"
        )
    return isinstance(value, list | dict)


def read_messages(value: Any, column: str, ignored: Sequence[str]) -> list[Message]:
    turns = parsed(value, f"'{column}'")
    turns = [turns] if isinstance(turns, dict) else turns
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise RowError(f"'{column}' must be a list of messages, not {value!r:.60}")
    return [
        one for number, turn in enumerate(turns, 1) for one in read_turn(turn, f"message {number}", ignored)
    ]


def conversation(messages: list[Message], row: Row) -> dict[str, Any]:
    """The messages with the row's system prompt and tools."""
    if system := row.get("system") or row.get("system_prompt"):
        first = {"role": "system", "content": as_text(system, "'system'")}
        if messages and messages[0]["role"] != "system":
            messages = [first, *messages]
        elif messages and first["content"].strip() not in messages[0]["content"]:
            raise RowError("the column 'system' and the first message give two system prompts; keep one")
    if not any(is_trained(message) for message in messages[1:]):
        raise RowError("the conversation has no assistant reply to learn from; complete or remove it")
    return {
        "messages": messages,
        "tools": [function_of(tool, "a tool") for tool in listed(parsed(row.get("tools"), "'tools'"))],
    }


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
    offer = f"Tools: {dumps([tool['function'] for tool in tools])}\n\n" if tools else ""
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            role, content = "user", f"<tool_response>{content}</tool_response>"
        # Not in a system message: some templates refuse one, and others would lose their default.
        if role == "user":
            content, offer = offer + content, ""
        calls = [
            f"<tool_call>{dumps(call['function'])}</tool_call>" for call in message.get("tool_calls", [])
        ]
        content = "\n".join(filter(None, [content, *calls]))
        if message["role"] == "tool" and spelled and spelled[-1]["role"] == "user":
            spelled[-1]["content"] += f"\n{content}"
        else:
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            spelled.append(rest | {"role": role, "content": content})
    return spelled


def words_of(message: Message) -> Iterator[str]:
    """The texts that a template must not lose."""

    def within(value: Any) -> Iterator[str]:
        if isinstance(value, str):
            yield value
        for item in (
            [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else ()
        ):
            yield from within(item)

    yield from (message["content"], message.get("reasoning", ""))
    for call in message.get("tool_calls", ()):
        yield from within([call["function"]["name"], call["function"].get("arguments")])


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
