"""Backbones, encoder and decoding steps as ONNX graphs, each for one image.

Only the model's contract is used, so a model from outside exports like ours.
"""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.onnx.ops import symbolic

from captioner.data.features import View
from captioner.data.packing import Packing
from captioner.decoding.ensemble import map_tensors
from captioner.evaluation.predictor import Predictor
from captioner.models.interface import CaptionModel, StepOptions
from captioner.text.vocabulary import Direction
from extract.base.errors import CaptionerError
from extract.base.formats import Json
from extract.base.progress import activity
from extract.base.settings import flatten
from extract.grid import GridNetwork
from extract.kernels.linear import check_int8, int8_layers, rounded_weight, turned
from extract.spec import ExtractorSpec
from pipelines.captioning.bundle_manifest import graph_path

Tensors = dict[str, Tensor]  # a graph's inputs or outputs

_CPU = torch.device("cpu")
_WEIGHT_LIMIT = 63  # A bundle may meet a CPU without VNNI, where larger weights overflow.


@torch.no_grad()
def export_graphs(predictor: Predictor, spec: ExtractorSpec, folder: Path, int8: bool) -> Json:
    """The fields of a `Graphs`."""
    [run], [model], settings = predictor.runs, predictor.models, predictor.settings
    if regions := [view for view, info in spec.views.items() if info.kind != "grid"]:
        raise CaptionerError(f"{run.path}: reads {regions[0]}, and only grids can go to ONNX")
    if run.pretrained:
        raise CaptionerError(f"{run.path}: its language model cannot go to ONNX; drop --format")
    if predictor.relating:
        raise CaptionerError(f"{run.path}: reads relations from a file, so it cannot go to ONNX")
    views, features = {}, {"size": torch.tensor([[640.0, 480.0]])}
    for view in model.stored_views:
        its = spec.extractors[view].open(view)[1]
        network = GridNetwork(its)
        size, resampling = network.steps.size, network.steps.filter
        views[view] = {"size": size, "filter": resampling, "shape": spec.views[view].shape}
        pixels = {"pixels": torch.zeros(1, size, size, 3, dtype=torch.uint8)}
        backbone = _Graph(network, partial(_extract, network, view), pixels)
        if int8:
            check_int8(its.backbone, network)
            for layer in int8_layers(network):  # Each stays, as some networks read its attributes.
                layer.rounded = rounded = _Int8Linear(layer)
                layer.forward = rounded.forward  # type: ignore[method-assign]
        backbone.export(graph_path(folder, "backbone", view))
        features |= backbone.outputs
    rows = Packing.full(1, count := min(settings.hypotheses, 8), _CPU)
    encoder = _Graph(model, partial(_encode, model, rows), features)
    encoder.export(graph_path(folder, "encoder"))
    ahead = bool(settings.lookahead) and any(d.predicts_ahead for d in model.directions.values())
    options = {False: StepOptions(attention=model.has_attention)}
    if ahead:
        options[True] = StepOptions(settings.lookahead, settings.normalise_lookahead)
    for direction, context in _contexts(model, features).items():
        first = {name: x for name, x in encoder.outputs.items() if name.startswith(direction)}
        first["tokens"] = torch.full((count,), model.special.start)
        for mixes, how in options.items():
            step, inputs = partial(_step, model, direction, context, rows, how), first
            for _ in range(3):  # A size of 0 or 1 would be taken for a constant, so a later step.
                inputs = (graph := _Graph(model, step, inputs)).next_inputs()
            graph.export(graph_path(folder, "step", direction, ahead=mixes))
    return {
        "stage": predictor.stages[0],
        "precision": "int8" if int8 else "float32",
        "decode": flatten(settings),
        "views": views,
        "directions": [*model.directions],
        "rows": count,
        "predicts_ahead": ahead,
        "attention_note": model.attention_note,
        "review_below": run.review_below(predictor.stages[0]),
    }


def _extract(network: GridNetwork, view: str, given: Tensors) -> Tensors:
    return dict(zip((f"{view}.cells", f"{view}.pooled"), network(given["pixels"]), strict=False))


def _features(model: CaptionModel, given: Tensors) -> dict[str, View]:
    features = {}
    for view in model.stored_views:
        cells, pooled = given[f"{view}.cells"][0], given.get(f"{view}.pooled")
        packing = Packing.full(1, len(cells), _CPU)
        features[view] = View(cells, packing, "grid", pooled=pooled, image_sizes=given["size"])
    return features


