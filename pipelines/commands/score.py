from pathlib import Path
from typing import Any

import click

import captioner
from pipelines.commands import _shared
from pipelines.commands._scoring import (
    SPLIT,
    echo_scores,
    fail_for,
    images_of,
    inputs_of,
    language_option,
    metric_options,
)
from pipelines.commands._shared import PATH


@click.command()
@click.argument("results", type=PATH)
@click.option("--captions", type=PATH, help="The references, in any format.")
@click.option("--split", type=SPLIT, help="Score only this split of the caption file.")
@language_option("en")
@metric_options
@click.option("--features", type=PATH, help="For siglip or clip. A store of the images.")
@_shared.device_option
@click.option("--frequencies", type=PATH, help="Stored CIDEr-D frequencies, for a small set.")
@click.option("--per-image", type=PATH, help="Also write each image's scores to this JSON file.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 1_000_000, min_open=True),
    metavar="SECONDS",
    help="For each Java metric.  [default: 600, plus 1 an image]",
)
@_shared.column_options
@click.option("--results-column", metavar="NAME", help="Which column of RESULTS to score.")
@_shared.json_option
def command(per_image: Path | None, **options: Any) -> None:
    """Score captions, as coco-caption would.

    RESULTS is any file with one caption an image: COCO results, or the output of `caption`.
    Scores are printed times 100; in JSON they are not.
    """
    from captioner.metrics.results import write_results
    from captioner.metrics.scoring import READ_PIXELS
    from extract.base.outputs import claim_results, replacing

    del options["device"]  # which the metric that needs it has taken
    metrics = options["metrics"]
    if options["features"] and not any(getattr(m, "name", m) in READ_PIXELS for m in metrics):
        raise click.UsageError("--features is for siglip or clip; add that to --metrics")
    files = [options[name] for name in ("results", "captions", "frequencies")]
    with claim_results(per_image, inputs=[*files, *inputs_of(metrics)]):
        scored = captioner.score_results(**options)
        scores, record = scored.scores, scored.record
        if _shared.wants_json():
            _shared.echo_json({**scores.overall, **record, "failures": scores.failures})
        else:
            click.echo(images_of(record))
            echo_scores(scores.overall, record)
        if per_image:
            with replacing(per_image) as partial:
                write_results(partial, scored.captions, scores)
    fail_for(scores.failures.values())
