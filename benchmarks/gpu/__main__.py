import subprocess
import sys
import tempfile
import time
from contextlib import closing

import click
import torch

from benchmarks.gpu.rows import HEADER, ROWS, projections
from benchmarks.gpu.worker import Worker
from benchmarks.speed.contestant import ROOT, Setup
from captioner.devices import nvidia_card, pick_device
from captioner.recipes import load_recipe
from extract.base.errors import Error
from pipelines.cluster.resources import usable_cpus

_TESTS = [sys.executable, "-m", "pytest", "tests", "-m", "gpu", "--skip-uninstalled"]
_TESTS += ["-q", "--tb=short", "--durations=5"]
_TEST_SECONDS = 180
_MOST_SECONDS = 560  # A borrowed machine may end a command after ten minutes.


@click.command(epilog=f"Rows: {', '.join(ROWS)}.")
@click.argument("names", nargs=-1, type=click.Choice(["tests", *ROWS]), metavar="[tests] [ROW]...")
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda", show_default=True)
@click.option("--limit", default=75.0, show_default=True, help="Seconds that one row may take.")
@click.option("--tiny", is_flag=True, help="Tiny models, to try this program itself.")
def main(names: tuple[str, ...], device: str, limit: float, tiny: bool) -> None:
    """Time the recipes and print a Markdown table, then run the GPU tests. By default, everything.

    What fails does not stop the rest, and makes the exit status 1.
    """
    try:
        pick_device(device)
    except Error as error:
        raise click.ClickException(str(error)) from error
    start, failed, timings = time.monotonic(), [], {}
    waiting = [name for name in names or ROWS if name in ROWS]
    testing = not names or "tests" in names
    hardware = nvidia_card() if device == "cuda" else "no GPU"
    click.echo(f"{hardware}, {usable_cpus()} cores, torch {torch.__version__}\n\n{HEADER}")
    with tempfile.TemporaryDirectory() as scratch:
        setup = Setup(
            scratch=scratch, device=device, threads=usable_cpus(), image_count=32, tiny=tiny
        )
        with closing(Worker(setup, limit)) as worker:
            while waiting:
                outcome = worker.measure(name := waiting.pop(0))
                click.echo(ROWS[name].line(outcome))
                if isinstance(outcome, str):
                    failed.append(name)
                else:
                    timings[name] = outcome
                if time.monotonic() - start + limit + testing * _TEST_SECONDS > _MOST_SECONDS:
                    break
    click.echo("\n".join(["", *projections(load_recipe("bitmulv", "paper").settings, timings), ""]))
    if testing and not _tests_pass():
        failed.append("tests")
    click.echo(f"That took {time.monotonic() - start:.0f} seconds.")
    if waiting:
        click.echo(f'There was no time for the rest: make gpu-check ROWS="{" ".join(waiting)}"')
    if failed:
        raise click.ClickException(f"failed: {', '.join(failed)}")


def _tests_pass() -> bool:
    try:
        return subprocess.run(_TESTS, cwd=ROOT, timeout=_TEST_SECONDS).returncode == 0
    except subprocess.TimeoutExpired:
        return False


if __name__ == "__main__":
    main()
