"""Follows a page of the manual as a reader would.

A block after "Save this as `NAME`:" is written to that file. In a `console` block, a line that
starts with `$` is run, and the lines under it are what it prints on stdout. There, `...` stands for
anything, and a number for any number. Training differs between CPUs, so a verdict, which follows
from the numbers, stands for any verdict too. No other block is run.
"""

import contextlib
import doctest
import re
import subprocess
from typing import NamedTuple

from tests.support.processes import Process

_BLOCK = re.compile(r"(?:Save this as\s+`(\S+)`:\n\n)?```(\w*)\n(.*?)```", re.DOTALL)
_COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
_NUMBER = re.compile(r"((?<!\w)[-+])?\d+([.,]\d+)*")  # A hyphen within a name is no sign.
_VERDICT = re.compile(
    r"(?<=\| )(Supported|Contradicted|Cannot tell|Any gain is under [\d.]+)(?= \|)"
)
_SIGNIFICANT = re.compile(r"(?<=\d\)) †|(?<=\| )\*\*(?=\d)|(?<=\d)\*\*(?= \|)")


class Save(NamedTuple):
    name: str
    text: str


class Command(NamedTuple):
    line: str
    shown: str


def steps(page):
    for name, kind, text in _BLOCK.findall(page):
        if name:
            yield Save(name, text)
        elif kind == "console":
            yield from (Command(*found) for found in _COMMAND.findall(text))


def agrees(shown, printed):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return doctest.OutputChecker().check_output(_form(shown), _form(printed), flags)


def _form(text):
    return _NUMBER.sub("0", _VERDICT.sub("verdict", _SIGNIFICANT.sub("", text)))


def follow(page, folder, environment, patience):
    """A command that ends with `&` runs beside the later ones, and is stopped after the last.

    With `pytest -s` it prints the output, to put in the page.
    """
    differences = []
    with contextlib.ExitStack() as background:
        for step in steps(page):
            if isinstance(step, Save):
                (folder / step.name).write_text(step.text, "utf-8")
                continue
            shell = ["bash", "-o", "pipefail", "-c", step.line.removesuffix("&")]
            if step.line.endswith("&"):
                background.enter_context(Process(shell, folder, environment))
                continue
            done = subprocess.run(
                shell, cwd=folder, env=environment, capture_output=True, text=True, timeout=patience
            )
            print(f"$ {step.line}\n{done.stdout}", end="")
            assert done.returncode == 0, f"{step.line}\n{done.stderr[-4000:]}"
            if not agrees(step.shown, done.stdout):
                differences.append(f"$ {step.line}\n{done.stdout}")
    assert not differences, "The page shows other output than this:\n" + "".join(differences)
