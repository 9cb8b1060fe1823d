"""The automaton, against a plain reading of every sentence that a tiny model can write."""

import itertools
import random
import re
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from captioner import devices
from captioner.decoding.ensemble import Ensemble, encode
from captioner.decoding.generation import decode, generate
from captioner.decoding.settings import DecodeSettings, Rules
from captioner.decoding.steering import Steering
from captioner.names.best import BestNames
from captioner.text.codec import Name, WordCodec
from captioner.text.subwords import SubwordCodec
from captioner.text.vocabulary import oriented
from extract.base.errors import SettingsError
from extract.base.settings import with_changes
from tests.captioner.decoding.test_without_torch import Table, in_numpy
from tests.support.models import build, random_features

WORDS = WordCodec().with_tokens(["a", "on", "sea", "cat"])
PIECES = SubwordCodec.learn(["A a on cat s ,"], 99, 1, [" cat", " A", " a", " on"])
PIECES = PIECES.with_tokens([" A", " on", " cat", "s", ","])
NAMES = [Name("oar", "oars", "a pair of"), Name("gnu", "gnus", "a"), Name("Sea cat", "cats", "an")]
WRITABLE = {
    WORDS: ["a", "cat", "sea", "sea cat", "on a", "cat cat"],
    PIECES: ["A", "cat", "cats", "on cat", "A cats", "ons"],
}
BANNED = ["a", "an", "CAT", "cats", "sea cat", "cat on", "on an", "of oar", "pair", "on cats"]
MANY = WordCodec().with_tokens([f"w{n}" for n in range(200)])


def has(text, phrase, where=re.search):
    return bool(where(rf"\b{phrase}\b", text, re.IGNORECASE))


def obeys(ids, codec, steering, settings):
    text, opening = codec.decode(ids), steering.start_with
    begins = [*ids[: len(codec.encode(opening))]] == codec.encode(opening)
    return (
        (not opening or (begins and has(text, opening, re.match)))
        and all(has(text, phrase) for phrase in steering.require)
        and not any(has(text, phrase) for phrase in steering.ban)
        and len(text.split()) >= settings.min_words
    )


def logprob(decoder, ids):
    state, total, table = 0, 0.0, decoder.table.numpy()
    for token in (*oriented(ids, decoder.direction), 0):
        total += table[state, token]
        state = (31 * state + token) % 101
    return total


def on_torch(decoder, settings, names, automaton):
    model, way = SimpleNamespace(special=WORDS.special), decoder.direction
    ensemble = Ensemble(way, [(decoder, None)], len(names), torch.device("cpu"), [model], (), names)
    return decode({way: ensemble}, settings, None, automaton)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("plain", WRITABLE, ids=["words", "subwords"])
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_wide_beam_is_exhaustive_search_and_any_search_obeys(direction, plain, named):
    chance, first, solved = random.Random(0), len(plain.vocabulary), 0
    codec, size = plain.with_names(NAMES), first + 4 * named
    names = BestNames([2, 0], [0.6, 0.4], first) if named else BestNames()
    every = [ids for n in (1, 2, 3) for ids in itertools.product(range(2, size), repeat=n)]
    for case in range(25):
        steering = Steering(
            start_with=chance.choice(["", "", *WRITABLE[plain][:4]]),
            require=chance.sample(WRITABLE[plain], chance.choice([0, 1, 1, 2])),
            ban=chance.sample(BANNED, chance.randint(1, 2)),
        )
        settings = DecodeSettings(beam=1000, max_words=3, min_words=chance.choice([0, 0, 2, 3]))
        try:
            automaton = steering.automaton(settings, codec)
        except SettingsError as error:
            assert re.search("also asked for|needs decode.max_words", str(error))
            continue
        decoder = Table(case, direction, size, 1)
        expected = {names.by_place(ids): logprob(decoder, ids) for ids in every}
        expected = {i: p for i, p in expected.items() if obeys(i, codec, steering, settings)}
        if not expected:
            with pytest.raises(SettingsError, match="no caption fits"):
                in_numpy(decoder, Rules(settings, codec.special), names, automaton)
            continue
        found = in_numpy(decoder, Rules(settings, codec.special), names, automaton)
        assert {h.ids: h.logprob for h in found} == pytest.approx(expected, abs=1e-4), steering
        solved += 1

        narrow = replace(settings, beam=2, max_words=8, method=chance.choice(["beam", "greedy"]))
        automaton = steering.automaton(narrow, codec)
        found = in_numpy(decoder, Rules(narrow, codec.special), names, automaton)
        assert all(obeys(h.ids, codec, steering, narrow) for h in found)
        assert on_torch(decoder, narrow, [names] * 2, automaton) == [found] * 2
    assert solved >= 8


