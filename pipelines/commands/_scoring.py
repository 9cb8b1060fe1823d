"""Options and output that the commands which score captions share."""

from collections.abc import Iterable, Mapping

import click

from pipelines.commands._shared import comma_separated

SPLIT = click.Choice(["train", "val", "test"])

metrics_option = click.option(
    "--metrics",
    default="bleu,rouge,cider",
    show_default=True,
    metavar="LIST",
    callback=lambda _context, _parameter, text: comma_separated(text.lower()),
    help="Any of bleu, rouge, cider, meteor and spice. The last two need Java.",
)


def echo_scores(scores: Mapping[str, float]) -> None:
    for key, value in scores.items():
        click.echo(f"{key:<8} {value:.4f}")


def fail_for(failures: Iterable[str]) -> None:
    """After the other scores are out, end with the error of any Java metric that died."""
    if messages := list(dict.fromkeys(failures)):
        raise click.ClickException("; ".join(messages))
