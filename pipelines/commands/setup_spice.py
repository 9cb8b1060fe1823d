from pathlib import Path

import click

from pipelines.commands._shared import PATH, json_option, show


@click.command()
@click.option("--archive", type=PATH, help="stanford-corenlp-full-2015-12-09.zip, if you have it.")
@json_option
def command(archive: Path | None) -> None:
    """Check Java and fetch Stanford CoreNLP 3.6, which SPICE needs."""
    from captioner.metrics import spice

    java, *_ = spice.spice_command(needs_corenlp=False)
    folder = spice.corenlp_folder()
    if archive or not spice.has_corenlp():
        spice.install_corenlp(archive)
    said = f"SPICE is set up, with {java} and the jars in {folder}"
    show({"java": java, "corenlp": folder}, said)
