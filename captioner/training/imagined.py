"""Features for sentences that have no image. docs/explanation/models.md has the method."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from statistics import median_low
from typing import NamedTuple

import numpy as np
import torch

from captioner.data.features import RecordSource
from captioner.text.vocabulary import TokenIds
from extract.base.progress import activity, counted
from extract.store import ViewRecord

_MOST_DONORS = 10_000
_MOST_TOKENS = 4096
RIDGE_PENALTY = 0.7


class Draw(NamedTuple):
    """An image or a group of sentences, and which of its possible features is meant."""

    key: str
    seed: tuple[int, ...]


class ImaginedFeatures:
    """A store, and beside its images an imagined one for each group of sentences.

    A ridge regression predicts an image's mean row and pooled vector from its captions' tokens.
    A group borrows the record of a donor, a training image with similar captions, moved by the
    difference of their two predictions. It thus keeps all that words do not explain.
    """

    def __init__(
        self,
        store: RecordSource[str],
        views: Sequence[str],
        sentences: Mapping[str, list[TokenIds]],
        images: Sequence[str],
        groups: Sequence[str],
        neighbours: int,
        unknown: int | None = None,  # the id that says nothing of an image
    ) -> None:
        """`sentences` has those of each of `images` and `groups`, by key."""
        self._store, self.views, self._sentences = store, store.views, sentences
        self._groups = {key: number for number, key in enumerate(groups)}
        if not groups:
            return
        chosen = np.random.default_rng(0).permutation(len(images))[:_MOST_DONORS]
        self._donors = [images[number] for number in sorted(chosen)]
        self._neighbours = min(neighbours, len(self._donors))
        # Fitted to as many sentences as it will be given, it is as sure as it should be.
        usual = median_low(len(sentences[key]) for key in groups[:: len(groups) // 1000 + 1])
        tokens = [[*chain(*sentences[key][:usual])] for key in self._donors]
        self._bags = _Bags([{*ids} - {unknown} for ids in tokens])
        bags = np.zeros((len(tokens), self._bags.width), np.float32)
        for row, ids in zip(bags, tokens, strict=True):
            columns, weights = self._bags.of(ids)
            row[columns] = weights
        self._donors_by_token = bags.T.copy()  # [tokens, donors]
        summaries = {view: self._summaries(view) for view in views}
        with activity("Learning what words say of features"):
            self._fits = _ridge(bags, {view: rows for view, (rows, _) in summaries.items()})
        self._floors = {view: floor for view, (_, floor) in summaries.items()}

    def read_view(self, draw: Draw, view: str, /) -> ViewRecord:
        """All the views of one draw have one donor."""
        if draw.key not in self._groups:
            return self._store.read_view(draw.key, view)
        columns, weights = self._bags.of([*chain(*self._sentences[draw.key])])
        chance = np.random.default_rng([*draw.seed, self._groups[draw.key]])
        likeness = np.einsum("t,td->d", weights, self._donors_by_token[columns])  # [donors]
        likeness += 1e-6 * chance.random(len(likeness), np.float32)  # so that ties favour nobody
        nearest = np.sort(np.argpartition(-likeness, self._neighbours - 1)[: self._neighbours])
        donor, fit = chance.choice(nearest), self._fits[view]
        shift = np.einsum("t,tw->w", weights, fit.weights[columns]) - fit.held_out[donor]
        record = self._store.read_view(self._donors[donor], view)
        width, floor = record.features.shape[1], self._floors[view]
        features = _moved(record.features, shift[:width], floor)
        pooled = None if record.pooled is None else _moved(record.pooled, shift[width:], floor)
        return replace(record, key=draw.key, features=features, pooled=pooled, origin=None)

    def _summaries(self, view: str) -> tuple[np.ndarray, float | None]:
        """[donors, width + pooled width], and 0 if the view is never negative, as after a ReLU."""
        rows, signed = [], False
        for key in counted(self._donors, f"Reading {view} features to imagine others by"):
            record = self._store.read_view(key, view)
            features = torch.tensor(record.features).float()
            pooled = np.zeros(0, np.float32) if record.pooled is None else record.pooled
            rows.append(np.concatenate([features.mean(0).numpy(), pooled], dtype=np.float32))
            signed = signed or bool(features.min() < 0 or (pooled < 0).any())
        return np.stack(rows), None if signed else 0.0


class _Bags:
    """Counts of the commonest tokens, weighted by the root of their IDF, at unit length."""

    def __init__(self, documents: Sequence[set[int]]) -> None:
        found = np.bincount(np.fromiter(chain(*documents), np.int64))
        self._tokens = np.sort(
            np.argsort(-found, kind="stable")[: min(_MOST_TOKENS, (found > 0).sum())]
        )
        self._weights = np.sqrt(np.log1p(len(documents) / found[self._tokens])).astype(np.float32)
        self._columns = {token: column for column, token in enumerate(self._tokens.tolist())}
        self.width = len(self._tokens)

    def of(self, tokens: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The columns that are not zero, and their values."""
        known = np.array([self._columns[t] for t in tokens if t in self._columns], np.int64)
        columns, counts = np.unique(known, return_counts=True)
        weights = counts.astype(np.float32) * self._weights[columns]
        return columns, weights / max(float(np.linalg.norm(weights)), 1e-9)


class _Fit(NamedTuple):
    weights: np.ndarray  # [tokens, width]
    held_out: np.ndarray  # [donors, width]: each one's prediction by a fit to all the others


def _ridge(bags: np.ndarray, targets: Mapping[str, np.ndarray]) -> dict[str, _Fit]:
    """Of each target less its mean. `bags` is [donors, tokens], and a target [donors, width]."""
    inputs = torch.from_numpy(bags)
    gram = inputs.T @ inputs + RIDGE_PENALTY * torch.eye(inputs.shape[1])
    solver = torch.cholesky_solve(inputs.T, torch.linalg.cholesky(gram))  # [tokens, donors]
    leverage = (inputs * solver.T).sum(1, keepdim=True)
    fits = {}
    for name, target in targets.items():
        centred = torch.from_numpy(target - target.mean(0))
        weights = solver @ centred
        held_out = centred - (centred - inputs @ weights) / (1 - leverage)
        fits[name] = _Fit(weights.contiguous().numpy(), held_out.numpy())
    return fits


def _moved(values: np.ndarray, shift: np.ndarray, floor: float | None) -> np.ndarray:
    """In the stored precision. torch converts halves many times faster than numpy does."""
    stored = torch.tensor(values)
    most = torch.finfo(stored.dtype).max
    moved = stored.float().add_(torch.from_numpy(shift))
    return moved.clamp_(-most if floor is None else floor, most).to(stored.dtype).numpy()
