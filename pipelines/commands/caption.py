import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import captioner
from extract.base.progress import aside
from extract.base.safe_text import terminal_text
from pipelines.commands import _shared

_FOR_A_JOB = ("workers", "address", "gpus_per_worker", "overwrite", "discard")


@click.command("caption")
@click.argument("paths", nargs=-1, required=True, type=_shared.PATH)
@_shared.optional_runs_option
@_shared.prompt_option
@_shared.model_file_option
@_shared.names_options
@click.option("--prefix", help="Paste this before each caption, such as a trigger word.")
@click.option("--suffix", help="Paste this after each caption.")
@click.option("--start-with", help="An opening that the model continues.")
@click.option("--require", multiple=True, help="Words or phrases that every caption has.")
@click.option("--ban", multiple=True, help="Words or phrases that no caption has.")
@click.option("--out", type=_shared.PATH, help="Write this file. Run again, it resumes.")
@click.option("--sidecar", is_flag=True, help="Write a .txt beside each image that has none.")
@click.option("--xmp", is_flag=True, help="Write it as alt text, in each image's XMP sidecar.")
@click.option(
    "--overwrite", is_flag=True, help="Replace our captions from another model or other settings."
)
@click.option(
    "--discard",
    type=click.Choice(["corrections", "other-rows", "sidecars"]),
    multiple=True,
    help="Give up your corrections in --out, its rows of images not named, or your own sidecars.",
)
@click.option(
    "--format",
    type=click.Choice(["text", "jsonl", "json", "csv", "coco"]),
    help="[default: that of --out's suffix, or text]",
)
@click.option("--n-best", type=click.IntRange(min=1), default=1, help="Captions for each image.")
@click.option(
    "--min-confidence",
    type=click.FloatRange(0, 1),
    help="Flag captions under this, for a person to check.  [default: the run's own]",
)
@click.option(
    "--attention",
    "figures",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Also draw, as a PNG for each image, the decoder's attention for each word.",
)
@click.option("--font", type=_shared.PATH, help="A font for those figures' words.")
@_shared.stage_option
@_shared.preset_option
@_shared.relations_option
@_shared.set_option
@click.option("--seed", type=click.IntRange(0, 2**63), default=0, help="For decode.method=sample.")
@click.option(
    "--workers", type=int, help="Ray workers.  [default: one a GPU, or none if under two]"
)
@_shared.device_option
@_shared.cluster_options
@_shared.json_option
def command(paths: tuple[Path, ...], runs: tuple[Path, ...], **options: Any) -> None:
    """Caption images: files, folders, WebDataset tars, Parquet, or a store.

    With - as a path, it reads a list of them from standard input.
    """
    out, is_job = options["out"], options["out"] or options["sidecar"] or options["xmp"]
    if options["font"] and not options["figures"]:
        raise click.UsageError("--font is for the figures of --attention")
    if not is_job:
        if misplaced := [name for name in _FOR_A_JOB if options[name]]:
            raise click.UsageError(f"--{misplaced[0].replace('_', '-')} needs --out or --sidecar")
        options["format"] = "json" if _shared.wants_json() else options["format"]
    given = [path for named in paths for path in _expanded(named)]
    result = captioner.caption_images(given, run=runs or None, echo=_echo, **options)
    if options["min_confidence"] is not None or result.flagged:
        done = result.captioned + result.unchanged
        click.echo(f"{result.flagged} of {done} caption(s) need review", err=True)
    if options["figures"] and result.captioned:
        click.echo(f"The figures are in {_shared.printable(options['figures'])}", err=True)
    if is_job:
        _shared.show(result, f"{out}: {_counts(result)}" if out else _counts(result))
    else:
        _shared.exit_if_skipped(result.skipped)


def _counts(result: "captioner.CaptioningResult") -> str:
    from pipelines.captioning.batch.items import KINDS

    counts = f"{result.captioned} captioned, {result.unchanged} unchanged"
    counts += f", {len(result.skipped)} skipped"
    for verb, found in (("kept", result.kept), ("discarded", result.discarded)):
        counts += "".join(f"; {verb} {count} {KINDS[kind]}" for kind, count in found.items())
    return counts


def _expanded(path: Path) -> Iterator[Path]:
    """Names on standard input end in a line break, or in the NUL of `find -print0`."""
    if str(path) != "-" or path.exists():
        yield path
        return
    listed = sys.stdin.buffer.read().removeprefix(b"\xef\xbb\xbf")
    if b"\0" in listed:
        lines = listed.split(b"\0")
    else:  # Spaces around a line are stray, unless a file has that very name.
        lines = [line if os.path.lexists(line) else line.strip() for line in listed.splitlines()]
    if not (names := [line for line in lines if line.strip()]):
        raise click.UsageError("standard input lists no files")
    yield from (Path(os.fsdecode(name)) for name in names)


def _echo(text: str) -> None:
    with aside():
        click.echo(terminal_text(text), nl=False)
