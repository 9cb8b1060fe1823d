"""The names, signatures and options that programs rely on, described as plain data."""

import importlib
import inspect
import typing

import click

from cli import main

_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def find(name):
    """What `module:Name` or `module:Class.member` names. A field without a value gives None."""
    module, _, path = name.partition(":")
    outer, _, member = path.partition(".")
    found = getattr(importlib.import_module(module), outer)
    if not member:
        return found
    if any(member in inspect.get_annotations(base) for base in found.__mro__):
        return getattr(found, member, None)
    return getattr(found, member)


def parameters(function):
    """[name, kind, default]. The default is "required", its repr, or "optional" if not plain."""
    found = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            found += _unpacked(parameter.annotation, function)
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            found.append([parameter.name, parameter.kind.name, _default(parameter.default)])
    return found


def _unpacked(annotation, function):
    """The keys of `**options: Unpack[Options]`. Their defaults are in the function's body."""
    if isinstance(annotation, str):
        annotation = eval(annotation, inspect.unwrap(function).__globals__)
    if typing.get_origin(annotation) is not typing.Unpack:
        return []
    [options] = typing.get_args(annotation)
    return [
        [key, "KEYWORD_ONLY", "required" if key in options.__required_keys__ else "None"]
        for key in options.__annotations__
    ]


def _default(value):
    if value is inspect.Parameter.empty:
        return "required"
    return repr(value) if isinstance(value, str | int | float | tuple | None) else "optional"


def breaks(name, was):
    """Each way in which a use of `name`, with the parameters that it had, no longer works."""
    try:
        thing = find(name)
    except (ImportError, AttributeError):
        return [f"{name} is gone"]
    return [*_parameter_breaks(name, was, parameters(thing))] if was else []


def _parameter_breaks(name, was, now):
    left = {p: (position, kind, default) for position, (p, kind, default) in enumerate(now)}
    for position, (parameter, kind, default) in enumerate(was):
        if parameter not in left:
            yield f"{name}: {parameter} is gone"
            continue
        new_position, new_kind, new_default = left.pop(parameter)
        if kind in _POSITIONAL and (new_position != position or new_kind not in _POSITIONAL):
            yield f"{name}: {parameter} has moved"
        # A default of None leaves the choice to the function's body.
        is_open = default in ("optional", "None")
        fits = new_default != "required" if is_open else new_default == default
        if not (fits or default == "required" or new_default == "None"):
            yield f"{name}: {parameter} defaults to {new_default}, not {default}"
    yield from (f"{name}: {p} is new and required" for p in left if left[p][2] == "required")


def commands():
    """For each command, its options by spelling and its arguments by position."""
    context = click.Context(main)
    found = {}
    for name in main.list_commands(context):
        given = [parameter.to_info_dict() for parameter in main.get_command(context, name).params]
        given = [info for info in given if not info.get("hidden")]
        arguments = [info for info in given if info["param_type_name"] == "argument"]
        found[name] = {f"argument {n}": _option(info) for n, info in enumerate(arguments)} | {
            spelling: _option(info)
            for info in given
            if info["param_type_name"] == "option"
            for spelling in info["opts"] + info["secondary_opts"]
        }
    return found


def _option(info):
    default = info["default"]
    return {
        "required": info["required"],
        "flag": info.get("is_flag", False),
        "many": info["multiple"] or info["nargs"] == -1,
        "default": None if default in (None, "", ()) or default is False else _plain(default),
        "choices": list(info["type"].get("choices", [])),
    }


def _plain(value):
    return [*map(str, value)] if isinstance(value, list | tuple) else str(value)


def command_breaks(was, now):
    for command, options in was.items():
        left = dict(now.get(command, {}))
        for spelling, old in options.items():
            if not (new := left.pop(spelling, None)):
                yield f"{command} {spelling} is gone"
            elif (
                new["required"] > old["required"]
                or new["flag"] != old["flag"]
                or new["many"] < old["many"]
                or (old["default"] is not None and new["default"] not in (old["default"], None))
                or (new["choices"] and not set(old["choices"] or [None]) <= set(new["choices"]))
            ):
                yield f"{command} {spelling} was {old}, and is {new}"
        yield from (f"{command} {s} is new and required" for s in left if left[s]["required"])
