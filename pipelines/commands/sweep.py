from pathlib import Path
from typing import Any

import click

from pipelines.commands import _shared
from pipelines.commands._scoring import data_options, images_of, points

LOOKAHEADS = "decode.lookahead=0,0.1,0.3,0.5,0.7,1"


@click.command("sweep")
@click.argument("choices", nargs=-1, metavar="[KEY=VALUE,VALUE...]...")
@click.option("--run", type=_shared.PATH, required=True)
@click.option("--save", is_flag=True, help="Make the best the default for these weights.")
@data_options
def command(choices: tuple[str, ...], run: Path, as_json: bool, **options: Any) -> None:
    """Try decoding settings on the validation split.

    Without arguments it sweeps Predict Forward's λ: decode.lookahead=0,0.1,0.3,0.5,0.7,1.
    Scores are printed times 100; in JSON they are not.
    """
    from captioner.evaluation.leakage import describe_seen
    from captioner.evaluation.tuning import sweep
    from extract.base.settings import parse_assignments

    lists = parse_assignments(choices or [LOOKAHEADS])
    values = {key: _shared.comma_separated(text) for key, text in lists.items()}
    results = sweep(run, values, **options)
    if as_json:
        rows = [{"settings": c, **found.scores.overall, **found.record} for c, found in results]
        _shared.echo_json(rows)
        return
    record = results[0][1].record
    click.echo(f"{images_of(record)}; {describe_seen(record)}")
    for changes, found in results:
        scores = found.scores.overall
        click.echo(
            f"CIDEr {points(scores['CIDEr']):>5}  Bleu_4 {points(scores['Bleu_4']):>5}  "
            f"words {found.record['words']:4.1f}  "
            + " ".join(f"decode.{key}={value}" for key, value in changes.items())
        )
