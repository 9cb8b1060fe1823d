"""Names for any model. It thinks of a word, and this layer may write a name in that word's place.

The model itself never sees a name's id. It reads the picture's names with its first view, and
once it has written one, it is told a *stand-in*: the nearest word that it knows. So a model that
has learned "guitar" can write a sentence about a lute. docs/explanation/models.md has the method.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from captioner.data.features import Features
from captioner.data.packing import Packing, Sentences
from captioner.models.interface import (
    CaptionModel,
    Decoder,
    ModelSettings,
    Prediction,
    Sizes,
    State,
    Step,
    StepOptions,
)
from captioner.names.best import BestNames
from captioner.names.lists import NameList
from captioner.text.codec import Codec, Name

BEST = 6  # names of each picture

_SHARPNESS = 110.0  # from a cosine to a logit, about as SigLIP learned it
_SURE = 0.6  # a fine name's share of its broader one's probability, under which it gives way
_PREFERENCE = 3.0  # added to a user's name's logit, both among the names and against a word
_BONUS = (
    4.0  # for a certain name against a word, in a search: references are vaguer than users want
)
_HIDDEN, _KEY = 128, 32
_FACTS = 4  # of each name, besides its vector and its rank


class Offer(NamedTuple):
    """What a decoder needs of a batch's names. A *form* is a name's singular or its plural."""

    nouns: Tensor  # [nouns]: the ids of the words that a name can replace
    odds: Tensor  # [images, forms, nouns]: of writing the form where that word was thought
    stand_ins: Tensor  # [images, forms], as ids


class Namer(nn.Module):
    # From the lists, and so not among the weights.
    vectors: Tensor  # [names, width]
    centre: Tensor  # [width]
    broader: Tensor  # [names]: its place; a name that has none is its own
    preferred: Tensor  # [names], 0 or 1
    countable: Tensor  # [names], 0 or 1
    priors: Tensor  # [names], as logits
    nouns: Tensor  # [nouns]: the ids of the unknown word, and of each that is or begins a name
    kinds: Tensor  # [nouns]: 1 for a name's singular, 2 for its plural, and otherwise 0
    words: Tensor  # [names, 3], among those: the singular's stand-in, the plural's, its first word

    def __init__(self, settings: ModelSettings, sizes: Sizes) -> None:
        super().__init__()
        self._view, self._hiding = settings.names, settings.name_hiding
        self.first_id, special = sizes.vocabulary, sizes.special
        self._unknown = special.start if special.unknown is None else special.unknown
        self.describe = nn.Linear(sizes.views[self._view].pooled, _HIDDEN)
        self.weigh = nn.Linear(_FACTS + BEST, _HIDDEN)
        self.read = nn.Linear(_HIDDEN, sizes.features[settings.view_names[0]])
        self.keys = nn.Linear(_HIDDEN, 2 * (_KEY + 3))
        self.by_word = nn.Embedding(sizes.vocabulary, _KEY)
        self.by_kind = nn.Embedding(3, _KEY)
        for weight in (self.read.weight, self.read.bias, self.by_word.weight):
            nn.init.zeros_(weight)  # At first it changes nothing that a model has learned.

    def use(self, codec: Codec, trained: NameList, names: NameList) -> None:
        """Offer `names`. Stand-ins are always among those that it was `trained` with."""
        ids = {spelt.strip(): n for n, spelt in codec.spellings().items() if spelt[0] == " "}
        vectors, old = (torch.from_numpy(its.vectors).float() for its in (names, trained))
        begun = {
            word for name in trained.names for word in (_first_word(name), name.plural.lower())
        }
        nouns = {word: n for n, word in enumerate(sorted(begun & ids.keys()), 1)}
        kinds, words = torch.zeros(1 + len(nouns), dtype=torch.long), list[Tensor]()
        for plural in (1, 0):
            forms = {n: name.forms[plural].lower() for n, name in enumerate(trained.names)}
            known = {n: nouns[form] for n, form in forms.items() if form in nouns}
            tokens = torch.tensor([*known.values(), 0])
            kinds[tokens[:-1]] = 1 + plural
            likeness = functional.pad(vectors @ old[[*known]].T, (0, 1), value=-1)
            words.insert(0, tokens[likeness.argmax(1)])
        words.append(torch.tensor([nouns.get(_first_word(name), 0) for name in names.names]))
        places = {it.text.casefold(): n for n, it in enumerate(names.names) if not it.broader}
        broader = [places.get(name.broader.casefold(), n) for n, name in enumerate(names.names)]
        for name, value in {
            "vectors": vectors,
            "centre": old.mean(0),
            "broader": torch.tensor(broader),
            "preferred": torch.tensor([float(name.preferred) for name in names.names]),
            "countable": torch.tensor([float(bool(name.article)) for name in names.names]),
            "words": torch.stack(words, 1),
            "priors": torch.tensor([name.prior for name in names.names]),
            "nouns": torch.tensor([self._unknown, *(ids[word] for word in nouns)]),
            "kinds": kinds,
        }.items():
            self.register_buffer(name, value, persistent=False)

    def rank(self, features: Features) -> tuple[Tensor, Tensor, Tensor]:
        """The best names' places, probabilities and cosines, each [images, BEST]."""
        pooled = features[self._view].pooled
        assert pooled is not None
        with torch.autocast(pooled.device.type, enabled=False):
            cosines = functional.normalize(pooled.float()) @ self.vectors.T  # [images, names]
        own = (_SHARPNESS * cosines + self.priors + _PREFERENCE * self.preferred).softmax(1)
        broader = self.broader.expand_as(own)
        family = torch.zeros_like(own).scatter_add(1, broader, own).gather(1, broader)
        unsure = own * ((own < _SURE * family) | (self.preferred[self.broader] > 0))
        scores = (own - unsure).scatter_add(1, broader, unsure)
        scores, places = scores.topk(min(BEST, scores.shape[1]))
        # A short list is filled up with names that have no chance.
        scores, places = (functional.pad(x, (0, BEST - x.shape[1])) for x in (scores, places))
        return places, scores, cosines.gather(1, places)

    def best(self, features: Features) -> list[BestNames]:
        places, scores, _ = (values.tolist() for values in self.rank(features))
        return [BestNames(*both, self.first_id) for both in zip(places, scores, strict=True)]

    def forward(self, model: CaptionModel, features: Features) -> tuple[Any, Offer]:
        """The memory of a model that has names."""
        places, scores, cosines = self.rank(features)
        vectors = functional.normalize(self.vectors[places] - self.centre, dim=2)
        words, seen = self.words[places], dict(model.preprocess(features))
        if self.training and self._hiding:
            # It must learn to trust a name that it does not know, in a picture that it cannot read.
            shown = torch.rand(len(places), BEST + 1, 1, device=places.device) >= self._hiding
            vectors, words = vectors * shown[:, 1:], words * shown[:, 1:]
            seen = {n: v.with_rows(v.rows * shown[v.packing.group, 0]) for n, v in seen.items()}
        log_scores = scores.clamp_min(1e-30).log()
        facts = [3 * scores, log_scores.clamp_min(-10) / 3, 20 * cosines, self.countable[places]]
        ranks = torch.eye(BEST, device=places.device).expand(len(places), -1, -1)
        hidden = self.describe(vectors * vectors.shape[2] ** 0.5)
        hidden = functional.gelu(hidden + self.weigh(torch.cat([torch.stack(facts, 2), ranks], 2)))

        first = seen[model.views[0]]
        summary = self.read((scores[..., None] * hidden).sum(1))  # [images, the view's width]
        seen[model.views[0]] = first.with_rows(first.rows + summary[first.packing.group])

        keys = self.keys(hidden).float().unflatten(2, (2, -1))  # [images, names, 2, key + 3]
        keys, (level, own, opening) = keys[..., :_KEY], keys[..., _KEY:].split(1, 3)
        logits = (keys @ (self.by_word(self.nouns) + self.by_kind(self.kinds)).T).float()
        logits = logits.scatter_add(3, words[..., :2, None], 7 + own)
        logits = logits.scatter_add(3, words[..., 2:, None].expand_as(opening), 2 + opening)
        bonus = 0 if self.training else _BONUS + _PREFERENCE * self.preferred[places]
        extra = bonus * scores - 100.0 * (scores == 0)
        odds = (logits + (level - 6 + extra[..., None, None])).clamp(-30, 20).exp()
        stand_ins = self.nouns[words[..., :2].flatten(1)]
        return model.encode(seen), Offer(self.nouns, odds.flatten(1, 2), stand_ins)

    def decoder(self, inner: Decoder) -> Decoder:
        return _NamingDecoder(inner, self.first_id)


