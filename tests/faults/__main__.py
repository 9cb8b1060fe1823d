"""Fail or kill each command at its nth write, sync, rename or removal, for every n.

python -m tests.faults [--sample N] [SCENARIO...]
"""

import argparse
import os
import random
import shutil
import signal
import sys
import tempfile
import traceback
from contextlib import chdir
from pathlib import Path

import torch
from click.testing import CliRunner

from extract.base.own_files import LOCK_NAME
from pipelines.commands import main as cli
from tests.faults.injector import Injector
from tests.faults.scenarios import SCENARIOS


class Trial:
    """A scenario, and its undisturbed course: each step, and what a reader saw before it."""

    def __init__(self, scenario, folder):
        self._scenario, self._work, self._start = scenario, folder / "work", folder / "start"
        self._work.mkdir()
        self._seen = []
        with chdir(self._work):
            scenario.prepare()
        self._work.rename(self._start)
        # From a copy, as every disturbed course is: a command notes a copied file's new stamp.
        with chdir(shutil.copytree(self._start, self._work)):
            with Injector(before_step=self._look).installed() as injector:
                result = self._invoke()
            assert result.exit_code == 0, result.output
            self._look()
            self._finished, self._hidden = scenario.finished(), _hidden_files()
        assert all(path.suffix == ".journal" for path in self._hidden), self._hidden
        self.steps = injector.steps
        self._check_course()

    def faults(self):
        return [(number, mode) for number, step in enumerate(self.steps) for mode in step.modes]

    def survive(self, number, mode):
        shutil.rmtree(self._work)
        with chdir(shutil.copytree(self._start, self._work)):
            self._disturb(number, mode)
            seen = self._scenario.observe()
            assert seen in self._seen[number : number + 2], "not what was committed by then"
            rerun = self._invoke()
            # An export that was complete replaces nothing, not even itself.
            complete = seen == self._seen[-1] and "already exists" in rerun.stderr
            assert rerun.exit_code == 0 or complete, rerun.output
            assert self._scenario.observe() == self._seen[-1], "the rerun gave another result"
            assert self._scenario.finished() == self._finished, "the rerun ended otherwise"
            assert _hidden_files() == self._hidden, "litter"

    def _disturb(self, number, mode):
        if not (child := os.fork()):
            status = 1
            try:
                with Injector(number, mode).installed():
                    result = self._invoke()
                line = (result.stderr.splitlines() or [""])[-1]
                assert result.exit_code == 1 and "Traceback" not in result.output, result.output
                assert line.startswith("Error: ") and "out" in line.split(": ")[1], line
                assert ".partial" not in line and ".staging" not in line, line
                status = 0
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        expected = -signal.SIGKILL if mode == "kill" else 0
        assert status == expected, f"the disturbed command ended wrongly ({status})"

    def _invoke(self):
        return CliRunner().invoke(cli, self._scenario.command, catch_exceptions=False)

    def _look(self):
        self._seen.append(self._scenario.observe())

    def _check_course(self):
        first, last = self._seen[0], self._seen[-1]
        for before, now in zip(self._seen, self._seen[1:], strict=False):
            assert before.keys() <= now.keys(), "something committed was lost"
            if not self._scenario.checkpoints:
                assert all(value in (first.get(key), last[key]) for key, value in now.items())
        # A power cut keeps only what was synced.
        for number, step in enumerate(self.steps):
            if step.action == "rename":
                assert self.steps[number - 1][:2] == ("sync", step.source), step
                assert self.steps[number + 1][:2] == ("sync", str(Path(step.path).parent)), step


def _hidden_files():
    return {path for path in Path().rglob(".*") if not path.name.endswith(LOCK_NAME)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=", ".join(SCENARIOS))
    parser.add_argument("--sample", type=int, help="only this many faults of each")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # A fork keeps no threads.
    sys.modules["tensorboard"] = None  # It writes from a thread, and nothing is resumed from it.
    failures = 0
    for name in arguments.scenarios or SCENARIOS:
        with tempfile.TemporaryDirectory() as folder:
            trial = Trial(SCENARIOS[name], Path(folder))
            faults = trial.faults()
            if arguments.sample:
                faults = random.Random(0).sample(faults, min(arguments.sample, len(faults)))
            for number, mode in faults:
                try:
                    trial.survive(number, mode)
                except Exception as error:
                    failures += 1
                    print(f"{name}: {mode} at {number}, {trial.steps[number]}: {error!r}")
            print(f"{name}: {len(trial.steps)} steps, {len(faults)} faults", flush=True)
    print(f"{failures} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
