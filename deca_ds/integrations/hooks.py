"""Wrapping a library's functions without importing the library before the script does."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook, resolve_path

Hook = Callable[..., Any]


def around(target: str, hook: Hook) -> None:
    """Turn calls of `target`, spelt "module:Class.method", into `hook(original, *args, **kwargs)`."""
    module, _, name = target.partition(":")

    def patch(imported: ModuleType) -> None:
        owner, attribute, original = resolve_path(imported, name)

        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        setattr(owner, attribute, hooked)

    register_post_import_hook(patch, module)


def rewrite(target: str, **changes: Callable[[Any], Any]) -> None:
    """Pass each named argument of `target` through a function, whether it comes by position or by name."""

    def hook(original: Hook, /, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        for name in changes.keys() & call.arguments.keys():
            call.arguments[name] = changes[name](call.arguments[name])
        return original(*call.args, **call.kwargs)

    around(target, hook)
