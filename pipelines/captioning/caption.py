"""A caption as users get it: text where the model wrote ids, and attention in pixels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from captioner.decoding.ranking import Hypothesis, confidence
from captioner.text.codec import Codec
from extract.base.formats import Json
from extract.store import ViewInfo

Shape = tuple[int, int]  # rows and columns


@dataclass(frozen=True)
class Attention:
    view: str  # its name
    boxes: np.ndarray  # [n, 4]: x1, y1, x2, y2 in pixels of the upright image
    weights: np.ndarray  # [words, n], in reading order; each row sums to 1
    shape: Shape | None = None  # of a grid, whose cells the boxes are, row by row


@dataclass(frozen=True)
class Candidate:
    text: str
    logprob: float | None = None  # None from an engine that has no scores
    direction: str | None = None  # of the decoder that wrote it
    score: float | None = field(default=None, kw_only=True)  # by which `decode.ranking` chose


@dataclass(frozen=True)
class Caption(Candidate):
    candidates: tuple[Candidate, ...] = ()  # all distinct sentences of each direction, best first
    attention: Attention | None = None
    words: tuple[str, ...] = ()  # one for each row of the attention's weights
    probabilities: tuple[float, ...] = ()  # of each word, given those that its decoder wrote first
    confidence: float | None = None  # from 0 to 1, whatever its length
    names: tuple[tuple[str, float], ...] = ()  # the picture's best, each with its probability
    needs_review: bool | None = None  # whether the confidence is under the run's threshold

    def __post_init__(self) -> None:
        object.__setattr__(self, "words", self.words or tuple(self.text.split(" ")))

    def __str__(self) -> str:
        return self.text

    def pasted(self, prefix: str, suffix: str) -> "Caption":
        """With text around each sentence. Its `words` stay the model's own."""
        before, after = prefix and f"{prefix} ", " " * (suffix[:1] not in ",.;:!?，。") + suffix
        candidates = tuple(replace(c, text=before + c.text + after) for c in self.candidates)
        return replace(self, text=before + self.text + after, candidates=candidates)

    def to_json(self, *, attention: bool = True) -> Json:
        """For files, pages and the HTTP API alike. What the engine could not give is absent."""
        candidates = [
            _given(caption=c.text, logprob=c.logprob, direction=c.direction, score=c.score)
            for c in self.candidates or [self]
        ]
        described = candidates[0] | _given(
            confidence=self.confidence,
            needs_review=self.needs_review,
            names=[{"name": name, "score": round(p, 4)} for name, p in self.names] or None,
            words=[*self.words],
            probabilities=[round(value, 4) for value in self.probabilities] or None,
            candidates=candidates,
        )
        if attention and (looked := self.attention):
            described["attention"] = _given(
                view=looked.view,
                boxes=looked.boxes.astype(float).round(1).tolist(),
                weights=looked.weights.astype(float).round(4).tolist(),
                shape=looked.shape,
            )
        return described


def make_caption(
    codec: Codec,
    hypotheses: Sequence[Hypothesis],
    log_probs: np.ndarray | None = None,
    attention: Attention | None = None,
    review_below: float | None = None,
    opening: str = "",
) -> Caption:
    """`hypotheses` come best first. The others have a row for each token of the best one.

    An `opening` that the user chose does not count for the confidence.
    """
    distinct: dict[tuple[str, str], Candidate] = {}
    for h in hypotheses:
        candidate = Candidate(codec.decode(h.ids), h.logprob, h.direction, score=h.score)
        distinct.setdefault((candidate.text, h.direction), candidate)
    candidates, words = tuple(distinct.values()), codec.words(hypotheses[0].ids)
    if attention:
        by_word = [attention.weights[word.tokens].mean(0) for word in words]
        attention = replace(attention, weights=np.stack(by_word))
    known = log_probs is not None
    values = np.asarray(log_probs if known else [], float)
    best, given = hypotheses[0], len(codec.split(opening)) if opening else 0
    sure = confidence(best, values[given:], codec) if known else None
    return Caption(
        **vars(candidates[0]),
        candidates=candidates,
        attention=attention,
        words=tuple(word.text for word in words),
        probabilities=tuple(math.exp(values[word.tokens].sum()) for word in words if known),
        confidence=sure,
        names=tuple(best.names.listed(codec)),
        needs_review=None if sure is None or review_below is None else sure < review_below,
    )


def place_attention(
    view: str, info: ViewInfo, weights: np.ndarray, boxes: np.ndarray | None, size: tuple[int, int]
) -> Attention | None:
    """None for imported features that do not say where in the image they are from."""
    if info.kind != "grid":
        return None if boxes is None else Attention(view, boxes, weights)
    side = math.isqrt(weights.shape[1])
    shape = info.shape or ((side, side) if side * side == weights.shape[1] else None)
    return Attention(view, grid_boxes(*size, shape), weights, shape) if shape else None


def grid_boxes(width: float, height: float, shape: Shape) -> np.ndarray:
    """[rows x columns, 4]: the grid's cells, row by row."""
    rows, columns = shape
    row, column = np.divmod(np.arange(rows * columns), columns)
    corners = np.stack([column, row, column + 1, row + 1], 1) / [columns, rows, columns, rows]
    return (corners * [width, height, width, height]).astype(np.float32)


def _given(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
