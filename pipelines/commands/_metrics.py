"""`--metrics` with the further metrics, and the options that belong to each of those."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from pipelines.commands._scoring import metrics_option
from pipelines.commands._shared import PATH

# For each metric, its options: the parameter of its class, the flag, and the rest for Click.
_FILES = {"type": PATH, "multiple": True}
_OPTIONS: dict[str, list[tuple[str, str, dict[str, Any]]]] = {
    "chair": [
        ("instances", "--instances", _FILES | {"help": "COCO's instances file; repeatable."})
    ],
    "diversity": [
        ("training_captions", "--training-captions", _FILES | {"help": "What is not novel."}),
        ("n_best", "--n-best", {"type": click.IntRange(2), "help": "Cut the lists to this many."}),
    ],
    "siglip": [
        ("images", "--images", {"type": PATH, "help": "The images' folder."}),
        ("model", "--siglip-model", {"metavar": "NAME", "help": "OWNER/NAME or a folder."}),
    ],
}


def metric_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command `metrics`, in which those that have options are objects."""

    @functools.wraps(command)
    def with_metrics(metrics: list[str], **options: Any) -> None:
        built = {}
        for name, own in _OPTIONS.items():
            values = {parameter: options.pop(parameter) for parameter, _, _ in own}
            if name in metrics:
                built[name] = _build(name, values, options["device"])
            elif given := [flag for parameter, flag, _ in own if values[parameter]]:
                raise click.UsageError(f"{given[0]} is for {name}; add that to --metrics")
        command(metrics=[built.get(name, name) for name in dict.fromkeys(metrics)], **options)

    for name, own in reversed(_OPTIONS.items()):
        for parameter, flag, rest in reversed(own):
            described = rest | {"help": f"For {name}. {rest['help']}"}
            click.option(flag, parameter, **described)(with_metrics)
    return metrics_option(
        with_metrics,
        "Any of bleu, rouge, cider, meteor and spice (these two need Java), chair, diversity "
        "and siglip.",
    )


def inputs_of(metrics: Iterable[Any]) -> list[Path]:
    return [path for metric in metrics if not isinstance(metric, str) for path in metric.inputs]


def _build(name: str, values: dict[str, Any], device: str) -> Any:
    if name == "siglip":
        from pipelines.siglip.agreement import Siglip  # Only this one needs torch.

        return Siglip(device=device, **values)
    from captioner.metrics import Chair, Diversity

    return {"chair": Chair, "diversity": Diversity}[name](**values)
