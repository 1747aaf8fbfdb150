"""Columns and message fields by what they mean. Any that could change what is learnt is used or refused."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from deca_ds.data.rows import RowError

REASONING = ("reasoning_content", "reasoning", "thinking", "thought")
#: They say where a row or a message came from.
BOOKKEEPING = ("id", "idx", "index", "unnamed:_0", "url", "source", "date", "timestamp", "meta", "metadata")
#: Columns that are not left out with just a warning.
_WEIGHTY = re.compile(
    r"(sample_|loss_)?weights?|train(able)?|(loss_)?mask(ed)?|label|kto_tag|chosen|rejected|score|rating|reward"
    r"|system(_prompt)?|tools|functions|history|input|context|chat_template_kwargs|(image|audio|video)s?"
    r"|reasoning(_content)?|thinking|thought|rationale|(complex_)?cot"
)
_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def is_harmless(name: str, ignored: Sequence[str]) -> bool:
    """Of a field that is not used."""
    return name in BOOKKEEPING or "*" in ignored


def weighty(columns: Iterable[str]) -> list[str]:
    return [name for name in columns if _WEIGHTY.fullmatch(name)]


def is_empty(value: Any) -> bool:
    return value is None or value in ("", [], {})


def unusable(name: str, where: str) -> RowError:
    return RowError(
        f"{where} has '{name}', which could change what is learnt and cannot be used. To drop it: --ignore {name}"
    )


def truth(value: Any, what: str) -> bool:
    if (found := _TRUTH.get(str(value).strip().lower())) is None:
        raise RowError(
            f"{what} must be true or false, or 1 or 0, not {value!r:.60}. If it means something else, --ignore it"
        )
    return found
