from typing import Any

import click

import captioner
from pipelines.commands import _scoring, _shared


@click.command("report")
@click.option(
    "--run",
    "runs",
    type=_shared.PATH,
    multiple=True,
    required=True,
    help="A run; repeat to compare others with the first.",
)
@click.option("--out", type=_shared.PATH, default="report.html", show_default=True)
@click.option("--split", type=_scoring.SPLIT, default="val", show_default=True)
@click.option(
    "--gallery",
    type=click.IntRange(min=0),
    default=200,
    show_default=True,
    help="The most images to show. Scores are of the whole split.",
)
@click.option("--images", type=_shared.PATH, help="The images' folder, if moved or imported.")
@_scoring.allow_seen_option
@_scoring.metrics_option
@_shared.set_option
@_scoring.data_options
def command(**options: Any) -> None:
    """Write one HTML file of scores, curves, captions and attention."""
    from captioner.evaluation.leakage import describe_seen

    result = captioner.write_report(**options)
    checked = [
        f"{name}: {describe_seen({'seen': seen, 'leakage': result.leakage[name]})}"
        for name, seen in result.seen.items()
    ]
    size = f"{result.path.stat().st_size / 1e6:.1f} MB"
    shown = f"{result.shown:,} of the {result.split} split's {result.images:,} images"
    _shared.show(result, *checked, f"The report is in {result.path} ({size}; it shows {shown})")
    _scoring.fail_for(result.failures)
