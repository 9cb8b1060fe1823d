"""Changing typed, nested settings from TOML files and `KEY=VALUE` text."""

import dataclasses
import difflib
import math
import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from extract.base.errors import SettingsError
from extract.base.text_files import read_text

T = TypeVar("T")

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_LISTS = (tuple, list)
_INTEGER_BITS = 64  # beyond which neither torch nor numpy takes one
_LONGEST_SHOWN = 60
PLAIN_VARIABLE = "CAPTIONER_PLAIN"  # in the environment, so that every worker inherits it


def parse_assignments(assignments: Iterable[str], option: str = "--set") -> dict[str, str]:
    changes = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise SettingsError(f"{option} {assignment}: write it as KEY=VALUE")
        changes[key.strip()] = value.strip()
    return changes


def comma_separated(items: str | Iterable[str]) -> list[str]:
    """Each once, from a list or from text with commas."""
    names = items.split(",") if isinstance(items, str) else items
    return list(dict.fromkeys(filter(None, map(str.strip, names))))


def parse_mix(items: Iterable[str], key: str) -> dict[str, float]:
    """Each name's weight, from items such as `a=0.5`, or `a` for 1. A weight of 0 drops it."""
    parts = [item.rsplit("=", 1) if "=" in item else [item, "1"] for item in items]
    mix = {
        name.strip(): _convert_scalar(f"the weight of {name} in {key}", weight, float)
        for name, weight in parts
    }
    if len(mix) < len(parts) or not any(mix.values()):
        raise SettingsError(f"{key} must name each part once, and give one a weight other than 0")
    return {name: weight for name, weight in mix.items() if weight}


def read_settings_file(path: Path) -> dict[str, Any]:
    return flatten(read_toml(path))


def read_toml(path: Path) -> dict[str, Any]:
    try:
        tree = tomllib.loads(read_text(path))
        flatten(tree)  # so that one too deep for that is refused here
        return tree
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{path}: not valid TOML: {error}") from error
    except ValueError as error:  # Python's limit on the digits of an integer
        raise SettingsError(f"{path}: holds a number that is far too long") from error
    except RecursionError as error:
        raise SettingsError(f"{path}: nested too deeply to be a settings file") from error


def flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Nested dataclasses or mappings as one mapping with dotted keys."""
    flat = {}
    for key, value in (tree if isinstance(tree, Mapping) else vars(tree)).items():
        if isinstance(value, Mapping) or dataclasses.is_dataclass(value):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted keys as nested dictionaries."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *tables, name = key.split(".")
        branch = tree
        for table in tables:
            branch = branch.setdefault(table, {})
        branch[name] = value
    return tree


def with_changes(settings: T, changes: Mapping[str, Any], source: object = None) -> T:
    """A copy of a dataclass with dotted keys changed.

    Text is converted to each field's type. In text, commas separate the items of a list. A field
    that is a dictionary of dataclasses gains an entry for each new name that a key gives it.
    """
    changes = flatten(changes)
    try:
        known = flatten(_keys(settings, changes))
        for key in changes:
            if key not in known:
                raise SettingsError(f"unknown setting {key!r}{_suggestion(key, known)}")
        return _replace(settings, changes, "")
    except SettingsError as error:
        raise SettingsError(f"{source}: {error}" if source else str(error)) from None


def require(condition: bool, message: str) -> None:
    """For `__post_init__`; start the message with the field's name."""
    if not condition:
        raise ValueError(message)


def _suggestion(key: str, known: Iterable[str]) -> str:
    namesakes = [name for name in known if name.endswith(f".{key}")]
    nearest = namesakes or difflib.get_close_matches(key, known, n=1, cutoff=0.5)
    return f"; did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""


def _keys(settings: Any, changes: Mapping[str, Any]) -> dict[str, Any]:
    kinds = get_type_hints(type(settings))
    return {
        name: _entries(value, kinds[name], changes, f"{name}.") if type(value) is dict else value
        for name, value in vars(settings).items()
    }


def _entries(
    table: Mapping[str, Any], kind: Any, changes: Mapping[str, Any], prefix: str
) -> dict[str, Any]:
    paths = [key.removeprefix(prefix).split(".") for key in changes if key.startswith(prefix)]
    names = [*table, *(name for name, *rest in paths if rest)]
    return {name: table[name] if name in table else get_args(kind)[1]() for name in names}


def _replace(settings: Any, changes: Mapping[str, Any], prefix: str) -> Any:
    fields, kinds = {}, get_type_hints(type(settings))
    for name in (field.name for field in dataclasses.fields(settings)):
        key, value = prefix + name, getattr(settings, name)
        if dataclasses.is_dataclass(value):
            fields[name] = _replace(value, changes, f"{key}.")
        elif type(value) is dict:
            entries = _entries(value, kinds[name], changes, f"{key}.").items()
            fields[name] = {n: _replace(entry, changes, f"{key}.{n}.") for n, entry in entries}
        elif key in changes:
            fields[name] = _convert(key, changes[key], kinds[name])
    try:
        return dataclasses.replace(settings, **fields)
    except ValueError as error:
        raise SettingsError(f"{prefix}{error}") from error


def _convert(key: str, value: Any, kind: Any) -> Any:
    origin, options = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        if value is None and NoneType in options:
            return None
        several = isinstance(value, _LISTS) or (isinstance(value, str) and "," in value)
        options = tuple(option for option in options if option is not NoneType)
        fitting = [option for option in options if (get_origin(option) in _LISTS) == several]
        return _convert(key, value, (fitting or options)[0])
    if origin in _LISTS:
        if isinstance(value, str):
            value = [item.strip() for item in value.split(",")] if value.strip() else []
        items = value if isinstance(value, _LISTS) else [value]
        return origin(_convert(f"an item of {key}", item, options[0]) for item in items)
    if origin is Literal:
        if value in options:
            return value
        raise SettingsError(f"{key} is {_shown(value)}; choose from {', '.join(map(str, options))}")
    if kind not in _EXPECTED:
        raise SettingsError(f"{key} must be declared as bool, int, float, str or a tuple of one")
    return _convert_scalar(key, value, kind)


def _convert_scalar(key: str, value: Any, kind: Any) -> Any:
    converted = value
    try:
        if isinstance(value, str) and kind is not str:
            converted = _BOOLEANS[value.lower()] if kind is bool else kind(value)
        elif kind is float and type(value) is int:
            converted = float(value)
        elif kind is str and isinstance(value, Path):
            converted = str(value)
    except (KeyError, ValueError, OverflowError):
        pass
    if type(converted) is not kind or (kind is float and not math.isfinite(converted)):
        raise SettingsError(f"{key} is {_shown(value)}, but must be {_EXPECTED[kind]}")
    if kind is int and converted.bit_length() > _INTEGER_BITS:
        raise SettingsError(f"{key} is {_shown(value)}, which is far too large")
    return converted


def _shown(value: Any) -> str:
    try:
        text = repr(value)
    except ValueError:  # Python's limit again, which TOML's hexadecimal numbers get past
        return "a number of thousands of digits"
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."


def plain_requested() -> bool:
    """Whether to do without every private API of other libraries."""
    return os.environ.get(PLAIN_VARIABLE, "").lower() not in ("", "0", "false", "no", "off")
