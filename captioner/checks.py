"""What must hold for every model, ours or yours. It takes a second or two, and needs no data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from captioner.data.features import Features, RelatedRecord, stack_records, to_device
from captioner.data.graphs.scene_graphs import SceneGraph, SceneGraphs
from captioner.data.packing import Sentences
from captioner.decoding.ensemble import encode
from captioner.decoding.generation import attention_weights, generate
from captioner.decoding.settings import DecodeSettings
from captioner.models import CaptionModel, Sizes
from captioner.recipes import Recipe, load_recipe
from captioner.recipes.settings import CAPTIONS, PretrainingSettings
from captioner.text.vocabulary import Direction, SpecialIds, TokenIds, oriented
from captioner.training.objectives.loss import BatchLoss, MicroBatch, count_terms
from captioner.training.updater import check_layer_names, freeze
from extract.base.errors import expect
from extract.base.paths import PathLike
from extract.base.settings import with_changes
from extract.store import ViewInfo, ViewRecord

_VOCABULARY = 12
_SPECIAL = SpecialIds(start=11, end=1, unknown=0)  # Not our codecs', which no model may assume.
_SPELLINGS = {token: f" {letter}" for token, letter in enumerate("abcdefghi", 2)}
_CAPTIONS: list[list[TokenIds]] = [
    [(2, 3, 4), (5,)],
    [(6, 7, 8, 9, 10, 2)],
    [(3, 3), (4, 5, 6, 7), (8, 2, 9)],
]
_GRAPHS = [
    SceneGraph(("cat", "mat"), (("cat", "rare"),), (("cat", "on", "mat"),)),
    SceneGraph((), (), ()),
    SceneGraph(("mat",), (("mat", "cat"), ("mat", "on")), ()),
]
_LABELS = {"cat": 2, "on": 5, "mat": 7, "rare": _VOCABULARY}
_IMAGES = range(len(_CAPTIONS))
_REGIONS = (3, 7, 1)  # of each image
_GRID = (3, 4)
_ROUNDING = 2e-3  # of a log-probability


class ModelCheckError(AssertionError):
    """`failures` has what went wrong, by the name of the check."""

    def __init__(self, model: PathLike, failures: Mapping[str, str]) -> None:
        super().__init__("\n  ".join([f"{model}:", *(f"{k}: {v}" for k, v in failures.items())]))
        self.failures = dict(failures)


def check_model(
    model: PathLike, *, size: str = "small", settings: Mapping[str, Any] | None = None
) -> None:
    """Raise `ModelCheckError` unless an untrained `model`, as `train` takes it, keeps the contract.

    `settings` changes its recipe. Of the views that it reads, `regions` has boxes, scores and ids,
    any other name is a grid, and each has a pooled vector.
    """
    recipe = load_recipe(model, size)
    recipe = replace(recipe, settings=with_changes(recipe.settings, settings or {}))
    trial, failures, errors = _Checks(recipe), {}, []
    for name, check in vars(_Checks).items():
        if not callable(check):
            continue
        with torch.random.fork_rng(devices=[]):
            try:
                check(trial)
            except Exception as error:  # Somebody else's code may raise anything.
                failures[name] = str(error) if type(error) is AssertionError else repr(error)
                errors.append(error)
    if failures:
        raise ModelCheckError(model, failures) from errors[0]


class _Trial:
    """Fresh models, and made-up images for them."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self.settings = recipe, recipe.settings
        names = recipe.settings.model.stored_views
        self.views = {name: _view(name, width) for width, name in enumerate(names, 10)}

    def model(self, seed: int = 0) -> CaptionModel:
        """Shaken, so that it has opinions and no branch is shut by starting at zero."""
        torch.manual_seed(seed)
        sizes = Sizes(_VOCABULARY, self.views, labels=1, special=_SPECIAL, spellings=_SPELLINGS)
        model = self._recipe.new_model(sizes)
        saved = model.saved_weights()
        for name, weights in model.named_parameters():
            if name in saved:
                spread = 0.7 * weights[0].numel() ** -0.5 if weights.ndim > 1 else 0.05
                weights.data += torch.randn_like(weights) * spread
        return model.eval()

    def features(self, images: Sequence[int] = _IMAGES, other: str | None = None) -> Features:
        """An image is the same in any batch, except in the view `other`."""
        records = {
            name: [_record(info, image, [place, image, name == other]) for image in images]
            for place, (name, info) in enumerate(self.views.items())
        }
        if predicates := self.settings.model.predicate_count:
            first = self.settings.model.view_names[0]
            records[first] = [_related(record, predicates) for record in records[first]]
        return to_device(stack_records(records, self.views), torch.device("cpu"))