@pytest.mark.parametrize("accelerator", [False, True])
@pytest.mark.parametrize("name", ["bitmulv", "lbpf"])
def test_a_batch_is_steered_to_unlikely_words_and_is_unchanged_by_an_idle_ban(
    name, accelerator, monkeypatch
):
    if accelerator:
        monkeypatch.setattr(devices, "ARITHMETIC_BOUND", set())
    models, settings = [build(name, 202, sharpen=3)], DecodeSettings(max_words=6)

    def steered(features, **asked):
        automaton = Steering(**asked).automaton(settings, MANY)
        return [
            [h.ids for h in x] for x in decode(encode(models, features), settings, None, automaton)
        ]

    free = generate(models, random_features(), settings)
    assert steered(random_features(), ban="zebra") == [[h.ids for h in image] for image in free]
    asked = {"start_with": "w1 w2", "require": "w3 w4, w5"}
    found = steered(random_features(), **asked)
    assert all(obeys(ids, MANY, Steering(**asked), settings) for image in found for ids in image)
    assert steered(random_features(keep=[1]), **asked) == [found[1]]


def test_samples_are_drawn_among_what_is_allowed():
    settings = DecodeSettings(method="sample", samples=1000, max_words=2, direction="forward")
    decoder, steering = Table(1, "forward", 6, 1), Steering(start_with="on", ban="cat")
    drawn = in_numpy(
        decoder, Rules(settings, WORDS.special), None, steering.automaton(settings, WORDS)
    )
    counts = Counter((*h.ids, 0)[:2] for h in drawn)
    allowed, expected = [0, 2, 3, 4], decoder.table[3, [0, 2, 3, 4]].softmax(0).tolist()
    assert counts.keys() <= {(3, token) for token in allowed}
    assert [counts[3, token] / 1000 for token in allowed] == pytest.approx(expected, abs=0.05)


def test_a_script_without_spaces_is_steered_by_characters():
    codec = SubwordCodec.learn(["一只狗猫"], 9, 9).with_tokens([" 一", "只", "狗", "猫"])
    settings = DecodeSettings(max_words=5)
    automaton = Steering(require="狗", ban="只猫").automaton(settings, codec)
    found = in_numpy(Table(0, "forward", 6, 1), Rules(settings, codec.special), None, automaton)
    assert all("狗" in codec.decode(h.ids) and "只猫" not in codec.decode(h.ids) for h in found)


def test_the_last_letter_of_a_word_is_not_an_article():
    assert PIECES.with_tokens([" pizz", "a"]).with_names(NAMES).decode([2, 3, 9]) == "pizza cats"


@pytest.mark.parametrize(
    ("asked", "changes", "message"),
    [
        ({"require": "gnu"}, {}, "--require 'gnu'.* lacks 'gnu'.*--prefix"),
        ({"start_with": "a dog"}, {}, "--start-with 'a dog'.* lacks 'dog'"),
        ({"require": "!"}, {}, "lacks '!'"),
        ({"require": "sea cat", "ban": "Cat"}, {}, "--ban forbids 'sea cat'"),
        ({"require": "sea cat"}, {"max_words": 1}, "decode.max_words=2"),
        ({"require": "cat"}, {"method": "sample"}, "decode.method=beam"),
        ({"start_with": "a"}, {"method": "sample"}, "decode.direction=forward"),
        ({}, {"min_words": 19}, "min_words must be"),
    ],
)
def test_what_cannot_be_written_is_an_error_that_says_what_to_do(asked, changes, message):
    with pytest.raises(SettingsError, match=message):
        Steering(**asked).automaton(
            with_changes(DecodeSettings(), changes), WORDS.with_names(NAMES)
        )


def test_with_nothing_asked_there_is_no_automaton():
    assert Steering(prefix="ohwx", ban=[" "]).automaton(DecodeSettings(), WORDS) is None
