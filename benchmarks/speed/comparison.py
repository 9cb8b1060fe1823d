"""Timing a row's sides in turn, and saying how they compare."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from statistics import median

import numpy as np

from benchmarks.speed.contestant import Done, Setup, started
from benchmarks.speed.rows import LIMIT, Row

HEADER = """\
| Work | Images a second | Peak MB | Against | Times as fast (range) | Its peak MB | Notes |
|---|---|---|---|---|---|---|"""

_LONG_ROUNDS = 2

Rounds = list[dict[str, Done]]  # by side


def measure(row: Row, setup: Setup, rounds: int) -> Rounds:
    """Round 0 warms up and is dropped. The order turns round each time, so that drift cancels."""
    python = setup.detectron2_python if "detectron2_python" in row.needs else sys.executable
    results = []
    with ExitStack() as stack:
        sides = [(s.name, stack.enter_context(started(s, setup, python))) for s in row.sides]
        for number in range(1 + (min(rounds, _LONG_ROUNDS) if row.long else rounds)):
            done = {name: work(number) for name, work in sides[:: -1 if number % 2 else 1]}
            checks = {name: side.check for name, side in done.items() if side.check}
            if not all(np.allclose(c, done["captioner"].check, 1e-4) for c in checks.values()):
                raise ValueError(f"{row.title}: the sides did different work: {checks}")
            results.append(done)
    return results[1:]


def table_lines(row: Row, rounds: Rounds) -> list[str]:
    ours = [done["captioner"] for done in rounds]
    notes = [_note(name, [side.notes[name] for side in ours]) for name in ours[0].notes]
    start = [row.title, f"{median(map(_rate, ours)):,.{_decimals(ours)}f}", _memory(ours)]
    lines = []
    for name in (side.name for side in row.sides[1:]):
        theirs = [done[name] for done in rounds]
        ratios = [_rate(a) / _rate(b) for a, b in zip(ours, theirs, strict=True)]
        its, memory = ("", "") if name == LIMIT else ("its ", _memory(theirs))
        notes += [its + _note(n, [side.notes[n] for side in theirs]) for n in theirs[0].notes]
        lines.append([*start, name, _spread(ratios), memory, "; ".join(notes)])
        start, notes = [""] * 3, []
    return [f"| {' | '.join(cells)} |" for cells in lines]


def _rate(done: Done) -> float:
    return done.items / done.seconds


def _decimals(rounds: Sequence[Done]) -> int:
    return max(0, 2 - int(np.floor(np.log10(_rate(rounds[0])))))


def _memory(rounds: Sequence[Done]) -> str:
    return f"{max(done.megabytes for done in rounds):,.0f}"


def _spread(values: Sequence[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f}–{max(values):.2f})"


def _note(name: str, values: Sequence[float]) -> str:
    if name.endswith(" share"):
        return f"{name.removesuffix(' share')} {median(values):.1%}"
    return f"{name} {median(values):.{0 if median(values) >= 10 else 1}f}"