def _view(name: str, width: int) -> ViewInfo:
    kind, shape = ("regions", None) if name == "regions" else ("grid", _GRID)
    return ViewInfo(width, "float32", {}, kind=kind, shape=shape, pooled=width + 3)


def _record(info: ViewInfo, image: int, seed: list[int]) -> ViewRecord:
    chance, size = np.random.default_rng(seed), np.array([64 + 16 * image, 48])
    rows = math.prod(info.shape) if info.shape else _REGIONS[image]
    arrays: dict[str, Any] = {"pooled": chance.normal(size=info.pooled)}
    if info.kind == "regions":
        corners = np.sort(chance.random((rows, 2, 2)), axis=1) * size
        arrays |= {"boxes": corners.reshape(rows, 4)}
        arrays |= {name: chance.random(rows) for name in ("scores", "attribute_scores")}
        arrays |= {name: chance.integers(0, 5, rows) for name in ("class_ids", "attribute_ids")}
    features = chance.normal(size=(rows, info.width))
    return ViewRecord("", features, **arrays, width=int(size[0]), height=int(size[1]))


def _related(record: ViewRecord, predicates: int) -> ViewRecord:
    """Each row is related to the next."""
    rows = np.arange(len(record.features) - 1)
    return RelatedRecord.of(record, np.stack([rows, rows + 1, 1 + rows % predicates], 1))


def _alike(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, 0, _ROUNDING)


@torch.no_grad()
def _forced(
    model: CaptionModel,
    features: Features,
    captions: Sequence[Sequence[TokenIds]] = _CAPTIONS,
    direction: Direction = "forward",
) -> Tensor:
    """Log-probabilities [tokens, vocabulary] under teacher forcing."""
    decoder = model.directions[direction]
    sentences = Sentences.of(captions, _SPECIAL, direction)
    return decoder(decoder.prepare(model(features)), sentences).logits.log_softmax(-1)


def _batch(
    model: CaptionModel, features: Features, loss: str, images: Sequence[int] = _IMAGES
) -> MicroBatch:
    captions = [_CAPTIONS[image] for image in images]
    sentences = {name: Sentences.of(captions, _SPECIAL, name) for name in model.directions}
    if loss == CAPTIONS:
        return MicroBatch(features, sentences)
    graphs = SceneGraphs.of([_GRAPHS[image] for image in images], _LABELS)
    return MicroBatch(features, sentences, own_loss=loss, graphs=graphs)


def _loss(model: CaptionModel, features: Features, loss: str = CAPTIONS) -> Tensor:
    batch = _batch(model, features, loss)
    return BatchLoss(model)(batch, count_terms(model, [batch]))


