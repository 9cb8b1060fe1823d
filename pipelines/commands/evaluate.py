from pathlib import Path
from typing import Any

import click

from pipelines.commands import _scoring, _shared
from pipelines.commands._scoring import inputs_of, metric_options


@click.command("evaluate")
@_shared.runs_option
@_shared.prompt_option
@click.option("--split", type=_scoring.SPLIT, default="val", show_default=True)
@_scoring.allow_seen_option
@metric_options
@click.option("--out", type=_shared.PATH, help="The COCO results file.  [default: in RUN/results]")
@click.option("--per-image", type=_shared.PATH, help="Also write each image's scores here.")
@_shared.set_option
@_scoring.data_options
def command(runs: list[Path], out: Path | None, per_image: Path | None, **options: Any) -> None:
    """Caption a split, score it, and write COCO results.

    --run may be an ONNX bundle or hf:NAME, which read the store's pictures. Scores are printed
    times 100; in JSON they are not.
    """
    from captioner.evaluation.leakage import describe_seen
    from captioner.evaluation.loading import files_named
    from captioner.evaluation.saving import claim_evaluation
    from pipelines.scoring.evaluation import open_evaluator

    evaluator = open_evaluator(runs, **options)
    inputs = [*files_named(options), *inputs_of(options["metrics"])]
    with claim_evaluation(evaluator.record(), out, per_image, inputs) as save:
        result = evaluator.evaluate()
        scores, record = result.scores, result.record
        if not _shared.wants_json():
            weights = f"{' + '.join(record['stages']) or 'pretrained'} weights"
            click.echo(f"{_scoring.images_of(record)}, {weights}; {describe_seen(record)}")
            _scoring.echo_scores(scores.overall, record)
        out = save(result)
    if _shared.wants_json():
        _shared.echo_json({**scores.overall, **record, "failures": scores.failures, "results": out})
    else:
        click.echo(f"Results are in {_shared.printable(out)}", err=True)
    _scoring.fail_for(scores.failures.values())
