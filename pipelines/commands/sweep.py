from typing import Any

import click

import captioner
from extract.base.settings import comma_separated, parse_assignments
from pipelines.commands import _shared
from pipelines.commands._scoring import data_options, images_of, points

LOOKAHEADS = "decode.lookahead=0,0.1,0.3,0.5,0.7,1"


@click.command("sweep")
@click.argument("choices", nargs=-1, metavar="[KEY=VALUE,VALUE...]...")
@click.option("--run", type=_shared.PATH, required=True)
@click.option("--save", is_flag=True, help="Make the best the default for these weights.")
@data_options
def command(choices: tuple[str, ...], **options: Any) -> None:
    """Try decoding settings on the validation split.

    Without arguments it sweeps Predict Forward's λ: decode.lookahead=0,0.1,0.3,0.5,0.7,1.
    Scores are printed times 100; in JSON they are not.
    """
    from captioner.evaluation.leakage import describe_seen

    lists = parse_assignments(choices or [LOOKAHEADS])
    values = {key: comma_separated(text) for key, text in lists.items()}
    results = captioner.sweep(values=values, **options)
    rows = [{"settings": c, **found.scores.overall, **found.record} for c, found in results]
    lines = [
        f"CIDEr {points(row['CIDEr']):>5}  Bleu_4 {points(row['Bleu_4']):>5}  "
        f"words {row['words']:4.1f}  " + " ".join(f"decode.{k}={v}" for k, v in changes.items())
        for row, (changes, _) in zip(rows, results, strict=True)
    ]
    _shared.show(rows, f"{images_of(rows[0])}; {describe_seen(rows[0])}", *lines)
