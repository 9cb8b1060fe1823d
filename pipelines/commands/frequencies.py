from typing import Any

import click

import captioner
from pipelines.commands._scoring import SPLIT, language_option
from pipelines.commands._shared import PATH, column_options, json_option, show


@click.command()
@click.argument("captions", type=PATH)
@click.option("--out", type=PATH, required=True, help="The JSON file to write.")
@click.option("--split", type=SPLIT, help="Count only this split.  [default: every image]")
@column_options
@language_option("en")
@json_option
def command(**options: Any) -> None:
    """Store a caption file's CIDEr-D frequencies, for `score --frequencies`."""
    from captioner.text.languages import language_record

    images, out = captioner.write_frequencies(**options), options["out"]
    result = {"out": out, "split": options["split"], "images": images}
    said = f"Wrote the frequencies of {images:,} images to {out}"
    show(result | language_record(options["language"]), said)