class _NamingDecoder(Decoder):
    """Its context is the inner decoder's and an `Offer`. A sentence has each name at most once."""

    def __init__(self, inner: Decoder, first_id: int) -> None:
        super().__init__()
        self.inner, self._first_id, self.predicts_ahead = inner, first_id, inner.predicts_ahead

    def prepare(self, memory: tuple[Any, Offer]) -> tuple[Any, Offer]:
        return self.inner.prepare(memory[0]), memory[1]

    def reserve(self, context: tuple[Any, Offer], steps: int) -> tuple[Any, Offer]:
        return self.inner.reserve(context[0], steps), context[1]

    def auxiliary_terms(self, sentences: Sentences) -> int:
        return self.inner.auxiliary_terms(sentences)

    def forward(self, context: tuple[Any, Offer], sentences: Sentences) -> Prediction:
        (own, offer), by_image = context, sentences.tokens_by_image
        both = sentences.inputs, sentences.targets
        inputs, targets = (self._as_words(tokens, offer, by_image) for tokens in both)
        logits, auxiliary = self.inner(own, replace(sentences, inputs=inputs, targets=targets))
        by_sentence = sentences.tokens_by_sentence
        said = by_sentence.pack(by_sentence.pad(self._names_in(sentences.inputs)).cumsum(1))
        return Prediction(_with_names(logits.float(), offer, said, by_image), auxiliary)

    def start(self, context: tuple[Any, Offer], rows: Packing) -> State:
        said = context[1].odds.new_zeros(len(rows), BEST)
        return self.inner.start(context[0], rows) | {"names": said}

    def step(
        self, context: Any, state: State, tokens: Tensor, rows: Packing, options: StepOptions
    ) -> Step:
        (own, offer), state = context, dict(state)
        said = state.pop("names") + self._names_in(tokens)
        step = self.inner.step(own, state, self._as_words(tokens, offer, rows), rows, options)
        log_probs = _with_names(step.log_probs, offer, said, rows)
        return Step(log_probs, step.state | {"names": said}, step.attention)

    def _as_words(self, tokens: Tensor, offer: Offer, by_image: Packing) -> Tensor:
        forms = tokens - self._first_id
        return tokens.where(forms < 0, offer.stand_ins[by_image.group, forms.clamp_min(0)])

    def _names_in(self, tokens: Tensor) -> Tensor:
        """[tokens] to [tokens, names], with 1 where a token is that name."""
        singular = self._first_id + 2 * torch.arange(BEST, device=tokens.device)
        return ((tokens[:, None] == singular) | (tokens[:, None] == singular + 1)).float()


