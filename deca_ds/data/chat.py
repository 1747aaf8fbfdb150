"""Conversations through the model's chat template, with the loss on the assistant's replies.

Most templates do not mark those replies. A reply is therefore what the template adds, for that message, to
the prompt that it would give the model at inference. Replies share an example for as long as each prompt
extends the text so far; a template that rewrites earlier turns gives an example for each reply.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from deca_ds.data.messages import is_trained, tools_as_text, with_call_ids, words_of
from deca_ds.data.rows import RowError, shared_length
from deca_ds.data.template import MARK, Template, Thought
from deca_ds.data.tokens import Draft, Tokens
from deca_ds.data.turns import Message

#: For a model that has no template of its own.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and add_bos else '' }}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)
_INLINE = re.compile(r"\s*<think>(.*?)</think>\s*(.*)", re.DOTALL)

type Tools = list[Message] | None


class Chat:
    def __init__(self, tokens: Tokens, limit: int) -> None:
        self._tokens, self._limit = tokens, limit
        self._tokenizer = tokens.tokenizer
        self._plain = PLAIN_TEMPLATE.replace("add_bos", str(bool(tokens.lead)))
        self._of_source = cache(lambda source: Template(self._tokenizer, source))

    def source(self, tools: Tools = None) -> str:
        return (
            self._tokenizer.get_chat_template(tools=tools) if self._tokenizer.chat_template else self._plain
        )

    def stop_tokens(self) -> list[int]:
        """The token that ends a reply, and then any other that ends a call."""
        stops = dict.fromkeys(self._of_source(self.source()).stops)
        return [ids[-1] for ids in self._tokens.bare(list(stops))]

    def drafts(self, line: int, messages: list[Message], tools: Tools) -> Iterator[Draft]:
        """Not yet cut to the limit."""
        text, draft = "", Draft(line, [], [])
        for prompt, reply in self._turns(messages, tools or None):
            if not prompt.startswith(text):
                yield draft
                text, draft = "", Draft(line, [], [])
            elif draft.supervised and len(draft.ids) - draft.supervised.index(True) >= self._limit:
                # Nothing more would be kept, and rendering every turn of a long conversation is quadratic.
                draft = draft._replace(truncated=True)
                break
            # The template writes the beginning-of-text token itself, so the tokenizer must add none.
            context = (
                self._tokens.after(text, prompt[len(text) :]) if text else self._tokens.bare([prompt])[0]
            )
            answer = self._tokens.after(prompt, reply)
            draft.ids.extend(context + answer)
            draft.supervised.extend([False] * len(context) + [True] * len(answer))
            text = prompt + reply
        yield draft

    def _turns(self, messages: list[Message], tools: Tools) -> Iterator[tuple[str, str]]:
        template: Template = self._of_source(self.source(tools))
        last = max(index for index, message in enumerate(messages) if is_trained(message))
        messages, fault = messages[: last + 1], None
        calling = tools or any("tool_calls" in message or message["role"] == "tool" for message in messages)
        # Tools go in the template's own form, unless it has none or would lose some of this conversation.
        forms = [(with_call_ids(messages), tools)] if not tools or template.offers else []
        forms = [] if calling and not template.calls else forms
        for form, offered in [*forms, *([(tools_as_text(messages, tools or []), None)] if calling else [])]:
            try:
                final = _turn(template, form, offered)
                _require_all(form[:-1], offered, final[0])
                break
            except RowError as error:
                fault = error
        else:
            raise fault or RowError("the model's chat template cannot take this conversation")
        for index, message in enumerate(form[1:-1], 2):
            if is_trained(message):
                yield _turn(template, form[:index], offered)
        yield final


def _turn(template: Template, messages: list[Message], tools: Tools) -> tuple[str, str]:
    """The prompt for the last message, and that message up to its end-of-turn token."""
    *before, message = messages
    thinks = "reasoning" in message
    prompt, whole = (
        template.render(before, tools, prompt=True, thinks=thinks),
        template.render(messages, tools, thinks=thinks),
    )
    if whole.startswith(prompt):
        reply = whole[len(prompt) :]
    else:
        marked = template.render([*before, {"role": "assistant", "content": MARK}], tools, thinks=thinks)
        start = shared_length(marked.rpartition(MARK)[0], whole)
        reply = whole[start:]
        # A prompt that opens the reply in a way that is not known here yields to the finished form.
        known = prompt.rstrip().endswith(template.thought[:2])
        if not known and whole.startswith(template.render(before, tools, thinks=thinks)):
            prompt = whole[:start]
    if (inline := _INLINE.fullmatch(message["content"])) and not thinks and _lacks(inline[1], reply):
        return _turn(
            template, [*before, message | {"reasoning": inline[1].strip(), "content": inline[2]}], tools
        )
    if "tool_calls" in message and template.reasons and _lacks(message["content"], reply):
        thought = "\n".join(filter(None, (message.get("reasoning"), message["content"])))
        return _turn(template, [*before, message | {"reasoning": thought, "content": ""}], tools)
    reply = _completed(prompt, reply, message, template.thought)
    if not prompt or any(_lacks(text, reply) for text in words_of(message)):
        raise RowError("the model's chat template leaves out the prompt, or part of the assistant's reply")
    return prompt, template.ended(reply, "tool_calls" in message)


def _completed(prompt: str, reply: str, message: Message, tags: Thought) -> str:
    """With what the template has no place for: text beside a call, reasoning, and the end of a thought."""
    space = reply[: len(reply) - len(reply.lstrip(" "))]
    if "tool_calls" in message and _lacks(message["content"], reply):
        thought, close, rest = reply.rpartition(tags.close)
        reply = f"{thought}{close}{message['content']}\n{rest}"
    thought = message.get("reasoning", "")
    thought = thought if _lacks(thought, reply) else ""
    if thought and tags.close in reply:  # in place of the empty one
        reply = reply.partition(tags.close)[2]
    closed = f"{thought}\n{tags.close}{tags.gap}{reply.lstrip()}"
    if prompt.rstrip().endswith(tags.open) and tags.close not in reply:
        return closed
    return f"{space}{tags.open}\n{closed}" if thought else reply


def _require_all(messages: list[Message], tools: Tools, prompt: str) -> None:
    """Earlier reasoning, and text beside an earlier call, are the template's to leave out, as at inference."""
    wanted: list[tuple[str, Any]] = [("the tools", tool["function"]["name"]) for tool in tools or ()]
    for number, message in enumerate(messages, 1):
        said = (
            message["content"].rpartition("</think>")[2]
            if message["role"] == "assistant"
            else message["content"]
        )
        kept = message | {"reasoning": "", "content": "" if "tool_calls" in message else said}
        wanted += [(f"message {number}", text) for text in words_of(kept)]
    if lost := next((what for what, text in wanted if _lacks(text, prompt)), None):
        raise RowError(f"the model's chat template leaves {lost} out of the prompt")


def _lacks(text: str, rendered: str) -> bool:
    """Templates may respace a text, or write it as JSON."""
    if text.strip() in rendered:
        return False
    plain = re.sub(
        r"\\u([0-9a-f]{4})|\\[nrt]", lambda found: chr(int(found[1], 16)) if found[1] else " ", rendered
    )
    return not set(re.findall(r"\w+", text)) <= set(re.findall(r"\w+", f"{rendered} {plain}"))
