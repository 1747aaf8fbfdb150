"""Finds a file's shape from its column names and the user's settings. What is ambiguous is refused."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from string import Formatter

from deca_ds.data.config import DataConfig, Kind
from deca_ds.data.fields import BOOKKEEPING, REASONING, weighty
from deca_ds.data.labels import parse_names
from deca_ds.data.rows import RowError, column_name
from deca_ds.data.shapes import EXTRAS, PAIR, Shape
from deca_ds.errors import ConfigError

CONVERSATIONS = ("messages", "conversations", "conversation")
QUESTIONS = ("instruction", "question", "prompt", "query", "input")
CONTEXTS = ("input", "context")
ANSWERS = ("completion", "output", "response", "answer")
LABELS = ("label", "labels", "class", "category", "sentiment", "topic", "intent", "target")
# In the order in which they enter the prompt, so that the order of a file's columns does not matter.
TEXTS = (
    *("title", "headline", "subject", "premise", "hypothesis", "question", "question1", "question2"),
    *("sentence", "sentence1", "sentence2", "text", "text1", "text2", "description", "content", "body"),
    *("review", "tweet", "comment", "message"),
)
RATINGS = ("label", "kto_tag")

_NEEDS: dict[Kind, str] = {
    "labelled": "a label column (--label-column) and text (--text-columns)",
    "completion": "a prompt (--text-columns or --template) and an answer (--answer-column)",
    "instruction": "a question (--text-columns) and an answer (--answer-column)",
    "chat": "a column of messages (--text-columns)",
    "text": "a column of text (--text-columns)",
    "pairs": "the columns 'chosen' and 'rejected'",
    "rated": "a prompt (--text-columns), an answer (--answer-column) and true or false (--label-column)",
}
_APPLIES: dict[str, tuple[Kind, ...]] = {
    "label_column": ("labelled", "rated"),
    "label_names": ("labelled",),
    "answer_column": ("completion", "instruction", "chat", "rated"),
    "template": ("labelled", "completion", "pairs", "rated"),
}


def recognise(names: Collection[str], config: DataConfig, nested: Collection[str] = ()) -> Shape:
    """`names` are the columns, and `nested` those among them that hold lists."""
    ignored = tuple(map(column_name, config.ignore or ()))
    names = [name for name in names if name not in ignored]
    shape = _recognise(names, config, nested)
    # Whoever has chosen the columns has looked at the others.
    chosen = config.text_columns or config.template or config.label_column or "*" in ignored
    return replace(shape, ignored=ignored, unusable=() if chosen else tuple(weighty(unused(names, shape))))


def _recognise(names: Collection[str], config: DataConfig, nested: Collection[str]) -> Shape:
    template, columns = _parse_template(config.template) if config.template else (None, ())
    columns = columns or tuple(map(column_name, config.text_columns or ()))
    answer = column_name(config.label_column or config.answer_column or "") or None
    for name in (*columns, answer):
        if name and name not in names:
            raise RowError(f"there is no column '{name}'")
    if answer in columns:
        raise ConfigError(f"the column '{answer}' cannot be both in the prompt and its answer")

    free = [name for name in names if name not in columns]
    kind = config.shape or _kind(names, columns, config, nested)
    for setting, kinds in _APPLIES.items():
        if getattr(config, setting) and kind not in kinds:
            raise RowError(f"--{setting.replace('_', '-')} does not apply to data of the shape '{kind}'")
    if kind in ("pairs", "rated"):
        return _preferences(kind, names, columns, template, config)
    if kind == "labelled":
        answer = answer or ("label" if "label" in free else _only(LABELS, free, "--label-column"))
    elif kind != "text" and (kind != "chat" or not _among(CONVERSATIONS, names)):
        answer = answer or _only(ANSWERS, free, "--answer-column")
    columns = columns or _text_columns(kind, [name for name in names if name != answer])
    if not columns or (answer is None and kind not in ("chat", "text")):
        raise RowError(f"data of the shape '{kind}' needs {_NEEDS[kind]}")

    shape = Shape(kind, columns, answer, template, parse_names(config.label_names))
    if kind == "labelled" and template is None:
        return replace(shape, template="".join(f"{{{name}}}\n" for name in _plain(columns)) + "Label:")
    return shape


def _preferences(
    kind: Kind, names: Collection[str], columns: tuple[str, ...], template: str | None, config: DataConfig
) -> Shape:
    answer = rating = None
    conversations = _among(CONVERSATIONS, names)[:1]
    if kind == "rated":
        rating = column_name(config.label_column or "") or _only(RATINGS, names, "--label-column")
        answer = column_name(config.answer_column or "") or _only(ANSWERS, names, "--answer-column")
    # Beside 'prompt', a column of messages is a copy of the chosen conversation.
    questions = _text_columns("instruction", [name for name in names if name in (*QUESTIONS, *CONTEXTS)])
    columns = columns or (conversations if kind == "rated" and not answer else questions or conversations)
    complete = (
        set(PAIR) <= set(names) if kind == "pairs" else rating and columns and (answer or conversations)
    )
    if not complete:
        raise RowError(f"data of the shape '{kind}' needs {_NEEDS[kind]}")
    return Shape(kind, columns, answer, template, rating=rating)


def unused(names: Collection[str], shape: Shape) -> list[str]:
    conversing = shape.kind in ("chat", "instruction", "pairs", "rated") and not shape.template
    read = {*shape.columns, shape.answer, shape.rating, *shape.ignored, *BOOKKEEPING}
    read |= {*(EXTRAS if conversing else ()), *(PAIR if shape.kind == "pairs" else ())}
    read -= {"history"} if shape.kind == "chat" else set()
    return [
        name for name in names if name not in read and not (shape.kind == "instruction" and name in REASONING)
    ]


def _kind(
    names: Collection[str], columns: Sequence[str], config: DataConfig, nested: Collection[str]
) -> Kind:
    chosen = config.label_column or config.answer_column or config.label_names
    if set(PAIR) <= set(names) and not chosen:
        return "pairs"
    answered = _among(("completion", *CONVERSATIONS), names) or (
        "kto_tag" in names and _among(ANSWERS, names)
    )
    if answered and _among(RATINGS, names) and not chosen:
        return "rated"
    if config.label_column or (config.label_names and not config.answer_column):
        return "labelled"
    if any(name in nested for name in columns or ("prompt",)) or _among(CONVERSATIONS, columns or names):
        return "chat"
    free = [name for name in names if name not in columns]
    if config.answer_column or (_among(ANSWERS, free) and (columns or _among(QUESTIONS, names))):
        if "label" in free and not config.answer_column:
            raise RowError(
                "there is both an answer and a label; choose with --answer-column or --label-column, "
                "or add --shape rated if "
                "the label says whether the answer is good"
            )
        verbatim = "completion" in free and _among(QUESTIONS, columns or names) == ("prompt",)
        return "completion" if config.template or verbatim else "instruction"
    if _among(LABELS, free):
        return "labelled"
    # Beside an unknown column, text may well be labelled, and training on it as raw text would be wrong.
    if set(names) - set(BOOKKEEPING) in ({"text"}, {"content"}, {"title", "text"}, set(columns) or None):
        return "text"
    raise RowError(
        "cannot tell what to learn. Name the columns with --text-columns and either --label-column or "
        "--answer-column, or add --shape text for raw text"
    )


def _text_columns(kind: Kind, names: Sequence[str]) -> tuple[str, ...]:
    if kind == "chat":
        found = _among((*CONVERSATIONS, "prompt"), names)[:1]
    elif kind in ("labelled", "text"):
        found = _among(TEXTS, names)
    else:
        found = _among(QUESTIONS, names)[:1]
        if found and kind == "instruction":
            found += tuple(name for name in _among(CONTEXTS, names) if name not in found)
    others = tuple(name for name in names if name not in BOOKKEEPING)
    return found or (others if len(others) == 1 else ())


def _among(known: Sequence[str], names: Collection[str]) -> tuple[str, ...]:
    return tuple(name for name in known if name in names)


def _only(known: Sequence[str], names: Collection[str], flag: str) -> str | None:
    found = _among(known, names)
    if len(found) > 1:
        raise RowError(f"'{found[0]}' and '{found[1]}' could each be what to learn; choose with {flag}")
    return found[0] if found else None


def _plain(columns: Sequence[str]) -> Sequence[str]:
    """Keep `str.format` from reading a name as an index, an attribute or a format."""
    for name in columns:
        if not name or name.isdigit() or set(name) & set(".[]{}:!"):
            raise RowError(f"'{name}' cannot stand in a prompt template; use letters, digits and underscores")
    return columns


def _parse_template(template: str) -> tuple[str, tuple[str, ...]]:
    """The template with its columns in their one spelling, and those columns."""
    try:
        parts = list(Formatter().parse(template))
    except ValueError as error:
        raise ConfigError(f"'template' is not valid ({error}); write a literal brace twice") from None
    columns = tuple(dict.fromkeys(column_name(name) for _, name, _, _ in parts if name is not None))
    if not columns or any(spec or conversion for _, _, spec, conversion in parts):
        raise ConfigError(
            "'template' must name columns in plain braces, such as {text}; write a literal brace twice"
        )
    _plain(columns)
    pieces = (
        text.replace("{", "{{").replace("}", "}}") + (f"{{{column_name(name)}}}" if name else "")
        for text, name, _, _ in parts
    )
    return "".join(pieces), columns
