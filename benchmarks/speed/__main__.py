import platform
import re
import tempfile
from pathlib import Path

import click
import torch

from benchmarks.speed.comparison import HEADER, measure, table_lines
from benchmarks.speed.contestant import Setup
from benchmarks.speed.rows import ROWS
from captioner.devices import autocast_dtype
from pipelines.cluster.resources import usable_cpus

_FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(ROWS)), metavar="[ROW]...")
@click.option("--peer", type=_FOLDER, help="A checkout of ImageCaptioning.pytorch.")
@click.option("--against", type=_FOLDER, help="Another checkout of captioner, in place of peers.")
@click.option("--scoring", type=_FOLDER, help="Holds COCO's references.json and a results.json.")
@click.option("--images", type=_FOLDER, help="JPEGs.  [default: made up]")
@click.option("--image-count", type=click.IntRange(1), default=1000, show_default=True)
@click.option("--detectron2-python", type=click.Path(exists=True), help="One that has detectron2.")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), help="[default: a GPU, if any]")
@click.option("--rounds", type=click.IntRange(1), default=5, help="[default: 5; 2 if long]")
@click.option("--tiny", is_flag=True, help="Tiny models, to try the benchmark itself.")
def main(
    names: tuple[str, ...],
    against: str | None,
    device: str | None,
    rounds: int,
    image_count: int,
    tiny: bool,
    **paths: str | None,
) -> None:
    """Time captioner beside its peers, and print a Markdown table. By default, every row that the
    options allow; the others are named."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise click.UsageError("--device cuda: torch sees no GPU")
    given = {name: str(Path(path).absolute()) for name, path in paths.items() if path}
    chosen, has_bfloat16 = [], autocast_dtype(torch.device(device), "auto") == torch.bfloat16
    for name in names or ROWS:
        row = ROWS[name].against(Path(against)) if against else ROWS[name]
        lacking = [need for need in row.needs if need not in given]
        wants = ", ".join("--" + n.replace("_", "-") for n in lacking)
        if row.sides[0].options.get("precision") == "bfloat16" and not has_bfloat16:
            lacking, wants = ["bfloat16"], "hardware for bfloat16"
        if lacking and names:
            raise click.UsageError(f"{name} needs {wants}")
        if lacking:
            click.echo(f"Not run: {name}, which needs {wants}", err=True)
        else:
            chosen.append(row)
    click.echo(f"{_hardware(device)}, {usable_cpus()} threads, torch {torch.__version__}\n")
    click.echo(HEADER)
    with tempfile.TemporaryDirectory() as scratch:
        setup = Setup(
            scratch=scratch,
            device=device,
            threads=usable_cpus(),
            image_count=image_count,
            tiny=tiny,
            **given,
        )
        for row in chosen:
            try:
                click.echo("\n".join(table_lines(row, measure(row, setup, rounds))))
            except (ChildProcessError, ValueError) as error:
                raise click.ClickException(str(error)) from error


def _hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return names[0] if names else platform.machine()


if __name__ == "__main__":
    main()
