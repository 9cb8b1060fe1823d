"""Options and output that the commands which score captions share."""

import functools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import click

from extract.base.plugins import names_a_file
from extract.base.settings import comma_separated
from pipelines.commands import _shared

SPLIT = click.Choice(["train", "val", "test"])

_SUMMARY = {
    "chair_objects": "CHAIR checked {chair_mentions:,} mentions against the {chair_objects}",
    "labels": "Named is {named_by_label:.1%} as a mean over the {label_count:,} labels, "
    "and would be {named_by_chance:.1%} by chance",
    "siglip_model": "SigLIP is {siglip_model}; {siglip_stored:,} image vectors were in the store",
    "clip_model": "Agreement is judged by {clip_model}",
    "vocabulary": "Vocabulary      {vocabulary:,}",
    "distinct": "Distinct        {distinct:.1%}",
    "novel": "Novel           {novel:.1%}",
    "div_1": "Div-1           {div_1:.1%} in lists of {n_best:.3g} captions",
    "div_2": "Div-2           {div_2:.1%}",
    "self_bleu": "Self-BLEU       {self_bleu:.1%}",
}
_LENGTHS = {
    "words": "Mean length     {words:.1f}",
    "bad_endings": "Broken endings  {bad_endings:.1%}",
}

allow_seen_option = click.option(
    "--allow-seen",
    is_flag=True,
    help="Score a test split even if the run trained or validated on some of its images.",
)
_FILES = {"type": _shared.PATH, "multiple": True}
# The metric, the flag, the parameter of the metric's class, the help, and the rest for Click.
_OPTIONS: list[tuple[str, str, str, str, dict[str, Any]]] = [
    ("chair", "--instances", "instances", "COCO's instances file; repeatable.", _FILES),
    ("diversity", "--training-captions", "training_captions", "What is not novel.", _FILES),
    ("diversity", "--n-best", "n_best", "Cut the lists to this many.", {"type": click.IntRange(2)}),
    ("naming", "--labels", "labels", "A table with image and label.", {"type": _shared.PATH}),
    ("siglip or clip", "--images", "images", "The images' folder.", {"type": _shared.PATH}),
    ("siglip", "--siglip-model", "model", "OWNER/NAME or a folder.", {"metavar": "NAME"}),
    ("clip", "--clip-model", "model", "Any CLIP or SigLIP.", {"metavar": "NAME"}),
]


def language_option(default: str | None = None) -> Callable[[Any], Any]:
    return click.option(
        "--language",
        default=default,
        metavar="CODE",
        help="The captions' language, such as de or zh, or a tokenizer: ptb, unicode, characters "
        f"or icu.  [default: {default or 'that of the run'}]",
    )


def data_options(command: Callable[..., None]) -> Callable[..., None]:
    """Those of `DataOptions` but for `settings`, and --json."""
    data: list[Any] = [_shared.features_option, _shared.captions_option, _shared.column_options]
    data += [language_option(), _shared.stage_option, _shared.model_file_option]
    data += [_shared.names_options, _shared.relations_option]
    data += [_shared.device_option, _shared.json_option]
    for option in reversed(data):
        command = option(command)
    return command


def metrics_option(
    command: Callable[..., None],
    choices: str = "Any of bleu, rouge, cider, meteor and spice. The last two need Java.",
) -> Callable[..., None]:
    return click.option(
        "--metrics",
        default="bleu,rouge,cider",
        show_default=True,
        metavar="LIST",
        callback=lambda _context, _parameter, text: comma_separated(
            name if names_a_file(name) else name.lower() for name in comma_separated(text)
        ),
        help=choices,
    )(command)


def points(score: float, sign: str = "") -> str:
    """People read scores as papers print them, times 100. JSON keeps coco-caption's scale."""
    return f"{100 * score:{sign}.1f}"


def images_of(record: Mapping[str, Any]) -> str:
    where = f" of the {record['split']} split" if record["split"] else ""
    if record["tokenizer"] != "ptb":
        where += f" (language {record['language']}, {record['tokenizer']} tokenizer)"
    return f"{record['images']:,} images{where}"


def echo_scores(scores: Mapping[str, float], record: Mapping[str, Any]) -> None:
    for key, value in scores.items():
        click.echo(f"{key:<{max(8, *map(len, scores))}} {points(value):>5}")
    for line in summary_lines(record):
        click.echo(line)


def summary_lines(record: Mapping[str, Any]) -> list[str]:
    """What the further metrics found besides their scores, and what they were taken against."""
    lines = [text.format_map(record) for key, text in _SUMMARY.items() if key in record]
    if "vocabulary" in record:
        lines += [text.format_map(record) for key, text in _LENGTHS.items() if key in record]
    return [*map(_shared.printable, lines)]


def fail_for(failures: Iterable[str]) -> None:
    """After the other scores are out, end with the error of any Java metric that died."""
    if messages := list(dict.fromkeys(failures)):
        raise click.ClickException("; ".join(messages))


def metric_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command `metrics`, in which those that have options are objects."""

    @functools.wraps(command)
    def with_metrics(metrics: list[str], **options: Any) -> None:
        from pipelines.siglip.by_name import build_metrics

        source = click.get_current_context().get_parameter_source("metrics")
        if options["labels"] and source is click.core.ParameterSource.DEFAULT:
            metrics = [*metrics, "naming"] if options["captions"] else ["naming"]
        values: dict[str, dict[str, Any]] = {name: {} for name in metrics}
        for name, flag, parameter, *_ in _OPTIONS:
            if value := options.pop(flag[2:].replace("-", "_")):
                if not (takers := values.keys() & name.split(" or ")):
                    raise click.UsageError(f"{flag} is for {name}; add that to --metrics")
                for taker in takers:
                    values[taker][parameter] = value
        command(metrics=build_metrics(values, options["device"]), **options)

    for name, flag, _, text, rest in reversed(_OPTIONS):
        click.option(flag, help=f"For {name}. {text}", **rest)(with_metrics)
    return metrics_option(
        with_metrics,
        "Any of bleu, rouge, cider, meteor and spice (these two need Java), chair, diversity, "
        "naming (the default with --labels), siglip, clip, and your own FILE.py.",
    )


def inputs_of(metrics: Iterable[Any]) -> list[Path]:
    return [path for metric in metrics if not isinstance(metric, str) for path in metric.inputs]
