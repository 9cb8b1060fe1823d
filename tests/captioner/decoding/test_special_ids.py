"""A model whose tokens are numbered otherwise writes the same captions, in every search."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from captioner import devices
from captioner.data.packing import Sentences
from captioner.decoding.ensemble import encode
from captioner.decoding.generation import attention_weights, decode, generate, token_log_probs
from captioner.decoding.settings import DecodeSettings
from captioner.metrics.cider import CiderD
from captioner.recipes import model_names
from captioner.text.vocabulary import SpecialIds
from tests.support.models import VARIANTS, build, random_features

# The new id of each usual one. No other axis of any weight has this length.
NEW = [7, 12, 0, 1, 9, 3, 11, 2, 5, 4, 10, 8, 6]
OLD = [NEW.index(token) for token in range(len(NEW))]
SPECIALS = {
    "moved": SpecialIds(start=NEW[0], end=NEW[0], unknown=NEW[1]),
    "own-start": SpecialIds(start=NEW[1], end=NEW[0], unknown=None),
}
SEARCHES = [
    {"block_trigrams": True, "length_penalty": 0.7, "ranking": "joint"},
    {"ranking": "consensus", "normalise_lookahead": True},
    {"method": "greedy"},
    {"method": "sample", "samples": 2, "top_k": 1},
]
MODELS = [*(n for n in model_names() if n in VARIANTS), "bitmulv-both-2", "transformer-pf"]
CIDER = CiderD.from_corpus([[(n, n + 1, n + 2)] for n in range(2, 11)])


def twins(variant, special, seed=0):
    """A model with the usual ids, and the same model with the new ones."""
    name, changes = VARIANTS[variant]
    usual = build(name, len(NEW), seed, sharpen=3, **changes)
    other = build(name, len(NEW), special=special, **changes)
    counts = torch.arange(len(NEW), 0, -1)  # The special tokens are the commonest.
    usual.set_word_counts(counts, counts / 20)
    other.set_word_counts(counts[OLD], counts[OLD] / 20)
    with torch.no_grad():
        for key, weight in other.named_parameters():
            theirs = usual.get_parameter(key)
            weight.copy_(theirs[OLD] if len(theirs) == len(NEW) else theirs)
            if key.endswith("table.weight"):
                weight[special.start] = theirs[0]
    return usual, other


def in_old_ids(sentences):
    return [tuple(OLD[token] for token in ids) for ids in sentences]


def assert_same_captions(usual, other, features, **changes):
    settings = DecodeSettings(max_words=5, **changes)

    def decoded(models, as_words):
        run = SimpleNamespace(cider=CIDER, lexicon=SimpleNamespace(as_words=as_words))
        return decode(encode(models, features, settings.weights), settings, run)

    expected, found = decoded(usual, list), decoded(other, in_old_ids)
    for ours, theirs in zip(found, expected, strict=True):
        assert in_old_ids(h.ids for h in ours) == [h.ids for h in theirs]
        assert [h.score for h in ours] == pytest.approx([h.score for h in theirs], abs=1e-3)
    return [[image[0] for image in captions] for captions in (expected, found)]


@pytest.mark.parametrize("special", SPECIALS.values(), ids=SPECIALS)
@pytest.mark.parametrize("variant", MODELS)
def test_every_model_in_every_search(variant, special, monkeypatch):
    models, features = twins(variant, special), random_features()
    for changes in SEARCHES:
        best = assert_same_captions(models[:1], models[1:], features, **changes)
    results = []
    for model, captions in zip(models, best, strict=True):
        ensembles, decoder = encode([model], features), model.decoders[0]
        sentences = Sentences.of([[caption.ids] for caption in captions], model.special)
        _, own_loss = decoder(decoder.prepare(model(features)), sentences)
        looked = model.has_attention and attention_weights(ensembles, features, captions)
        results.append([token_log_probs(ensembles, captions), own_loss, looked])
    assert_close(*results, atol=1e-3, rtol=1e-3)
    monkeypatch.setattr(devices, "ARITHMETIC_BOUND", set())
    assert_same_captions(models[:1], models[1:], features, **SEARCHES[0])


@pytest.mark.parametrize("special", SPECIALS.values(), ids=SPECIALS)
def test_an_ensemble(special):
    usual, other = zip(twins("lbpf", special), twins("bitmulv-both-2", special, 1), strict=True)
    for changes in SEARCHES:
        assert_same_captions(usual, other, random_features(), weights=(1, 2), **changes)


@pytest.mark.parametrize("variant", ["lbpf", "bitmulv-both-2"])
def test_a_captured_search(variant, cuda):
    usual, other = ([model.to(cuda)] for model in twins(variant, SPECIALS["own-start"]))
    for changes in SEARCHES[::3]:
        assert_same_captions(usual, other, random_features(device=cuda), capture=True, **changes)


@pytest.mark.parametrize("special", SPECIALS.values(), ids=SPECIALS)
@pytest.mark.parametrize("bound", [{"cpu"}, set()], ids=["cpu", "accelerator"])
def test_samples_hold_no_special_token_and_are_never_empty(special, bound, monkeypatch):
    monkeypatch.setattr(devices, "ARITHMETIC_BOUND", bound)
    _, model = twins("updown", special)
    model.decoders[0].logit1.bias.data[NEW[:2]] += 3
    settings = DecodeSettings(method="sample", samples=50, max_words=3)
    drawn = [h.ids for image in generate([model], random_features(), settings) for h in image]
    assert {*map(len, drawn)} == {1, 2, 3}
    assert {token for ids in drawn for token in ids} == {*NEW[2:]}