def _contexts(model: CaptionModel, given: Tensors) -> dict[Direction, Any]:
    memory = model(_features(model, given))
    return {direction: decoder.prepare(memory) for direction, decoder in model.directions.items()}


def _encode(model: CaptionModel, rows: Packing, given: Tensors) -> Tensors:
    """Features to each decoder's context and first state, and any best names."""
    found: Tensors = {}
    if model.namer:
        places, scores, _ = model.namer.rank(_features(model, given))
        found = {"names": places[0], "scores": scores[0]}
    for direction, context in _contexts(model, given).items():
        found |= {f"{direction}.context.{n}": x for n, x in enumerate(_tensors_in(context))}
        state = model.directions[direction].start(context, rows)
        found |= {f"{direction}.state.{name}": tensor for name, tensor in state.items()}
    return found


def _tensors_in(context: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(lambda tensor: found.append(tensor) or tensor, context)  # type: ignore[func-returns-value]
    return found


def _step(
    model: CaptionModel, way: Direction, like: Any, rows: Packing, how: StepOptions, given: Tensors
) -> Tensors:
    """Context, state and tokens to log-probabilities, the next state, and perhaps attention."""
    tensors, prefix = iter(given.values()), f"{way}.state."
    context = map_tensors(lambda _: next(tensors), like)
    state = {name.removeprefix(prefix): x for name, x in given.items() if name.startswith(prefix)}
    step = model.directions[way].step(context, state, given["tokens"], rows, how)
    found = {"log_probs": step.log_probs} | {f"next.{prefix}{n}": step.state[n] for n in state}
    return found | {"attention": cast(Tensor, step.attention)} if how.attention else found


class _Graph(nn.Module):
    """A function of named tensors, with the network whose weights it uses, and an example."""

    def __init__(self, owner: nn.Module, function: Callable[[Tensors], Tensors], inputs: Tensors):
        super().__init__()
        self.owner, self._function = owner, function
        self._inputs, self.outputs = inputs, function(inputs)

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        outputs = self._function(dict(zip(self._inputs, inputs, strict=True)))
        return [tensor.clone() for tensor in outputs.values()]

    def next_inputs(self) -> Tensors:
        return {name: self.outputs.get(f"next.{name}", x) for name, x in self._inputs.items()}

    def export(self, path: Path) -> None:
        # Copies, since the exporter takes two views of one tensor for one input.
        values = [x.clone(memory_format=torch.contiguous_format) for x in self._inputs.values()]
        growing = [  # each input's axes that change from step to step, as a cache's length does
            {n: torch.export.Dim.DYNAMIC for n in range(a.ndim) if a.shape[n] != b.shape[n]}
            for a, b in zip(values, self.next_inputs().values(), strict=True)
        ]
        with activity(f"Writing {path.name}"), _quiet():
            try:
                program = torch.onnx.export(
                    self.eval(),
                    (values,),
                    input_names=[*self._inputs],
                    output_names=[*self.outputs],
                    dynamic_shapes=(growing,) if any(growing) else None,
                    verbose=False,
                )
            except torch.onnx.OnnxExporterError as error:
                cause = str(error.__cause__ or error).strip().splitlines()[0]
                raise CaptionerError(f"{path.name}: cannot go to ONNX ({cause})") from error
            assert program is not None
            for node in program.model.graph.all_nodes():
                node.metadata_props.clear()  # stack traces, with this machine's paths
            program.save(path, external_data=True)


class _Int8Linear(nn.Module):
    """The int8 layer of `extract.kernels` in ONNX's operators, to export but not to run."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        whole, scales = rounded_weight(layer, _WEIGHT_LIMIT)
        self.whole, self.scales = nn.Buffer(whole.T.contiguous()), nn.Buffer(scales)
        self.bias = layer.bias

    def forward(self, input: Tensor) -> Tensor:
        rows, scales = turned(input.flatten(0, -2))
        zero = torch.tensor(128, dtype=torch.uint8)
        whole = symbolic(
            "QuantizeLinear",
            (rows, scales[:, 0], zero.expand(len(rows))),
            {"axis": 0},
            dtype=torch.uint8,
            shape=rows.shape,
        )
        product = symbolic(
            "com.microsoft::MatMulIntegerToFloat",
            (whole, self.whole, torch.ones(()), self.scales, zero),
            dtype=torch.float32,
            shape=(len(rows), len(self.scales)),
            version=1,
        )
        product = (product * scales).unflatten(0, input.shape[:-1])
        return product if self.bias is None else product + self.bias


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
