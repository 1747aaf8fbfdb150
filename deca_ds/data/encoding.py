"""Rows to examples, for each shape."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa

from deca_ds.data.chat import Chat
from deca_ds.data.config import DEFAULT_LENGTH, PREFERENCES
from deca_ds.data.examples import SCHEMA, Examples, stored
from deca_ds.data.labels import Choices
from deca_ds.data.rows import RowError
from deca_ds.data.scratch import digest, shared_table
from deca_ds.data.tokens import Draft, Ids, Tokens, fitted, shorten
from deca_ds.data.validated import Validated
from deca_ds.errors import ConfigError, DataError

log = logging.getLogger("deca_ds")


def encode(
    source: Validated, tokenizer: Any, labels: Sequence[str] | None, context: int | None, apart: bool = False
) -> Examples:
    tokens, shape = Tokens(tokenizer), source.shape
    limit = _limit(source.config.max_length, context or tokenizer.model_max_length)
    description: dict[str, Any] = {
        "shape": shape.kind,
        "columns": list(shape.columns),
        "answer_column": shape.answer,
        "max_length": limit,
        "stop_token_id": tokens.eos,
    }
    choices = None
    if shape.kind == "labelled":
        choices = _choices(source, tokens, labels or (), limit)
        answers = {label: shape.separator + label for label in choices.labels}
        description |= {"template": shape.template, "answers": answers, "label_names": shape.label_names}
        drafts = _labelled(source, tokens, choices, limit)
    elif shape.kind == "completion":
        description["template"] = shape.template or "".join(f"{{{name}}}" for name in shape.columns)
        drafts = _completions(source, tokens, limit)
    elif shape.kind == "text" and source.reader.running:
        drafts = _packed(_running(source, tokens), limit)
    elif shape.kind == "text" and apart:
        documents = _documents(source, tokens)
        drafts = (window._replace(line=line) for line, ids in documents for window in _packed([ids], limit))
    elif shape.kind == "text":
        drafts = _packed((ids for _, ids in _documents(source, tokens)), limit)
    else:
        chat = Chat(tokens, limit)
        if shape.kind in PREFERENCES and isinstance(json.loads(source.table["text"][0].as_py())[0], list):
            description["template"] = shape.template or "{prompt}"
        else:
            stops = _at(source.name, chat.stop_tokens)
            description |= {
                "chat_template": chat.source(),
                "stop_token_id": stops[0],
                "stop_token_ids": stops,
            }
        drafts = _conversations(source, tokens, chat, limit)

    def build() -> Iterator[pa.RecordBatch]:
        count = truncated = 0
        while batch := list(islice(drafts, max(1, 2**20 // limit))):
            count += len(batch)
            truncated += sum(draft.truncated for draft in batch)
            yield stored(batch, shape.kind == "rated")
        if not count:
            raise DataError(f"{source.name} has no text")
        if truncated:
            log.warning(
                "%s: %d of %d examples were shortened to %d tokens (--max-length)",
                source.name,
                truncated,
                count,
                limit,
            )

    table = shared_table(digest(source.key, _identity(tokenizer), description, apart), SCHEMA, build)
    return Examples.of(table, choices, description)


def _limit(asked: int | None, context: int) -> int:
    if asked and asked > context:
        raise ConfigError(f"'max_length' is {asked}, but the model takes at most {context} tokens")
    return asked or min(DEFAULT_LENGTH, context)


def _identity(tokenizer: Any) -> object:
    rules = (
        tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    )
    return rules, tokenizer.special_tokens_map, tokenizer.chat_template, tokenizer.split_special_tokens


def _at(place: str, work: Callable[[], Any]) -> Any:
    try:
        return work()
    except RowError as error:
        raise DataError(f"{place}: {error}") from None


def _columns(source: Validated) -> Iterator[tuple[list[int], list[str], list[str]]]:
    for batch in source.table.to_batches():
        yield batch["line"].to_pylist(), batch["text"].to_pylist(), batch["answer"].to_pylist()


def _pair(source: Validated, line: int, prompt: Ids, answer: Sequence[int]) -> Draft:
    if not prompt:
        raise DataError(f"{source.name}, {source.place(line)}: the tokenizer gives no tokens for this prompt")
    return Draft(line, [*prompt, *answer], [False] * len(prompt) + [True] * len(answer))


def _choices(source: Validated, tokens: Tokens, labels: Sequence[str], limit: int) -> Choices:
    if missing := set(source.labels or ()) - set(labels):
        raise DataError(f"{source.name} has labels that this run does not know: {', '.join(sorted(missing))}")
    answers = [
        tuple(tokens.ended(ids))
        for ids in tokens.following([source.shape.separator + name for name in labels])
    ]
    owners: dict[tuple[int, ...], str] = {}
    for label, answer in zip(labels, answers, strict=True):
        if owners.setdefault(answer, label) != label:
            raise DataError(
                f"the labels '{owners[answer]}' and '{label}' have the same tokens; set --label-names"
            )
        if len(answer) > limit // 2:
            raise DataError(f"the label '{label:.60}' takes over half of {limit} tokens; raise --max-length")
    return Choices(tuple(labels), tuple(answers))


def _labelled(source: Validated, tokens: Tokens, choices: Choices, limit: int) -> Iterator[Draft]:
    # The same room whatever the label: a prompt's length must not give its class away.
    room = limit - max(map(len, choices.answers))
    classes = {label: index for index, label in enumerate(choices.labels)}
    for lines, texts, labels in _columns(source):
        for line, prompt, label in zip(lines, tokens.opening(texts), labels, strict=True):
            draft = _pair(source, line, shorten(prompt, room), choices.answers[classes[label]])
            yield Draft(line, draft.ids, draft.supervised, classes[label], len(prompt) > room)


def _completions(source: Validated, tokens: Tokens, limit: int) -> Iterator[Draft]:
    for lines, texts, answers in _columns(source):
        for line, prompt, answer in zip(lines, tokens.opening(texts), tokens.following(answers), strict=True):
            yield fitted(_pair(source, line, prompt, tokens.ended(answer)), limit)


def _conversations(source: Validated, tokens: Tokens, chat: Chat, limit: int) -> Iterator[Draft]:
    def option(line: int, content: Any) -> Draft:
        if isinstance(content, list):
            (prompt,), (answer,) = tokens.opening(content[:1]), tokens.following(content[1:])
            return _pair(source, line, prompt, tokens.ended(answer))
        draft, *more = chat.drafts(line, **content)
        if more:
            raise RowError("the chat template rewrites earlier turns, so an answer can have only one reply")
        return draft

    def preference(line: int, options: list[Any], rating: str) -> Draft:
        drafts = [option(line, content) for content in options]
        first, *rest = (fitted(draft, limit, max(len(each.ids) for each in drafts)) for draft in drafts)
        if not rest:
            return first._replace(label=int(rating))
        joined = {name: getattr(first, name) + getattr(rest[0], name) for name in ("ids", "supervised")}
        return first._replace(**joined, second=len(first.ids))

    for lines, texts, ratings in _columns(source):
        for line, content, rating in zip(lines, map(json.loads, texts), ratings, strict=True):
            try:
                if isinstance(content, list):
                    yield preference(line, content, rating)
                else:
                    yield from (fitted(draft, limit) for draft in chat.drafts(line, **content))
            except RowError as error:
                raise DataError(f"{source.name}, {source.place(line)}: {error}") from None


def _documents(source: Validated, tokens: Tokens) -> Iterator[tuple[int, Ids]]:
    for lines, texts, _ in _columns(source):
        filled = [(line, text) for line, text in zip(lines, texts, strict=True) if text.strip()]
        for (line, _), ids in zip(filled, tokens.opening([text for _, text in filled]), strict=True):
            yield line, tokens.ended(ids)


def _running(source: Validated, tokens: Tokens) -> Iterator[Ids]:
    started = False
    for _, lines, _ in _columns(source):
        text = "".join(lines)
        if started or text.strip():
            yield from (tokens.following if started else tokens.opening)([text])
            started = True
    if started:
        yield [tokens.eos]


def _packed(pieces: Iterable[Ids], limit: int) -> Iterator[Draft]:
    """Windows overlap by one token, so that each token but the very first is predicted exactly once."""
    stream: Ids = []
    number = 0
    for piece in pieces:
        stream += piece
        start = 0
        while len(stream) - start >= limit:
            number += 1
            yield _window(number, stream[start : start + limit])
            start += limit - 1
        del stream[:start]
    if len(stream) > 1:
        yield _window(number + 1, stream)


def _window(number: int, ids: Ids) -> Draft:
    return Draft(number, ids, [False] + [True] * (len(ids) - 1))
