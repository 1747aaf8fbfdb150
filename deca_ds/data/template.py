"""What a chat template takes, and how it ends a reply. None says so, and each is tried on small conversations."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from deca_ds.data.messages import dumps, with_call_ids
from deca_ds.data.rows import RowError
from deca_ds.data.turns import Message

#: Words that no template holds.
MARK, _OTHER, _THIRD = "Qxzvj", "Jvzxq", "Zqjxv"
_ASKED: Message = {"role": "user", "content": "Ready?"}
_SAID: Message = {"role": "assistant", "content": MARK}
_CALL: Message = {"type": "function", "function": {"name": "look", "arguments": {"at": MARK}}}
_CALLED: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT: Message = {"role": "tool", "content": _OTHER}
_PARAMETERS = {
    "type": "object",
    "properties": {"at": {"type": "string", "description": "Where."}},
    "required": ["at"],
}
_TOOLS = [
    {"type": "function", "function": {"name": _THIRD, "description": "Looks.", "parameters": _PARAMETERS}}
]
_THINKING = {"enable_thinking": True, "thinking": True}


class Thought(NamedTuple):
    """What stands before reasoning, after it, and between that and the answer."""

    open: str
    close: str
    gap: str


#: The first serves where a template has no tags of its own.
THOUGHTS = (Thought("<think>", "</think>", "\n\n"), Thought("<|channel>thought", "<channel|>", ""))


class _Form(NamedTuple):
    #: Whether content is a list of typed parts, and whether a call's arguments are JSON in a string.
    parts: bool = False
    text_arguments: bool = False
    #: The content of a message that only calls.
    nothing: str | None = ""
    #: The field for reasoning, or "part".
    reasoning: str | None = None


class Template:
    """Takes messages in the form of `turns`."""

    def __init__(self, tokenizer: Any, source: str) -> None:
        self._tokenizer, self._source = tokenizer, _dated(source)
        added = (token for token in (*tokenizer.get_added_vocab(), tokenizer.eos_token) if token.strip())
        self._marker = re.compile("|".join(map(re.escape, sorted(added, key=len, reverse=True))))
        self._form = _Form()
        self.thought = next((tags for tags in THOUGHTS[1:] if tags.close in source), THOUGHTS[0])
        self._takes([_ASKED, _SAID], [MARK, "Ready?"], "parts", (False, True))
        keys = ("reasoning_content", "thinking", "reasoning", "part")
        #: Whether it has a form for reasoning.
        self.reasons = self._takes([_ASKED, _SAID | {"reasoning": _OTHER}], [MARK, _OTHER], "reasoning", keys)
        called = with_call_ids([_ASKED, _CALLED, _RESULT, _SAID | {"content": "Done."}])
        #: Whether it writes calls and their results, and whether it lists the tools that are on offer.
        self.calls = any(self._takes_calls(called, nothing) for nothing in ("", None))
        self.offers = self.calls and self._shows([_ASKED, _SAID], [_THIRD], _TOOLS)

    def render(
        self,
        messages: list[Message],
        tools: list[Message] | None = None,
        *,
        prompt: bool = False,
        thinks: bool = False,
    ) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                list(map(self._as_taken, messages)),
                tools,
                chat_template=self._source,
                add_generation_prompt=prompt,
                tokenize=False,
                **_THINKING if thinks else {},
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise RowError(f"the model's chat template refuses this conversation: {error}") from None

    def ended(self, reply: str, calls: bool) -> str:
        """A reply as the template writes it, up to the token at which generation stops."""
        excess, end = self._call_ending if calls else self._ending
        reply = reply.removesuffix(excess).rstrip()
        return reply if reply.endswith((end, self._ending[1])) else reply + end

    @property
    def stops(self) -> list[str]:
        """The token that ends a reply, and the one that ends a call."""
        return [self._ending[1], *([self._call_ending[1]] if self.calls else [])]

    @cached_property
    def _ending(self) -> tuple[str, str]:
        """What the template writes beyond a last reply's end, and the token that is that end."""
        before, _, after = self.render([_ASKED, _SAID]).rpartition(MARK)
        markers = list(self._marker.finditer(after))
        if markers and before.endswith(after) and len(markers) > 1:  # it opens the next reply unasked
            return after[markers[0].end() :], markers[0][0]
        if markers and markers[-1].end() == len(after.rstrip()):
            return "", markers[-1][0]
        return "", self._opening([_ASKED, _SAID], _ASKED) or self._tokenizer.eos_token

    @cached_property
    def _call_ending(self) -> tuple[str, str]:
        (excess, end), called = self._ending, with_call_ids([_ASKED, _CALLED, _RESULT])
        if not self.calls:
            return excess, end
        if end not in self.render([_ASKED, _SAID]).rpartition(MARK)[2]:
            return excess, self._opening(called[:-1], called[-1]) or end
        after = self.render(called[:-1]).rpartition(MARK)[2].removesuffix(excess).rstrip()
        last = [found[0] for found in self._marker.finditer(after) if found.end() == len(after)]
        with suppress(RowError):  # what closes each of two calls does not end the turn
            twice = self.render(with_call_ids([_ASKED, _CALLED | {"tool_calls": [_CALL, _CALL]}]))
            last = [token for token in last if twice.partition(MARK)[2].count(token) < 2]
        return excess, last[0] if last else end

    def _opening(self, messages: list[Message], following: Message) -> str | None:
        """Some templates close no turn, and a model stops by opening the next."""
        tail = self.render(messages).rpartition(MARK)[2].rstrip()
        after = self.render([*messages, following]).rpartition(MARK)[2]
        found = self._marker.match(after.removeprefix(tail).lstrip())
        return found[0] if found and after.startswith(tail) else None

    def _as_taken(self, message: Message) -> Message:
        taken = {key: value for key, value in message.items() if key != "reasoning"}
        parts = [{"type": "text", "text": message["content"]}]
        if (thought := message.get("reasoning")) and self._form.reasoning == "part":
            return taken | {"content": [{"type": "thinking", "thinking": thought}, *parts]}
        taken |= {self._form.reasoning: thought} if thought and self._form.reasoning else {}
        taken |= {"content": self._form.nothing} if "tool_calls" in message and not message["content"] else {}
        if self._form.text_arguments and "tool_calls" in message:
            taken["tool_calls"] = list(_with_text_arguments(message["tool_calls"]))
        return taken | {"content": parts} if self._form.parts else taken

    def _takes_calls(self, messages: list[Message], nothing: str | None) -> bool:
        self._form = self._form._replace(nothing=nothing)
        return self._takes(messages, [MARK, _OTHER], "text_arguments", (False, True))

    def _takes(self, messages: list[Message], words: list[str], aspect: str, choices: Sequence[Any]) -> bool:
        """Keeps the first of the choices under which all the words show."""
        before = self._form
        for choice in choices:
            self._form = before._replace(**{aspect: choice})
            if self._shows(messages, words):
                return True
        self._form = before
        return False

    def _shows(self, messages: list[Message], words: list[str], tools: list[Message] | None = None) -> bool:
        with suppress(RowError):
            text = self.render(messages, tools, thinks="reasoning" in messages[-1])
            # Some print what they do not understand as it is.
            return all(word in text for word in words) and not re.search(
                r"""type['"]: ['"](text|thinking)""", text
            )
        return False


def _with_text_arguments(calls: list[Message]) -> Iterator[Message]:
    for call in calls:
        yield call | {
            "function": call["function"] | {"arguments": dumps(call["function"].get("arguments", {}))}
        }


def _dated(template: str) -> str:
    """Some templates print the date. With the real one, a run resumed tomorrow would find other examples."""
    call = r"""strftime_now\(\s*(['"])(.*?)\1\s*\)"""
    return re.sub(call, lambda match: repr(datetime(2025, 1, 1).strftime(match[2])), template)
