from pathlib import Path
from typing import Any

import click

from pipelines.commands._scoring import SPLIT, language_option
from pipelines.commands._shared import PATH, column_options, echo_json, json_option, printable


@click.command()
@click.argument("captions", type=PATH)
@click.option("--out", type=PATH, required=True, help="The JSON file to write.")
@click.option("--split", type=SPLIT, help="Count only this split.  [default: every image]")
@column_options
@language_option("en")
@json_option
def command(captions: Path, out: Path, as_json: bool, **options: Any) -> None:
    """Store a caption file's CIDEr-D frequencies, for `score --frequencies`."""
    from captioner.metrics.frequencies import write_frequencies
    from captioner.text.languages import language_record

    images = write_frequencies(captions, out, **options)
    if as_json:
        language = language_record(options["language"])
        echo_json({"out": out, "split": options["split"], "images": images, **language})
    else:
        click.echo(f"Wrote the frequencies of {images:,} images to {printable(out)}")
