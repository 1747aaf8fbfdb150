"""Conversations through the model's chat template, with the loss on the assistant's replies.

Most templates do not mark those replies. A reply is therefore what the template adds, for that message, to
the prompt that it would give the model at inference. Replies share an example for as long as each prompt
extends the text so far; a template that rewrites earlier turns gives an example for each reply.
"""

import json
import re
from collections.abc import Iterator
from datetime import datetime
from functools import cache
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError

from deca_ds.data.messages import Message, is_trained, tools_as_text, with_call_ids
from deca_ds.data.rows import RowError
from deca_ds.data.tokens import Draft, Tokens, fitted

#: For a model that has no template of its own.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and add_bos else '' }}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)
_MARK = "\ue000"


class Chat:
    def __init__(self, tokens: Tokens, limit: int) -> None:
        self._tokens, self._limit = tokens, limit
        self._tokenizer = tokens.tokenizer
        self._plain = PLAIN_TEMPLATE.replace("add_bos", str(bool(tokens.lead)))
        added = self._tokenizer.get_added_vocab()
        self._markers = tuple(token for token in (*added, self._tokenizer.eos_token) if token.strip())

    def template(self, tools: list[Message] | None = None) -> str:
        return (
            self._tokenizer.get_chat_template(tools=tools) if self._tokenizer.chat_template else self._plain
        )

    def stop_token(self) -> int:
        """The token that ends a reply."""
        probe = [{"role": "user", "content": "Ready?"}, {"role": "assistant", "content": "Yes."}]
        return self._tokens.bare([self._turn(probe, None)[1]])[0][-1]

    def drafts(self, line: int, conversation: str) -> Iterator[Draft]:
        messages, tools = self._prepared(json.loads(conversation))
        text, draft = "", Draft(line, [], [])
        for index, message in enumerate(messages):
            if index == 0 or not is_trained(message):
                continue
            # Nothing more would be kept, and rendering every turn of a long conversation is quadratic.
            if draft.supervised and len(draft.ids) - draft.supervised.index(True) >= self._limit:
                draft = draft._replace(truncated=True)
                break
            prompt, reply = self._turn(messages[: index + 1], tools)
            if not prompt.startswith(text):
                yield fitted(draft, self._limit)
                text, draft = "", Draft(line, [], [])
            # The template writes the beginning-of-text token itself, so the tokenizer must add none.
            context = (
                self._tokens.after(text, prompt[len(text) :]) if text else self._tokens.bare([prompt])[0]
            )
            answer = self._tokens.after(prompt, reply)
            draft.ids.extend(context + answer)
            draft.supervised.extend([False] * len(context) + [True] * len(answer))
            text = prompt + reply
        yield fitted(draft, self._limit)

    def _prepared(self, conversation: dict[str, Any]) -> tuple[list[Message], list[Message] | None]:
        messages, tools = conversation["messages"], conversation["tools"]
        template = self.template(tools or None)
        if "tool_calls" in template and (not tools or "tools" in template):
            return with_call_ids(messages), tools or None
        return tools_as_text(messages, tools), None

    def _turn(self, messages: list[Message], tools: list[Message] | None) -> tuple[str, str]:
        """The prompt for the last message, and that message up to its end-of-turn token."""
        prompt, whole = self._render(messages[:-1], tools, True), self._render(messages, tools, False)
        start = len(prompt)
        if not whole.startswith(prompt):
            marked = self._render([*messages[:-1], {"role": "assistant", "content": _MARK}], tools, False)
            start = sum(takewhile(bool, map(str.__eq__, marked.rpartition(_MARK)[0], whole)))
            # A prompt that only opens the reply differently (with "<think>", say) yields to the finished form.
            if whole.startswith(self._render(messages[:-1], tools, False)):
                prompt = whole[:start]
        reply = whole[start:].rstrip()
        if not start or not prompt or _loses(messages[-1], reply):
            raise RowError(
                "the model's chat template leaves out the prompt, or part of the assistant's reply"
            )
        return prompt, reply if reply.endswith(self._markers) else reply + self._tokenizer.eos_token

    def _render(self, messages: list[Message], tools: list[Message] | None, prompting: bool) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools,
                chat_template=_dated(self.template(tools)),
                add_generation_prompt=prompting,
                tokenize=False,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise RowError(f"the model's chat template refuses this conversation: {error}") from None


def _loses(message: Message, reply: str) -> bool:
    """Templates may respace a reply, and some have no place for text beside a tool call."""
    if message["content"] in reply or "tool_calls" in message:
        return False
    return not set(re.findall(r"\w+", message["content"])) <= set(re.findall(r"\w+", reply))


@cache
def _dated(template: str) -> str:
    """Some templates print the date. With the real one, a run resumed tomorrow would find other examples."""
    call = r"""strftime_now\(\s*(['"])(.*?)\1\s*\)"""
    return re.sub(call, lambda match: repr(datetime(2025, 1, 1).strftime(match[2])), template)