def _with_names(logits: Tensor, offer: Offer, said: Tensor, by_image: Packing) -> Tensor:
    """[rows, vocabulary] to [rows, vocabulary + forms]. Each noun shares its probability with the
    forms, by their odds. The sum stays what it was, which Predict Forward needs."""
    with torch.autocast(logits.device.type, enabled=False):
        unsaid = (said == 0).float().repeat_interleave(2, 1)  # [rows, forms]
        lost = by_image.pack(by_image.pad(unsaid) @ offer.odds).log1p()  # [rows, nouns]
        kept = logits.index_select(1, offer.nouns) - lost
        top = kept.detach().amax(1, keepdim=True)
        forms = by_image.pack(by_image.pad((kept - top).clamp_min(-30).exp()) @ offer.odds.mT)
        forms = (forms * unsaid).clamp_min(1e-30).log() + top
        return torch.cat([logits, forms], 1).scatter_(1, offer.nouns.expand_as(kept), kept)


def _first_word(name: Name) -> str:
    return name.text.lower().split()[0]


def with_names(model: CaptionModel, settings: ModelSettings, sizes: Sizes) -> CaptionModel:
    """In place, if the settings ask for them. It works once its `namer` has a list to `use`."""
    if settings.names:
        model.namer = Namer(settings, sizes)
        model.written_ids += 2 * BEST
    return model
