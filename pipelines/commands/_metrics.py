"""`--metrics` with the further metrics, and the options that belong to each of those."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from pipelines.commands._scoring import metrics_option
from pipelines.commands._shared import PATH

_FILES = {"type": PATH, "multiple": True}
# The metric, the flag, the parameter of the metric's class, the help, and the rest for Click.
_OPTIONS: list[tuple[str, str, str, str, dict[str, Any]]] = [
    ("chair", "--instances", "instances", "COCO's instances file; repeatable.", _FILES),
    ("diversity", "--training-captions", "training_captions", "What is not novel.", _FILES),
    ("diversity", "--n-best", "n_best", "Cut the lists to this many.", {"type": click.IntRange(2)}),
    ("siglip", "--images", "images", "The images' folder.", {"type": PATH}),
    ("siglip", "--siglip-model", "model", "OWNER/NAME or a folder.", {"metavar": "NAME"}),
]


def metric_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command `metrics`, in which those that have options are objects."""

    @functools.wraps(command)
    def with_metrics(metrics: list[str], **options: Any) -> None:
        values: dict[str, dict[str, Any]] = {name: {} for name in metrics}
        for name, flag, parameter, *_ in _OPTIONS:
            if value := options.pop(parameter):
                if name not in metrics:
                    raise click.UsageError(f"{flag} is for {name}; add that to --metrics")
                values[name][parameter] = value
        command(metrics=[_build(n, values[n], options["device"]) for n in values], **options)

    for name, flag, parameter, text, rest in reversed(_OPTIONS):
        click.option(flag, parameter, help=f"For {name}. {text}", **rest)(with_metrics)
    return metrics_option(
        with_metrics,
        "Any of bleu, rouge, cider, meteor and spice (these two need Java), chair, diversity "
        "and siglip.",
    )


def inputs_of(metrics: Iterable[Any]) -> list[Path]:
    return [path for metric in metrics if not isinstance(metric, str) for path in metric.inputs]


def _build(name: str, values: dict[str, Any], device: str) -> Any:
    if name == "siglip":
        from pipelines.siglip import Siglip  # Only this one needs torch.

        return Siglip(device=device, **values)
    from captioner.metrics.scoring import FURTHER

    return FURTHER[name](**values) if name in FURTHER else name
