"""GCN-LSTM: a graph convolution over the regions, and then Up-Down.

Yao et al., "Exploring Visual Relationship for Image Captioning", ECCV 2018.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from captioner.data.features import Features, View
from captioner.data.packing import Vectors
from captioner.models import CaptionModel, ModelSettings, Sizes
from captioner.models.interface import Count
from captioner.models.layers import Dropout, Linear
from captioner.models.layers.attention import AdditiveAttention
from captioner.models.layers.embedding import WordScores, rectified_embedding
from captioner.models.layers.features import projection
from captioner.models.layers.recurrent_decoder import TopDownDecoder, TopDownMemory
from extract.base.errors import CaptionerError, SettingsError

SPATIAL_LABELS = 11
_CELL = 32  # pixels; the side of the box that stands for a grid's cell


@dataclass(frozen=True, kw_only=True)
class Settings(ModelSettings):
    width: Count = 1024
    attention_width: Count = 512  # of additive attention's hidden layer
    # its edges come from the boxes, or from --relations
    graph: Literal["spatial", "semantic"] = "spatial"
    predicates: Count = 20  # of the semantic graph
    project: bool = False  # the features to the width, before anything else
    mean_messages: bool = False  # divide a region's messages by their number

    @property
    def predicate_count(self) -> int:
        return self.predicates if self.graph == "semantic" else 0


class Model(CaptionModel):
    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        view = sizes.views[self.views[0]]
        width, dropout, features = settings.width, settings.dropout, view.width
        self._semantic, self._grid = settings.graph == "semantic", view.shape
        if view.kind == "grid" and settings.grid_dropout:
            raise SettingsError(
                "model.grid_dropout must be 0, since the graph joins cells by place"
            )
        self.projection: nn.Module = nn.Identity()
        if settings.project:
            self.projection = projection(features, width, dropout, settings.feature_norm)
            features = width
        labels = settings.predicate_count or SPATIAL_LABELS
        self.graph = _GraphConvolution(features, labels, settings.mean_messages, dropout)
        self.embedding = rectified_embedding(sizes, width, dropout)
        self.output = nn.Sequential(Dropout(dropout), WordScores(width, sizes.vocabulary))
        decoder = TopDownDecoder(
            self.embedding.forward,
            self.output.forward,
            width=width,
            summary_width=features,
            attention=AdditiveAttention(width, settings.attention_width, features, dropout),
            attended_width=features,
            input_dropout=dropout,
        )
        self.decoders.append(decoder)

    def encode(self, features: Features) -> TopDownMemory:
        view = features[self.views[0]]
        labels = _semantic_labels(view) if self._semantic else self._spatial_labels(view)
        vectors = view.with_rows(self.graph(view.with_rows(self.projection(view.rows)), labels))
        return TopDownMemory(vectors, vectors.mean())

    def _spatial_labels(self, view: View) -> Tensor:
        if view.kind == "grid" and self._grid:
            return _cell_labels(*self._grid, view.rows.device).expand(view.packing.groups, -1, -1)
        if view.boxes is None or view.image_sizes is None:
            raise CaptionerError(
                f"a spatial graph needs boxes and image sizes, which the view {self.views[0]} "
                "lacks; import them too, or choose another with --set model.views"
            )
        present = view.packing.mask
        labels = spatial_labels(view.packing.pad(view.boxes), view.image_sizes)
        return labels * (present[:, :, None] & present[:, None])


def spatial_labels(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """[images, n, 4] and [images, 2] to [images, n, n]: the label from box i to box j, or 0."""
    low, high = boxes[:, :, None, :2], boxes[:, :, None, 2:]  # box i's corners
    other_low, other_high = low.transpose(1, 2), high.transpose(1, 2)
    holds = ((low < other_low) & (other_high < high)).all(-1)
    shared = (high.minimum(other_high) - low.maximum(other_low) + 1).clamp_min(0).prod(-1)
    areas = (high - low + 1).prod(-1)
    offset = (low + high) / 2 - (other_low + other_high) / 2
    near = 4 * offset.square().sum(-1) < image_sizes.square().sum(-1)[:, None, None]
    overlaps = (2 * shared >= areas + areas.mT - shared) | (offset == 0).all(-1)
    labels = ((3 + _octant(*offset.unbind(-1))) * near).masked_fill(overlaps, 3)
    labels = labels.masked_fill(holds.mT, 2).masked_fill(holds, 1)
    return labels.masked_fill(torch.eye(boxes.shape[1], dtype=torch.bool, device=boxes.device), 0)


def _octant(x: Tensor, y: Tensor) -> Tensor:
    """⌈θ / 45°⌉ for θ in (0°, 360°]. Comparisons, unlike an arctangent, are exact at its edges."""
    past_half = (y < 0) | ((y == 0) & (x > 0))
    x, y = torch.where(past_half, -x, x), y.abs()
    return 1 + 4 * past_half + (y > x) + (x < 0) + (y < -x)


def _cell_labels(rows: int, columns: int, device: torch.device) -> Tensor:
    cells = torch.arange(rows * columns, device=device)
    low = _CELL * torch.stack([cells % columns, cells // columns], 1).float()
    boxes = torch.cat([low, low + _CELL], 1)[None]
    return spatial_labels(boxes, boxes[:, -1, 2:])


def _semantic_labels(view: View) -> Tensor:
    if view.relations is None:
        raise CaptionerError("a semantic graph needs each image's relations; pass --relations FILE")
    image, subject, other, predicate = view.relations.unbind(1)
    slots = view.packing.slots
    labels = predicate.new_zeros(view.packing.groups * slots * slots)
    places = (image * slots + subject) * slots + other
    return labels.index_copy_(0, places, predicate).view(-1, slots, slots)


class _GraphConvolution(nn.Module):
    def __init__(self, width: int, labels: int, mean_messages: bool, dropout: float) -> None:
        super().__init__()
        self._mean_messages = mean_messages
        self.own, self.own_gate = Linear(width, width), Linear(width, 1)
        # One for the edges that leave a region, and one for those that reach it.
        self.messages = nn.ModuleList(Linear(width, width, bias=False) for _ in range(2))
        self.gates = nn.ModuleList(Linear(width, 1, bias=False) for _ in range(2))
        self.label_vectors = nn.Parameter(torch.zeros(labels, width))
        self.label_gates = nn.Parameter(torch.zeros(labels))
        self.dropout = Dropout(dropout)

    def forward(self, regions: Vectors, labels: Tensor) -> Tensor:
        """[rows, width]. `labels` is [images, n, n], with 0 for no edge."""
        rows, packing = regions.rows, regions.packing
        biases = functional.pad(self.label_gates, (1, 0), value=-torch.inf)
        received = torch.zeros_like(rows)
        for edges, message, gate in zip(
            (labels, labels.mT), self.messages, self.gates, strict=True
        ):
            bias = biases.index_select(0, edges.flatten()).view(edges.shape)
            opening = (packing.pad(gate(rows)).mT + bias).sigmoid()  # [images, n, n]
            # Summing the gates by label spares an [n, n, width] tensor.
            by_label = opening.new_zeros(*edges.shape[:2], len(biases))
            by_label = packing.pack(by_label.scatter_add(2, edges, opening))[:, 1:]
            sent = packing.pack(opening @ packing.pad(message(rows)))
            received = received + sent + by_label @ self.label_vectors
        if self._mean_messages:
            degrees = (labels > 0).sum(2) + (labels > 0).sum(1)
            received = received / packing.pack(degrees).clamp_min(1)[:, None]
        own = self.own_gate(rows).sigmoid() * self.own(rows)
        return self.dropout((rows + own + received).relu())
