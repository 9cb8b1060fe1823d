"""Write commands.md and settings.md from the code: `make docs`."""

import dataclasses
import inspect
import re
from collections.abc import Iterable, Iterator
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import click

from captioner.decoding.settings import DecodeSettings
from captioner.models import ModelSettings, architecture
from captioner.recipes import load_recipe, model_names, settings as training
from extract import settings as extraction
from pipelines.commands import main

_NOTICE = "<!-- `make docs` writes this from the code. -->"
_WIDTH = 110
_COMMANDS_PREFACE = """\
Results go to stdout, as JSON with `--json`. Progress and warnings go to stderr. A terminal gets a
bar. A log file gets a line after three quiet seconds, which slows to one a minute. Every command
also takes `--help`.

| Exit status | Meaning |
|---|---|
| 0 | Done |
| 1 | Failed; one line on stderr says why |
| 2 | A wrong call, such as an unknown setting |
| 3 | Done, with some inputs skipped and listed |
| 130 | Interrupted by Ctrl-C or SIGTERM; run it again to resume |"""
_SETTINGS_PREFACE = """\
Change one with `--set KEY=VALUE`, or several with `train --config FILE.toml`. An unknown key is an
error that suggests the nearest. A list is `a,b` after `--set`, and `["a", "b"]` in TOML.

These are the code's defaults. A [recipe](../../captioner/recipes) or a
[preset](../guides/extraction.md#choose-a-preset) changes some; `captioner inspect RUN` prints
what a run has."""


def pages() -> dict[str, str]:
    parts = {"commands.md": _commands(), "settings.md": _settings()}
    return {
        f"reference/{name}": "\n\n".join([_NOTICE, *blocks]) + "\n"
        for name, blocks in parts.items()
    }


def _commands() -> Iterator[str]:
    group = click.Context(main, info_name="captioner", terminal_width=_WIDTH, help_option_names=[])
    names = main.list_commands(group)
    yield "# Commands"
    yield " · ".join(f"[`{name}`](#{name})" for name in names)
    yield _COMMANDS_PREFACE
    for name in names:
        command = main.get_command(group, name)
        assert command
        yield f"## {name}"
        yield f"```text\n{command.get_help(click.Context(command, group, name))}\n```"


def _settings() -> Iterator[str]:
    yield from ("# Settings", _SETTINGS_PREFACE, "## Extraction")
    yield _table(_rows(extraction.ExtractSettings), _rows(extraction.StoreSettings, "store."))
    yield "A view is made by a backbone, a detector, or `VIEW.extractor`, which is your own."
    yield _table(_rows(extraction.GridSettings, "VIEW."))
    yield _table(_rows(extraction.RegionSettings, "VIEW."))
    yield "## Training"
    yield _table(
        _rows(training.TrainSettings),
        _rows(training.DataSettings, "data."),
        _rows(training.RuntimeSettings, "runtime."),
    )
    yield "`STAGE` is `xe`, `scst` or [`pretrain.NAME`](../guides/extending.md#add-a-stage)."
    yield _table(
        _rows(training.StageSettings, "STAGE."),
        _rows(training.TeacherForcingSettings, "xe."),
        _rows(training.CrossEntropySettings, "xe."),
        _rows(training.SelfCriticalSettings, "scst."),
        _rows(training.PretrainingSettings, "pretrain.NAME."),
    )
    yield from ("## Decoding", _table(_rows(DecodeSettings, "decode.")))
    yield from ("## Models", "All have these.", _table(_rows(ModelSettings, "model.")))
    for name in sorted({load_recipe(model, "paper").architecture for model in model_names()}):
        yield from (f"### {name}", _table(_rows(architecture(name).Settings, "model.")))


def _table(*groups: Iterable[str]) -> str:
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *chain(*groups)])


def _rows(kind: Any, prefix: str = "") -> Iterator[str]:
    """Of the fields that this class declares itself, but for those that hold more settings."""
    types = get_type_hints(kind)
    for field in dataclasses.fields(kind):
        if field.name in inspect.get_annotations(kind) and field.default is not dataclasses.MISSING:
            comments = (_comment(owner, field.name) for owner in kind.__mro__[:-1])
            if not (meaning := next(filter(None, comments), "")):
                raise ValueError(f"{kind.__module__}: {field.name} needs a comment")
            if get_origin(types[field.name]) is Literal:
                meaning += f". One of {', '.join(map(_shown, get_args(types[field.name])))}"
            yield f"| `{prefix}{field.name}` | {_shown(field.default)} | {meaning} |"


def _comment(kind: type, name: str) -> str:
    """The one on the field's line, or else the lines of comment just above it."""
    lines = [line.strip() for line in inspect.getsource(kind).splitlines()]
    for number, line in enumerate(lines):
        if re.match(rf"{name}: ", line):
            above = [*takewhile(lambda text: text.startswith("# "), reversed(lines[:number]))]
            text = line.partition("  # ")[2] or " ".join(text[2:] for text in reversed(above))
            return text.removesuffix(".")
    return ""


def _shown(value: object) -> str:
    text = ",".join(value) if isinstance(value, tuple) else str(value)
    return text and f"`{text.lower() if isinstance(value, bool) else text}`"


if __name__ == "__main__":
    for page, content in pages().items():
        (Path(__file__).parent / page).write_text(content, "utf-8")
