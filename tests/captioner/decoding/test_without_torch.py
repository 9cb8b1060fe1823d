"""The numpy search gives what torch's does."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from captioner import devices
from captioner.decoding import search, without_torch
from captioner.decoding.ensemble import Ensemble
from captioner.decoding.generation import search_all
from captioner.decoding.settings import DecodeSettings, Rules
from captioner.models.interface import Step
from captioner.names.best import BestNames
from captioner.text.vocabulary import SpecialIds, Vocabulary


class Table:
    """A decoder for either search, whose next word depends on a hash of all those before it."""

    def __init__(self, seed, direction, words, mass):
        logits = 2 * torch.randn(101, words, generator=torch.Generator().manual_seed(seed))
        self.table, self.direction = logits.log_softmax(1) + np.log(mass), direction
        self.predicts_ahead = mass > 1

    def reserve(self, context, steps):
        return context

    def start(self, context=None, rows=None):
        return np.zeros(1, int) if rows is None else {"hash": torch.zeros(len(rows), dtype=int)}

    def step(self, *arguments):
        if len(arguments) == 3:
            state, parents, tokens = arguments
            state = (31 * state[parents] + tokens) % 101
            return self.table.numpy()[state], state
        state = (31 * arguments[1]["hash"] + arguments[2]) % 101
        return Step(self.table[state], {"hash": state}, None)


def in_numpy(decoder, rules, names=None, automaton=None):
    stepper = without_torch.Stepper(decoder.direction, decoder.start(), decoder.step)
    chance = np.random.default_rng(0)
    return without_torch.search(stepper, rules, chance, [names or BestNames()], automaton)[0]


@pytest.mark.parametrize("seed", range(10))
def test_beams_and_greedy_sentences_are_the_same(seed, monkeypatch):
    chance = random.Random(seed)
    if seed % 2:
        monkeypatch.setattr(devices, "ARITHMETIC_BOUND", set())
    for case in range(30):
        settings = DecodeSettings(
            method=chance.choice(["beam", "beam", "greedy"]),
            beam=chance.choice([1, 2, 3, 5, 9]),
            max_words=chance.randint(1, 9),
            length_penalty=chance.choice([0, 0.7, 2]),
            block_trigrams=chance.random() < 0.5,
        )
        direction, mass = chance.choice(["forward", "backward"]), chance.choice([1, 1.5])
        size = chance.choice([4, 6, 20])
        start, end, unknown = chance.sample(range(size), 3)
        special = SpecialIds(chance.choice([start, end]), end, chance.choice([unknown, None]))
        decoder = Table(30 * seed + case, direction, size, mass)
        model = SimpleNamespace(special=special, written_ids=size)
        ensemble = Ensemble(direction, [(decoder, None)], 1, torch.device("cpu"), [model])
        [expected] = search_all({direction: ensemble}, settings)[direction]
        found = in_numpy(decoder, Rules(settings, special, mass > 1))
        assert all(0 < len(h.ids) <= settings.max_words for h in found)
        assert not {token for h in found for token in h.ids} & {*special}
        assert [h.ids for h in found] == [h.ids for h in expected], settings
        assert [h.logprob for h in found] == pytest.approx([h.logprob for h in expected], abs=1e-4)


@pytest.mark.parametrize(
    "changes", [{}, {"temperature": 0.5, "top_k": 3}, {"top_p": 0.6}, {"top_k": 4, "top_p": 0.8}]
)
def test_samples_come_from_the_same_distribution(changes):
    settings = DecodeSettings(method="sample", samples=1000, max_words=1, **changes)
    decoder = Table(0, "forward", 8, 1)
    first = decoder.table[:1].clone()
    first[:, :2] = -torch.inf  # The end token and the unknown word cannot come first.
    expected = search.truncated(first, settings)[0].numpy()
    assert without_torch.truncated(first[0].numpy(), settings) == pytest.approx(expected, abs=1e-6)
    drawn = in_numpy(decoder, Rules(settings, Vocabulary.special))
    shares = np.bincount([h.ids[0] for h in drawn], minlength=8) / len(drawn)
    assert shares == pytest.approx(expected, abs=0.05)
