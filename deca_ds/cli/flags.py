"""Command-line flags made from a group of settings, so that each setting is declared once."""

import json
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Collection, Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from deca_ds.config import Settings
from deca_ds.errors import ConfigError


def add_settings(
    parser: ArgumentParser, settings: type[Settings], title: str | None = None, skip: Collection[str] = ()
) -> None:
    """Add a flag for each field. Values stay text, for the settings to convert and check."""
    group = parser.add_argument_group(title or "settings")
    for name, field in settings.model_fields.items():
        if name in skip:
            continue
        options: dict[str, Any] = {"dest": name, "default": SUPPRESS}
        if list(_forms(field.annotation)) == [bool]:
            options["action"] = BooleanOptionalAction
        else:
            options |= {"metavar": placeholder(field), "nargs": "+" if _is_list(field) else None}
        default = shown_default(field)
        text = f"{field.description or ''} {f'Default: {default}.' if default else ''}"
        group.add_argument(*spellings(name), help=text.replace("%", "%%"), **options)


def given(args: Namespace, settings: type[Settings]) -> dict[str, Any]:
    """The settings that were typed, ready for `settings.parse`."""
    return {
        name: _value(name, field, getattr(args, name))
        for name, field in settings.model_fields.items()
        if hasattr(args, name)
    }


def spellings(name: str) -> list[str]:
    """Dashes, except that DeepSpeed's own flag also keeps the spelling that its users know."""
    return [f"--{name.replace('_', '-')}", *([f"--{name}"] if name == "deepspeed_config" else [])]


def placeholder(field: FieldInfo) -> str:
    if _is_json(field):
        return "JSON"
    leaves = [leaf for form in _forms(field.annotation) for leaf in _leaves(form)]
    names = {int: "N", float: "X", str: "TEXT", bool: "true|false"}
    words = [
        "|".join(map(str, get_args(leaf))) if get_origin(leaf) is Literal else names.get(leaf, "PATH")
        for leaf in leaves
    ]
    return "|".join(dict.fromkeys(words))


def shown_default(field: FieldInfo) -> str:
    if field.is_required() or field.default_factory or field.default in (None, False, (), []):
        return "0" if type(field.default) in (int, float) else ""
    if field.default is True:
        return "on"
    return (
        " ".join(map(str, field.default)) if isinstance(field.default, list | tuple) else str(field.default)
    )


def _value(name: str, field: FieldInfo, typed: Any) -> Any:
    if not _is_json(field):
        return typed
    try:
        return json.loads(typed)
    except ValueError as error:
        raise ConfigError(f"{spellings(name)[0]} takes JSON, and {typed!r} is not: {error}") from None


def _forms(annotation: Any) -> Iterator[Any]:
    """The alternatives of a type, bare, and without None."""
    if get_origin(annotation) is Annotated:
        yield from _forms(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for option in get_args(annotation):
            yield from _forms(option)
    elif annotation is not NoneType:
        yield annotation


def _leaves(form: Any) -> Iterator[Any]:
    return _forms(get_args(form)[0]) if get_origin(form) in (list, tuple) else iter([form])


def _is_list(field: FieldInfo) -> bool:
    return not _is_json(field) and any(get_origin(form) in (list, tuple) for form in _forms(field.annotation))


def _is_json(field: FieldInfo) -> bool:
    """Whether no form of the setting can be typed as plain words."""
    return all(
        get_origin(leaf) in (list, tuple, dict) or (isinstance(leaf, type) and issubclass(leaf, BaseModel))
        for form in _forms(field.annotation)
        for leaf in _leaves(form)
    )
