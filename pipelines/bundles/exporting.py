"""Backbones, encoder and decoding steps as ONNX graphs, each for one image.

Only the model's contract is used, so a model from outside exports like ours.
"""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from captioner.data.features import View
from captioner.data.packing import Packing
from captioner.decoding.ensemble import map_tensors
from captioner.evaluation.predictor import Predictor
from captioner.models.interface import CaptionModel, Decoder, StepOptions
from extract.base.errors import CaptionerError
from extract.base.formats import Json
from extract.base.progress import activity
from extract.base.settings import flatten
from extract.grid.backbone import GridNetwork
from extract.spec import ExtractorSpec
from extract.store import ViewInfo
from pipelines.bundles.int8 import round_for_export
from pipelines.captioning.bundle_manifest import graph_path

_CPU = torch.device("cpu")


@torch.no_grad()
def export_graphs(predictor: Predictor, spec: ExtractorSpec, folder: Path, int8: bool) -> Json:
    """The fields of a `Graphs`."""
    [run], [model], settings = predictor.runs, predictor.models, predictor.settings
    if regions := [view for view, info in spec.views.items() if info.kind != "grid"]:
        raise CaptionerError(f"{run.path}: reads {regions[0]}, and only grids can go to ONNX")
    if predictor.relating:
        raise CaptionerError(f"{run.path}: reads relations from a file, so it cannot go to ONNX")
    views, features = {}, {"size": torch.tensor([[640.0, 480.0]])}
    for view in model.stored_views:
        its = spec.extractors[view].open(view)[1]
        network = GridNetwork(its)
        size = network.steps.size
        pixels = torch.zeros(1, size, size, 3, dtype=torch.uint8)
        outputs = dict(zip((f"{view}.cells", f"{view}.pooled"), network(pixels), strict=False))
        if int8:
            round_for_export(its.backbone, network)
        _export(network, {"pixels": pixels}, [*outputs], graph_path(folder, "backbone", view))
        features |= outputs
        views[view] = {
            "size": size,
            "filter": network.steps.filter,
            "shape": spec.views[view].shape,
        }
    rows = min(settings.hypotheses, 8)
    encoder = _Encoder(model, spec.views, [*features], rows)
    begun = encoder.begin(*features.values())
    names = [name for parts in begun.values() for name in parts.tensors()]
    _export(encoder, features, names, graph_path(folder, "encoder"))
    ahead = bool(settings.lookahead) and any(d.predicts_ahead for d in model.directions.values())
    options = {False: StepOptions(attention=model.has_attention)}
    if ahead:
        options[True] = StepOptions(settings.lookahead, settings.normalise_lookahead)
    for direction, parts in begun.items():
        for mixes, how in options.items():
            step = _Step(model, parts, rows, how)
            path = graph_path(folder, "step", direction, ahead=mixes)
            _export(step, *step.example(), path, step.growing())
    return {
        "stage": predictor.stages[0],
        "precision": "int8" if int8 else "float32",
        "decode": flatten(settings),
        "views": views,
        "directions": [*begun],
        "rows": rows,
        "predicts_ahead": ahead,
        "attention_note": model.attention_note,
    }


class _Begun:
    """One decoder's context and first state, as named tensors."""

    def __init__(self, direction: str, decoder: Decoder, memory: Any, rows: int) -> None:
        self.direction, self.decoder, self.context = direction, decoder, decoder.prepare(memory)
        self.state = decoder.start(self.context, Packing.full(1, rows, _CPU))

    def context_tensors(self) -> dict[str, Tensor]:
        found: list[Tensor] = []
        map_tensors(lambda tensor: found.append(tensor) or tensor, self.context)  # type: ignore[func-returns-value]
        return {f"{self.direction}.context.{n}": tensor for n, tensor in enumerate(found)}

    def tensors(self) -> dict[str, Tensor]:
        state = {f"{self.direction}.state.{name}": value for name, value in self.state.items()}
        return self.context_tensors() | state


class _Encoder(nn.Module):
    def __init__(
        self, model: CaptionModel, views: dict[str, ViewInfo], names: list[str], rows: int
    ) -> None:
        super().__init__()
        self.model, self._views, self._names, self._rows = model, views, names, rows

    def begin(self, *inputs: Tensor) -> dict[str, _Begun]:
        given, features = dict(zip(self._names, inputs, strict=True)), {}
        for view in self._views:
            cells, pooled = given[f"{view}.cells"][0], given.get(f"{view}.pooled")
            packing = Packing.full(1, len(cells), _CPU)
            features[view] = View(cells, packing, "grid", pooled=pooled, image_sizes=given["size"])
        memory, decoders = self.model(features), self.model.directions.items()
        return {name: _Begun(name, decoder, memory, self._rows) for name, decoder in decoders}

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        begun = self.begin(*inputs).values()
        return [tensor.clone() for parts in begun for tensor in parts.tensors().values()]


class _Step(nn.Module):
    """Context, state and tokens to log-probabilities, the next state, and perhaps attention."""

    def __init__(self, model: CaptionModel, begun: _Begun, rows: int, options: StepOptions) -> None:
        super().__init__()
        self.model = model  # It holds what decoders share, such as the embedding.
        self._begun, self._rows, self._options = begun, rows, options
        self._context = begun.context_tensors()
        self._tokens = torch.full((rows,), model.special.start)
        # A size of 0 or 1 would be taken for a constant, so the example is a later step.
        self._states = [[*begun.state.values()]]
        for _ in range(3):
            outputs = self([*self._context.values(), *self._states[-1], self._tokens])
            self._states.append(outputs[1 : 1 + len(begun.state)])

    def example(self) -> tuple[dict[str, Tensor], list[str]]:
        """Inputs, and the outputs' names."""
        names = [*self._begun.tensors(), "tokens"]
        values = [*self._context.values(), *self._states[-2], self._tokens]
        following = [f"next.{name}" for name in names[len(self._context) : -1]]
        outputs = ["log_probs", *following, *["attention"] * self._options.attention]
        return dict(zip(names, values, strict=True)), outputs

    def growing(self) -> list[dict[int, Any]]:
        """For each input, its axes that change from step to step, as a cache's length does."""
        changing = [
            {n: torch.export.Dim.DYNAMIC for n in range(a.ndim) if a.shape[n] != b.shape[n]}
            for a, b in zip(*self._states[-2:], strict=True)
        ]
        return [*({} for _ in self._context), *changing, {}]

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        begun, given = self._begun, iter(inputs)
        context = map_tensors(lambda _: next(given), begun.context)
        state = {name: next(given) for name in begun.state}
        rows = Packing.full(1, self._rows, _CPU)
        step = begun.decoder.step(context, state, next(given), rows, self._options)
        attention: list[Any] = [step.attention] * self._options.attention
        return [step.log_probs, *(step.state[name].clone() for name in begun.state), *attention]


def _export(
    module: nn.Module,
    inputs: dict[str, Tensor],
    outputs: Sequence[str],
    path: Path,
    growing: list[dict[int, Any]] | None = None,
) -> None:
    # Copies, since the exporter takes two views of one tensor for one input.
    values = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs.values()]
    with activity(f"Writing {path.name}"), _quiet():
        try:
            program = torch.onnx.export(
                module.eval(),
                (values[0] if isinstance(module, GridNetwork) else values,),
                input_names=[*inputs],
                output_names=outputs,
                dynamic_shapes=(growing,) if growing and any(growing) else None,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            raise CaptionerError(
                f"{path.name}: this network cannot go to ONNX ({cause})"
            ) from error
        assert program is not None
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # stack traces, with this machine's paths
        program.save(path, external_data=True)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter logs every node."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
