from pathlib import Path
from typing import Any

import click

from pipelines.commands._metrics import inputs_of, metric_options
from pipelines.commands._scoring import SPLIT, echo_scores, fail_for, images_of, language_option
from pipelines.commands._shared import PATH, column_options, device_option, echo_json, json_option


@click.command()
@click.argument("results", type=PATH)
@click.option("--captions", type=PATH, help="The references, in any format.")
@click.option("--split", type=SPLIT, help="Score only this split of the caption file.")
@language_option("en")
@metric_options
@click.option("--features", type=PATH, help="For siglip. A store of the images.")
@device_option
@click.option("--frequencies", type=PATH, help="Stored CIDEr-D frequencies, for a small set.")
@click.option("--per-image", type=PATH, help="Also write each image's scores to this JSON file.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 1_000_000, min_open=True),
    metavar="SECONDS",
    help="For each Java metric.  [default: 600, plus 1 an image]",
)
@column_options
@click.option("--results-column", metavar="NAME", help="Which column of RESULTS to score.")
@json_option
def command(
    results: Path,
    captions: Path | None,
    frequencies: Path | None,
    per_image: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Score captions, as coco-caption would.

    RESULTS is any file with one caption an image: COCO results, or the output of `caption`.
    Scores are printed times 100; in JSON they are not.
    """
    from captioner.metrics.results import write_results
    from captioner.metrics.score_files import score_results
    from extract.base.results import claim_results, replacing

    del options["device"]  # which the metric that needs it has taken
    metrics = options["metrics"]
    if options["features"] and "siglip" not in [getattr(m, "name", m) for m in metrics]:
        raise click.UsageError("--features is for siglip; add that to --metrics")
    with claim_results(per_image, inputs=[results, captions, frequencies, *inputs_of(metrics)]):
        scored = score_results(results, captions, frequencies=frequencies, **options)
        scores, record = scored.scores, scored.record
        if as_json:
            echo_json({**scores.overall, **record, "failures": scores.failures})
        else:
            click.echo(images_of(record))
            echo_scores(scores.overall, record)
        if per_image:
            with replacing(per_image) as partial:
                write_results(partial, scored.captions, scores)
    fail_for(scores.failures.values())