class _Checks(_Trial):
    """Each method is one, and a failure is reported under its name."""

    def images_are_independent(self) -> None:
        model, settings = self.model(), DecodeSettings(max_words=4)
        for direction in model.directions:
            alone = [_forced(model, self.features([n]), [_CAPTIONS[n]], direction) for n in _IMAGES]
            expect(
                _alike(_forced(model, self.features(), direction=direction), torch.cat(alone)),
                "an image's predictions depend on the others of its batch, or on padding",
            )
        for image, together in enumerate(generate([model], self.features(), settings)):
            [single] = generate([model], self.features([image]), settings)
            expect(
                _alike(*(torch.tensor([h.logprob for h in found]) for found in (together, single))),
                "an image's search depends on the others of its batch, or on padding",
            )

    def steps_equal_teacher_forcing(self) -> None:
        model = self.model()
        beam = DecodeSettings(beam=6, max_words=5, lookahead=0, length_penalty=2)
        for search, direction in product((replace(beam, method="greedy"), beam), model.directions):
            found = generate([model], self.features(), replace(search, direction=direction))
            tokens = [[h.ids for h in image] for image in found]
            with torch.no_grad():
                forced = encode([model], self.features())[direction].log_probs(tokens)
            expect(
                _alike(forced, torch.tensor([h.logprob for image in found for h in image])),
                f"in a {search.method} search, `step` gives other probabilities than `forward`; "
                "all that it remembers must be in its state, a row for each hypothesis",
            )

    def no_later_word_is_seen(self) -> None:
        model, features = self.model(), self.features([1])
        for direction in model.directions:
            before, after = (
                _forced(model, features, [[oriented(tokens, direction)]], direction)
                for tokens in [(2, 3, 4, 5, 6), (2, 3, 4, 9, 9)]
            )
            expect(_alike(before[:4], after[:4]), "a prediction depends on a later word")
            expect(not _alike(before[4], after[4]), "a prediction ignores the word before it")

    def every_view_counts(self) -> None:
        model = self.model()
        usual = _forced(model, self.features())
        for name in self.views:
            other = _forced(model, self.features(other=name))
            expect(not _alike(usual, other), f"the view {name} changes nothing")

    def every_parameter_learns(self) -> None:
        """In each stage that trains it, since training on several devices fails otherwise."""
        check_layer_names(self.model(), self.settings)
        for name, stage in self.settings.stages.items():
            freeze(model := self.model(), stage)
            loss = stage.loss if isinstance(stage, PretrainingSettings) else CAPTIONS
            _loss(model, self.features(), loss).backward()
            idle = [
                name
                for name, weights in model.named_parameters()
                if weights.requires_grad
                # A lone bias before a softmax is reached, yet its gradient is 0.
                and (weights.grad is None or (weights.numel() > 1 and not weights.grad.any()))
            ]
            expect(not idle, f"no gradient reaches {', '.join(idle)} in the stage {name}")
            _loss(model.train(), self.features(), loss).backward()
            gradients = [weights.grad for weights in model.parameters() if weights.grad is not None]
            expect(all(grad.isfinite().all() for grad in gradients), "a gradient is not finite")

    def own_losses_add_up(self) -> None:
        """A batch may be computed in pieces, or on several devices."""
        model = self.model()
        for name in model.own_losses:
            batches = [_batch(model, self.features([n]), name, [n]) for n in _IMAGES]
            parts = [BatchLoss(model)(batch, count_terms(model, batches)) for batch in batches]
            expect(
                torch.allclose(_loss(model, self.features(), name), torch.stack(parts).sum(), 1e-4),
                f"the loss {name} of a batch is not the sum of its images'",
            )

    def features_are_left_alone(self) -> None:
        """An ensemble's members, and the two passes of self-critical training, share a batch."""
        _forced(self.model(), features := self.features())
        for name, fresh in self.features().items():
            same = map(torch.equal, features[name].tensors(), fresh.tensors())
            expect(all(same), f"the view {name} is changed in place")

    def the_state_dict_is_the_model(self) -> None:
        model, other = self.model(), self.model(seed=1)
        other.load_saved_weights(model.saved_weights())
        expect(
            _alike(_forced(model, self.features()), _forced(other, self.features())),
            "given another's `saved_weights`, and in eval mode, a fresh model predicts otherwise",
        )

    def attention_covers_the_first_view(self) -> None:
        model, features = self.model(), self.features()
        if not model.has_attention:
            return
        best = [found[0] for found in generate([model], features, DecodeSettings(max_words=3))]
        counts = features[model.views[0]].packing.mask.sum(1).tolist()
        maps = attention_weights(encode([model], features), features, best)
        for caption, weights, count in zip(best, maps, counts, strict=True):
            expect(
                weights.shape == (len(caption.ids), count)
                and np.allclose(weights.sum(1), 1, 0, 1e-4),
                f"a word's weights must sum to 1 over its image's rows of {model.views[0]}",
            )

    def reduced_precision_works(self) -> None:
        model = self.model()
        for name in (CAPTIONS, *model.own_losses):
            exact = _loss(model, self.features(), name).item()
            with torch.autocast("cpu", torch.bfloat16):
                loss = _loss(model, self.features(), name)
            loss.backward()
            error = abs(loss.item() - exact)
            expect(error < 0.05 * exact, "a loss in bfloat16 is far from float32's")
        with torch.autocast("cpu", torch.bfloat16):
            generate([model], self.features(), DecodeSettings(max_words=3))
