"""SGAE: a dictionary that was learned by rewriting captions from their graphs re-encodes an image.

Yang et al., "Auto-Encoding Scene Graphs for Image Captioning", CVPR 2019, as in the authors'
released recipe, which has no graph of the image.
"""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from captioner.data.features import Features
from captioner.data.graphs.scene_graphs import SceneGraphs
from captioner.data.packing import Packing, Vectors
from captioner.models import CaptionModel, ModelSettings, Sizes
from captioner.models.interface import Count, Examples, OwnLoss
from captioner.models.layers import Dropout, Linear
from captioner.models.layers.attention import AdditiveAttention, AdditiveSource
from captioner.models.layers.embedding import WordEmbedding, WordScores
from captioner.models.layers.features import projection
from captioner.models.layers.likelihood import token_losses
from captioner.models.layers.recurrent_decoder import TopDownDecoder, TopDownMemory


@dataclass(frozen=True, kw_only=True)
class Settings(ModelSettings):
    width: Count = 1000
    attention_width: Count = 512  # of additive attention's hidden layer
    dictionary_size: Count = 10_000  # the vectors of the shared dictionary


class Model(CaptionModel):
    own_losses: ClassVar[dict[str, OwnLoss]] = {
        "sentences": OwnLoss(per="token", reads_graphs=True),
        "dictionary": OwnLoss(per="token", reads_graphs=True),
    }

    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        width, dropout = settings.width, settings.dropout
        features, norm = sizes.features[self.views[0]], settings.feature_norm
        self.embedding, self.dropout = WordEmbedding(sizes, width), Dropout(dropout)
        self.output = nn.Sequential(Dropout(dropout), WordScores(width, sizes.vocabulary))
        self.summary = projection(features, width, dropout, norm)
        self.dictionary = nn.Parameter(torch.rand(settings.dictionary_size, width) / 100)
        self.regions = projection(features, width, dropout, norm)
        self.transfer = nn.Sequential(
            *(Linear(width, width), nn.LeakyReLU(0.1), Dropout(dropout)),
            *(Linear(width, width), nn.LeakyReLU(0.1), Dropout(dropout)),
            Linear(width, width),
        )
        decoder = partial(TopDownDecoder, self._embed_words, self.output.forward, width, width)
        self.decoders.append(decoder(_TwoAttentions(settings), attended_width=2 * width))
        # Only the first two stages use these.
        self.graph_encoder = _GraphEncoder(width, sizes.labels, dropout)
        attention = AdditiveAttention(width, settings.attention_width)
        self.graph_decoder = decoder(attention, attended_width=width)

    def encode(self, features: Features) -> TopDownMemory:
        view = features[self.views[0]]
        regions = self.regions(view.rows)
        recalled = self._recall(self.transfer(regions))
        both = view.with_rows(recalled), view.with_rows(regions)
        return TopDownMemory(both, self.summary(view.mean()))

    def own_loss(self, name: str, examples: Examples) -> Tensor:
        """The captions' cross-entropy, from their own graph: as it is, or as it is recalled."""
        features, sentences, graphs = examples
        assert graphs is not None
        labels = graphs.objects, graphs.relations[:, 1], graphs.attributes[:, 1]
        nodes = self.graph_encoder(graphs, *map(self._embed_labels, labels))
        vectors = Vectors(self._recall(nodes) if name == "dictionary" else nodes, graphs.packing)
        memory = TopDownMemory(vectors, self.summary(features[self.views[0]].mean()))
        logits, _ = self.graph_decoder(self.graph_decoder.prepare(memory), sentences)
        return token_losses(logits, sentences.targets).sum()

    def _recall(self, rows: Tensor) -> Tensor:
        """R(x) = softmax(D x) D."""
        return functional.linear(rows, self.dictionary).softmax(-1) @ self.dictionary

    def _embed_words(self, tokens: Tensor) -> Tensor:
        return self.dropout(self.embedding(tokens).relu())

    def _embed_labels(self, labels: Tensor) -> Tensor:
        rows = self.embedding(labels.clamp_max(self.vocabulary_size - 1))
        if (further := self.graph_encoder.labels) is not None:
            past = labels - self.vocabulary_size
            rows = torch.where(past[:, None] < 0, rows, further(past.clamp_min(0)))
        return self.dropout(rows.relu())


class _GraphEncoder(nn.Module):
    def __init__(self, width: int, labels: int, dropout: float) -> None:
        super().__init__()
        self.labels = nn.Embedding(labels, width) if labels else None
        self.alone, self.attribute = (projection(n * width, width, dropout, False) for n in (1, 2))
        self.as_subject, self.as_object, self.relation = (
            projection(3 * width, width, dropout, False) for _ in range(3)
        )

    def forward(
        self, graphs: SceneGraphs, objects: Tensor, predicates: Tensor, attributes: Tensor
    ) -> Tensor:
        """From the three kinds of label, embedded, to [nodes, width] in the order of `packing`."""
        subjects, _, others = graphs.relations.unbind(1)
        triples = torch.cat([objects[subjects], objects[others], predicates], 1)
        roles = torch.cat([self.alone(objects), self.as_subject(triples), self.as_object(triples)])
        owners = torch.cat([torch.arange(len(objects), device=objects.device), subjects, others])
        described, _, places = graphs.attributes.unbind(1)
        qualities = self.attribute(torch.cat([objects[described], attributes], 1))
        nodes = [
            _means(roles, owners, len(objects)),
            self.relation(triples),
            _means(qualities, places, graphs.described),
            roles.new_zeros(1, roles.shape[1]),
        ]
        return torch.cat(nodes).index_select(0, graphs.order)


def _means(rows: Tensor, owners: Tensor, count: int) -> Tensor:
    """[count, width]: the mean of each owner's rows."""
    counted = functional.pad(rows.float(), (0, 1), value=1.0)
    sums = counted.new_zeros(count, counted.shape[1]).index_add(0, owners, counted)
    return sums[:, :-1] / sums[:, -1:]


class _TwoAttentions(nn.Module):
    """Over the recalled regions and over the plain ones, with one key projection between them."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.recalled = AdditiveAttention(settings.width, settings.attention_width)
        self.plain = AdditiveAttention(settings.width, settings.attention_width)
        del self.plain.key

    def source(self, both: tuple[Vectors, Vectors]) -> list[AdditiveSource]:
        return [self.recalled.source(vectors) for vectors in both]

    def forward(
        self, hidden: Tensor, sources: list[AdditiveSource], rows: Packing
    ) -> tuple[Tensor, Tensor]:
        recalled, _ = self.recalled(hidden, sources[0], rows)
        plain, weights = self.plain(hidden, sources[1], rows)
        return torch.cat([recalled, plain], -1), weights
