"""What each speed-up gains on a CPU, by turning it off: `python -m benchmarks.speed_ups`.

One that gains under 3% is to be deleted. Winograd's method and oneDNN's products are each off on
some CPUs. A 20th round would repeat a batch, whose kernels are then compiled already.
"""

import math
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from statistics import quantiles
from typing import Any
from unittest.mock import patch

import click
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.speed import networks, ours
from benchmarks.speed.contestant import Setup, Work, timed
from captioner.decoding import ensemble
from captioner.decoding.search import Search
from captioner.models.fast import attention, dropout, linear, recurrent
from captioner.models.layers import likelihood
from extract.grid import siglip
from extract.kernels import convolution, torch_private
from pipelines.cluster.resources import usable_cpus

Off = Callable[[], AbstractContextManager[Any]]


def _plain(fast: type, *methods: str) -> Off:
    return lambda: patch.multiple(fast, **{m: getattr(fast.__bases__[0], m) for m in methods})


def _set(owner: object, name: str, value: object) -> Off:
    return lambda: patch.object(owner, name, value)


def _gelu_apart(
    rows: Tensor, packed: Tensor, bias: Tensor, gelu: str, real: Any = torch_private.linear
) -> Tensor:
    rows = real(rows, packed, bias)
    return functional.gelu(rows, approximate=gelu) if gelu else rows


def _relu_apart(*arguments: Any, real: Any = torch_private.convolution) -> Tensor:
    return convolution._finished(real(*arguments[:4], False, None), *arguments[4:])


def _unpacked(packed: Any, inputs: Tensor, relu: bool = False, added: Any = None) -> Tensor:
    return convolution._finished(nn.Conv2d.forward(packed._layer, inputs), relu, added)


_XE = partial(ours.training, stage="xe", precision="float32")
WORK: dict[str, Callable[[Setup], Work]] = {
    "xe-updown": partial(_XE, model="updown"),
    "xe-transformer": partial(_XE, model="transformer"),
    "xe-small": partial(_XE, model="lbpf", size="small", precision="bfloat16"),
    "beam-updown": partial(ours.beam_search, model="updown"),
    "beam-transformer": partial(ours.beam_search, model="transformer"),
    "siglip": partial(networks.bare_siglip, precision="bfloat16"),
    "resnet": networks.bare_network,
}
_UNFUSED = _set(
    likelihood._FromSoftmax, "apply", partial(functional.cross_entropy, reduction="none")
)
_EVERY_SENTENCE = partial(
    patch.multiple, ensemble, launch_bound=lambda _: True, _rounded_up=lambda view: view
)
# The work that each helps most, and how it is turned off.
SPEED_UPS: dict[str, tuple[str, Off]] = {
    "All of linear.py": ("xe-updown", _plain(linear.FastLinear, "forward")),
    "No padding": ("xe-updown", _plain(recurrent.FastTeacherForcing, "forward")),
    "oneDNN's products": ("xe-transformer", _set(linear, "_NARROWEST", math.inf)),
    "Dropout": ("xe-transformer", _plain(dropout.FastDropout, "forward")),
    # First on its work, so that it meets shapes that are not yet compiled.
    "Usual row counts": ("xe-small", _set(linear, "_at_a_usual_count", lambda rows: rows)),
    "The loss": ("xe-small", _UNFUSED),
    "Packed weights": (
        "beam-updown",
        _set(linear._HeldWeights, "_packed", property(lambda held: held.weight)),
    ),
    "Equal rows": ("beam-updown", _set(linear, "_SMALLEST_SHARED", math.inf)),
    "Additive attention": ("beam-updown", _plain(attention.FastAdditive, "source", "weights")),
    "No finished sentences": ("beam-updown", _EVERY_SENTENCE),
    "Whole heads": ("beam-transformer", _plain(attention.FastMultiHead, "keys_values")),
    "One product for attention": ("beam-transformer", _plain(attention.FastMultiHead, "among")),
    "Unfused attention": (
        "siglip",
        _set(siglip, "_attention", functional.scaled_dot_product_attention),
    ),
    "Packed backbone": ("siglip", _set(torch_private, "has_bfloat16", lambda: False)),
    "Fused GELU": ("siglip", _set(torch_private, "linear", _gelu_apart)),
    "Packed convolutions": ("resnet", _set(convolution._PackedForward, "__call__", _unpacked)),
    "Fused ReLU": ("resnet", _set(torch_private, "convolution", _relu_apart)),
    "Winograd's method": ("resnet", _set(convolution, "gains_by_winograd", lambda *_: False)),
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(WORK)), metavar="[WORK]...")
@click.option("--rounds", type=click.IntRange(2, 19), default=9, show_default=True)
def main(names: tuple[str, ...], rounds: int) -> None:
    click.echo("| Speed-up | On | Times as fast (quartiles) |\n|---|---|---|")
    for name in names or WORK:
        # Each work puts its own lengths on the search.
        searching = patch.object(Search, "next_log_probs", Search.next_log_probs)
        with tempfile.TemporaryDirectory() as scratch, searching:
            setup = Setup(scratch=scratch, device="cpu", threads=usable_cpus(), image_count=64)
            work = WORK[name](setup)
            for title, (on, off) in SPEED_UPS.items():
                if on == name:
                    gains = [_gain(work, off, number) for number in range(1 + rounds)]
                    low, middle, high = quantiles(gains[1:])
                    click.echo(f"| {title} | {name} | {middle:.2f} ({low:.2f}–{high:.2f}) |")


def _gain(work: Work, off: Off, number: int) -> float:
    seconds = {}
    for way in (off, nullcontext)[:: -1 if number % 2 else 1]:
        with way():
            seconds[way] = timed(work, number).seconds
    return seconds[off] / seconds[nullcontext]


if __name__ == "__main__":
    main()
