"""What each engine and precision does to captions: `python -m benchmarks.engines DATA`."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np

from benchmarks.held_out import Things, Validation
from captioner import Captioner, write_bundle
from captioner.metrics.significance import paired_test
from extract.base.memory import keep_freed_memory
from extract.kernels.torch_private import has_bfloat16

_DRAWS = 10_000


def engines(run: str, scratch: Path) -> Iterator[tuple[str, Captioner]]:
    """The first is the one that the others are compared with."""
    if not has_bfloat16():
        click.echo("Not run: bfloat16, for which this CPU has no instructions", err=True)
    for precision in ("float32", *["bfloat16"] * has_bfloat16(), "int8"):
        settings = {"precision": precision}
        yield f"torch, {precision}", Captioner.load(run, device="cpu", settings=settings)
    for precision in ("float32", "int8"):
        bundle = write_bundle(run, scratch / precision, format="onnx", int8=precision == "int8")
        yield f"ONNX, {precision} ({bundle.bytes / 1e6:.0f} MB)", Captioner.load(bundle.path)


@click.command()
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--run", default="everyday", show_default=True)
def main(data: Path, run: str) -> None:
    """On the validation splits of coco7k and objects, which are folders of DATA."""
    keep_freed_memory()
    validation, things, first = Validation(data / "coco7k"), Things(data, "val"), None
    names = [path.name for path in validation.paths]
    titles = "Same caption", "CIDEr-D", "Change (95% interval)", "Named", "CPU-seconds an image"
    click.echo(f"| Engine | {' | '.join(titles)} |\n{'|---' * (1 + len(titles))}|")
    with tempfile.TemporaryDirectory() as scratch:
        for title, captioner in engines(run, Path(scratch)):
            start = time.process_time()
            texts = np.array([found.text for found in captioner.caption_all(validation.paths)])
            seconds = (time.process_time() - start) / len(names)
            scores = validation.score(dict(zip(names, texts.tolist(), strict=True)))
            first = first or (texts, scores)
            found = paired_test(first[1], scores, samples=_DRAWS)["CIDEr"]
            cider = 100 * scores.overall["CIDEr"]
            change, low, high = (100 * value for value in (found.value, found.low, found.high))
            said = zip(things.paths, captioner.caption_all(things.paths), strict=True)
            named = things.score({path.name: its.text for path, its in said}).overall["Named"]
            click.echo(
                f"| {title} | {(texts == first[0]).mean():.1%} | {cider:.1f} | "
                f"{change:+.1f} ({low:+.1f} to {high:+.1f}) | {named:.1%} | {seconds:.2f} |"
            )


if __name__ == "__main__":
    main()
