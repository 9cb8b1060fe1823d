"""The one loss that both objectives come down to: weighted log-likelihood of some sentences.

A stage of pretraining may take one of the model's own in its place.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from captioner.data.features import Features
from captioner.data.graphs.scene_graphs import SceneGraphs
from captioner.data.packing import Sentences
from captioner.models import CaptionModel
from captioner.models.fast.linear import one_cast
from captioner.models.interface import Examples, Prediction
from captioner.models.layers.likelihood import token_losses
from captioner.text.vocabulary import Direction, SpecialIds


@dataclass(frozen=True)
class MicroBatch:
    """Part of a batch, ready for the pass that computes gradients."""

    features: Features
    sentences: dict[Direction, Sentences]
    # [sentences], for self-critical training. It is called only once the forward pass is queued,
    # so that the host computes rewards while the device works.
    advantages: Callable[[], Mapping[Direction, Tensor]] | None = None
    by_sentence: bool = False  # the loss is a mean over sentences, not over tokens
    label_smoothing: float = 0.0
    auxiliary_weight: float = 1.0
    # To log, divided by "sentences". Whole once the loss has been computed.
    sums: Mapping[str, float] = field(default_factory=dict)
    own_loss: str = ""  # its name
    graphs: SceneGraphs | None = None
    start_logits: Mapping[Direction, Tensor] = field(default_factory=dict)  # see anchored.py
    drift_penalty: float = 0.0


class Objective(Protocol):
    dropout: bool

    def prepare(
        self, model: CaptionModel, keys: Sequence[str], features: Features, epoch: int
    ) -> MicroBatch:
        """Choose the sentences to learn from. No gradient is taken here."""


def count_terms(model: CaptionModel, batches: Sequence[MicroBatch]) -> Counter[str]:
    """The losses' denominators, to be summed over all the pieces and processes of a batch."""
    counts: Counter[str] = Counter()
    for batch in batches:
        if batch.own_loss:
            tokens = batch.sentences["forward"].tokens_by_image
            by_token = model.own_losses[batch.own_loss].per == "token"
            counts["own"] += len(tokens) if by_token else tokens.groups
            continue
        for direction, decoder in model.directions.items():
            sentences = batch.sentences[direction]
            counts[direction] += len(sentences.lengths if batch.by_sentence else sentences.targets)
            counts[f"{direction} auxiliary"] += decoder.auxiliary_terms(sentences)
    return counts


class BatchLoss(nn.Module):
    """A micro-batch's part of its batch's loss. A module, for DistributedDataParallel to wrap."""

    def __init__(self, model: CaptionModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: MicroBatch, counts: Mapping[str, float]) -> Tensor:
        if batch.own_loss:
            features = self.model.preprocess(batch.features)
            examples = Examples(features, batch.sentences["forward"], batch.graphs)
            with one_cast(self.model):
                return self.model.own_loss(batch.own_loss, examples) / counts["own"]
        directions, predictions = self.model.directions, predict(self.model, batch)
        nll = {
            direction: _nll(logits, batch.sentences[direction], batch, self.model.special)
            for direction, (logits, _) in predictions.items()
        }
        if batch.advantages:
            nll = {name: (gains * nll[name]).sum() for name, gains in batch.advantages().items()}
        for name, start in batch.start_logits.items():
            nll[name] = nll[name] + batch.drift_penalty * _drift(predictions[name].logits, start)
        parts = [total / (counts[name] * len(directions)) for name, total in nll.items()]
        for direction, (_, auxiliary) in predictions.items():
            if auxiliary is not None:
                terms = max(1, counts[f"{direction} auxiliary"]) * len(directions)
                parts.append(auxiliary * (batch.auxiliary_weight / terms))
        return sum(parts[1:], parts[0])


def predict(model: CaptionModel, batch: MicroBatch) -> dict[Direction, Prediction]:
    with one_cast(model):
        memory = model(batch.features)
        return {
            direction: decoder(decoder.prepare(memory), batch.sentences[direction])
            for direction, decoder in model.directions.items()
        }


def _drift(logits: Tensor, start: Tensor) -> Tensor:
    """KL(start ‖ model), summed over [tokens, vocabulary]. This way round, new words are cheap."""
    now, then = (x.float().log_softmax(-1).clamp(min=-1e4) for x in (logits, start))  # no -inf
    return functional.kl_div(now, then, reduction="sum", log_target=True)


def _nll(logits: Tensor, sentences: Sentences, batch: MicroBatch, special: SpecialIds) -> Tensor:
    """The negative log-likelihood: in all, or [sentences] where each has an advantage."""
    if batch.advantages is None:
        return token_losses(logits, sentences.targets, batch.label_smoothing).sum()
    # Under the distribution that drew them: no `<unk>`, and no empty sentence.
    barred = torch.zeros_like(logits)  # Added, it costs the backward pass nothing.
    for token in special.never_written:
        barred[:, token] = -math.inf
    barred[:, special.end].masked_fill_(sentences.positions == 0, -math.inf)
    return sentences.sum_by_sentence(token_losses(logits + barred, sentences.targets))
