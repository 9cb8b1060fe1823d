from pathlib import Path

import click

from extract.base.settings import comma_separated
from pipelines.commands import _shared


@click.command("download")
@click.argument("name", type=click.Choice(["coco", "flickr8k", "glove"]))
@click.option("--out", type=_shared.PATH, help="The data set's folder.  [default: data/NAME]")
@click.option(
    "--parts",
    default="",
    help="Some of captions, images and (COCO) test-images.  [default: all but test-images]",
)
@click.option("--mirror", metavar="URL", help="Take the zip files from this address instead.")
@click.option("--no-verify", is_flag=True, help="Accept archives whose checksum differs.")
@_shared.json_option
def command(name: str, out: Path | None, parts: str, mirror: str | None, no_verify: bool) -> None:
    """Fetch and unpack COCO 2014, Flickr8k or GloVe.

    COCO comes with the Karpathy split. Run again, it resumes. A zip file that you put in the
    folder is used instead of a download.
    """
    from pipelines.download import download_data_set

    folder = out or Path("data", name)
    result = download_data_set(name, folder, comma_separated(parts), mirror, not no_verify)
    _shared.show(result, *result.added, *(f"{path} (already there)" for path in result.present))
