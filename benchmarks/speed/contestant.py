"""One side of a comparison, in a process of its own, so that its memory is its own.

An entry is a function of a `Setup` and options. It prepares, and returns the work to be timed.
"""

import json
import os
import pkgutil
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What all sides share. An empty path was not given."""

    scratch: str
    device: str
    threads: int
    peer: str = ""
    scoring: str = ""
    images: str = ""
    image_count: int = 1000
    detectron2_python: str = ""
    tiny: bool = False  # models too small to measure anything, to try the benchmark itself


@dataclass
class Done:
    items: int
    check: list[float] = field(default_factory=list)  # must agree between the sides
    notes: dict[str, float] = field(default_factory=dict)
    seconds: float = 0.0  # timed, unless the work gives them
    megabytes: float = 0.0


Work = Callable[[int], Done]  # takes the round's number


@dataclass(frozen=True)
class Side:
    name: str
    entry: str  # "module:function" in this package
    options: dict[str, Any] = field(default_factory=dict)
    checkout: Path = ROOT


@contextmanager
def started(side: Side, setup: Setup, python: str = sys.executable) -> Iterator[Work]:
    """The side, prepared; each call of the result times one round."""
    if side.checkout != ROOT:  # It may not read the formats that we write.
        (scratch := Path(setup.scratch, "other")).mkdir(exist_ok=True)
        setup = replace(setup, scratch=str(scratch))
    request = json.dumps([side.entry, asdict(setup), side.options])
    with subprocess.Popen(
        [python, "-m", __name__, request],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=side.checkout,
        env=os.environ | {"OMP_NUM_THREADS": str(setup.threads), "PYTHONPATH": str(side.checkout)},
        text=True,
    ) as process:

        def reply() -> str:
            assert process.stdout
            if not (line := process.stdout.readline()):
                raise ChildProcessError(f"{side.entry} failed; its error is above")
            return line

        def time_round(number: int) -> Done:
            print(number, file=process.stdin, flush=True)
            return Done(**json.loads(reply()))

        reply()
        yield time_round


def timed(work: Work, number: int) -> Done:
    torch = sys.modules.get("torch")
    cuda = torch.cuda if torch and torch.cuda.is_initialized() else None
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak of resident memory
    if cuda:
        cuda.synchronize()
        cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    done = work(number)
    if cuda:
        cuda.synchronize()
        done.megabytes = cuda.max_memory_allocated() / 1e6
    done.seconds = done.seconds or time.perf_counter() - start
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    done.megabytes = done.megabytes or int(peak) * 1024 / 1e6
    return done


def _serve(request: str) -> None:
    entry, setup, options = json.loads(request)
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # peers print as they go
    work = pkgutil.resolve_name(f"{__package__}.{entry}")(Setup(**setup), **options)
    print("ready", file=replies)
    for line in sys.stdin:
        print(json.dumps(asdict(timed(work, int(line)))), file=replies)


if __name__ == "__main__":
    _serve(sys.argv[1])
