"""The objectives' losses and gradients, mostly on a policy whose every derivative is known."""

import math
from random import Random

import pytest
import torch
from pycocoevalcap.cider.cider_scorer import CiderScorer
from torch import nn
from torch.testing import assert_close

from captioner.data.packing import Sentences
from captioner.decoding.ensemble import encode
from captioner.decoding.generation import generate
from captioner.decoding.settings import DecodeSettings
from captioner.metrics.cider import CiderD
from captioner.models import CaptionModel, Decoder, ModelSettings, Sizes
from captioner.models.interface import Prediction, Step
from captioner.recipes import load_recipe
from captioner.recipes.settings import CrossEntropySettings, SelfCriticalSettings, StageSettings
from captioner.text.vocabulary import oriented
from captioner.training.objectives.cross_entropy import CrossEntropy, with_sampled_inputs
from captioner.training.objectives.loss import BatchLoss, count_terms
from captioner.training.process_group import ProcessGroup
from captioner.training.rewards import Samples
from captioner.training.schedules import learning_rate, validation_due
from captioner.training.updater import Updater
from tests.support.models import CPU, END, UNKNOWN, build, random_features, stepwise
from tests.support.objectives import cider_reward, self_critical_on

WORDS = ["a", "dog", "runs", "cat"]
REFERENCES = {
    "one": [(2, 3, 4, END), (3, 4, END)],
    "two": [(2, 5, END), (5, 4, 2, END)],
    "three": [(4, 4, 3, END)],
}
KEYS = list(REFERENCES)
MAX_WORDS = 4


class Bigrams(Decoder):
    """The next word's logits are a row of a table."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(6, 6))

    def prepare(self, memory):
        return None

    def forward(self, context, sentences):
        return Prediction(self.table[sentences.inputs])

    def start(self, context, rows):
        return {}

    def step(self, context, state, tokens, rows, options):
        return Step(self.table[tokens].log_softmax(-1), state, None)


class ToyPolicy(CaptionModel):
    def __init__(self):
        super().__init__(ModelSettings(), Sizes(0, {}))
        self.decoders.extend([Bigrams(), Bigrams()])

    def encode(self, features):
        return None


def official_reward(key, words):
    """pycocoevalcap's CIDEr-D, with the end token written as a word."""
    scorer = CiderScorer()
    for references in REFERENCES.values():
        scorer += " ".join(map(str, (*words, END))), [" ".join(map(str, r)) for r in references]
    return scorer.compute_score()[1][KEYS.index(key)]


def batch_of(model, baseline, **changes):
    settings = SelfCriticalSettings(baseline=baseline, samples=3, **changes)
    objective = self_critical_on(WORDS, REFERENCES, settings, MAX_WORDS)
    with torch.no_grad():
        return objective.prepare(model, KEYS, random_features(), 0)


def drawn_sentences(sentences):
    """[image][sample], in the decoder's order."""
    flat = [tuple(t[t != END].tolist()) for t in sentences.targets.split(sentences.lengths)]
    return [flat[n : n + 3] for n in range(0, 9, 3)]


def policy(table, previous, first):
    logits = table[previous].detach().clone()
    logits[[UNKNOWN, END] if first else [UNKNOWN]] = -math.inf
    return logits.softmax(0)


def greedy(table):
    words = []
    while len(words) < MAX_WORDS:
        word = policy(table, words[-1] if words else END, not words).argmax().item()
        if word == END:
            break
        words.append(word)
    return tuple(words)


@pytest.mark.parametrize("average", ["words", "sentences"])
@pytest.mark.parametrize("baseline", ["greedy", "beam", "others"])
def test_self_critical_gradient(baseline, average):
    torch.manual_seed(1)
    model = ToyPolicy()
    batch = batch_of(model, baseline, average=average)
    BatchLoss(model)(batch, count_terms(model, [batch])).backward()
    for direction, decoder in model.directions.items():
        expected, tokens = torch.zeros(6, 6), 0
        for key, samples in zip(KEYS, drawn_sentences(batch.sentences[direction]), strict=True):
            rewards = [official_reward(key, oriented(words, direction)) for words in samples]
            for words, reward in zip(samples, rewards, strict=True):
                base = {
                    "greedy": official_reward(key, oriented(greedy(decoder.table), direction)),
                    "beam": sum(rewards) / 3,
                    "others": (sum(rewards) - reward) / 2,
                }[baseline]
                sampled = words if len(words) == MAX_WORDS else (*words, END)  # else it is forced
                for at, (previous, word) in enumerate(zip((END, *words), sampled, strict=False)):
                    slope = torch.eye(6)[word] - policy(decoder.table, previous, at == 0)
                    expected[previous] -= (reward - base) * slope
                    tokens += 1
        assert expected[2:, END].abs().max() > 1e-3  # the end token is learned too
        assert_close(decoder.table.grad, expected / {"words": tokens, "sentences": 9}[average] / 2)


def test_an_end_token_that_the_length_limit_forced_is_not_learned():
    torch.manual_seed(0)
    model = ToyPolicy()
    for decoder in model.decoders:
        decoder.table.data[:, END] = -1e4  # never drawn, so its probability has no gradient
    batch = batch_of(model, "others")
    terms = count_terms(model, [batch])
    BatchLoss(model)(batch, terms).backward()
    assert terms["forward"] == terms["backward"] == 9 * MAX_WORDS
    for decoder in model.decoders:
        assert decoder.table.grad.any() and not decoder.table.grad[:, END].any()


def test_rewards_are_computed_once_the_forward_pass_is_queued():
    model, events = ToyPolicy(), []
    for decoder in model.decoders:
        decoder.register_forward_hook(lambda *_: events.append("forward"))

    def reward(samples):
        events.append("reward")
        return [1.0] * sum(map(len, samples.ids))

    objective = self_critical_on(WORDS, REFERENCES, SelfCriticalSettings(), MAX_WORDS, reward)
    updater = Updater(model, StageSettings(), "float32", ProcessGroup(CPU))
    result = updater.step(objective, [(KEYS, random_features())], 0, 1e-3)
    assert events == ["forward", "forward", "reward"]
    assert result.sums["reward"] == result.sums["sentences"] == 30


@pytest.mark.parametrize("seed", range(20))
def test_a_batch_of_rewards_equals_them_one_by_one(seed):
    random = Random(seed)

    def sentences(least):
        lengths = [random.randrange(9) for _ in range(random.randint(least, 4))]
        return [random.choices(range(2 + seed % 5), k=length) for length in lengths]

    references, candidates = ([sentences(least) for _ in range(6)] for least in (1, 0))
    cider = CiderD.from_corpus(references[1:])
    expected = [
        cider.score(words, image)
        for found, image in zip(candidates, references, strict=True)
        for words in found
    ]
    assert cider.score_batch(candidates, references).tolist() == pytest.approx(expected, abs=1e-12)


def test_logged_reward_length_and_bad_endings():
    torch.manual_seed(2)
    batch = batch_of(ToyPolicy(), "others")
    batch.advantages()
    drawn = [
        (key, oriented(words, direction))
        for direction, sentences in batch.sentences.items()
        for key, samples in zip(KEYS, drawn_sentences(sentences), strict=True)
        for words in samples
    ]
    assert batch.sums == {
        "sentences": 18,
        "reward": pytest.approx(sum(official_reward(*pair) for pair in drawn)),
        "words": sum(len(words) for _, words in drawn),
        "bad_endings": sum(words[-1] == 2 for _, words in drawn),
    }


def test_a_sentence_cut_short_loses_the_end_tokens_reward():
    reward = cider_reward(WORDS, REFERENCES)
    ends_well, cut_short = reward(Samples(["one"], (), {}, [[(3, 4), (2, 3)]], None))
    assert ends_well == pytest.approx(official_reward("one", (3, 4)))
    assert cut_short < ends_well


@pytest.mark.parametrize("weight", [1.0, 0.25])
def test_predict_forward_adds_its_second_heads_cross_entropy_on_the_samples(weight):
    model = build("lbpf", vocabulary=6, sharpen=2)
    batch = batch_of(model, "greedy", auxiliary_weight=weight)
    batch.advantages()["forward"].zero_()
    loss = BatchLoss(model)(batch, count_terms(model, [batch]))
    terms = []
    for image, samples in enumerate(drawn_sentences(batch.sentences["forward"])):
        for words in samples:
            features = random_features(keep=[image])
            mixed, p2 = (stepwise([model], features, words, lookahead=n).exp() for n in (1, 0))
            p3 = (mixed - p2)[1:]
            later = (*words, END)[1:MAX_WORDS]
            terms += [-row[y].log() for row, y in zip(p3, later, strict=False)]
    assert_close(loss.detach(), weight * sum(terms) / len(terms))


def test_predict_forward_draws_from_its_first_head_alone():
    model = build("lbpf", vocabulary=6, sharpen=2)

    def beam(lookahead):
        settings = DecodeSettings(max_words=MAX_WORDS, lookahead=lookahead)
        return [{h.ids for h in image} for image in generate([model], random_features(), settings)]

    drawn = drawn_sentences(batch_of(model, "beam").sentences["forward"])
    assert [*map(set, drawn)] == beam(0) != beam(0.5)


def test_lbpfs_paper_recipe_sums_each_sample_and_averages_the_second_head():
    """Eq. 17 to 19, from the probabilities that decoding gives step by step."""
    paper = load_recipe("lbpf", "paper").settings.scst
    model = build("lbpf", vocabulary=6, sharpen=2)
    batch = batch_of(
        model, "greedy", average=paper.average, auxiliary_weight=paper.auxiliary_weight
    )
    gains, policy_terms, ahead_terms = iter(batch.advantages()["forward"]), [], []
    for image, samples in enumerate(drawn_sentences(batch.sentences["forward"])):
        for words in samples:
            features, tokens = random_features(keep=[image]), (*words, END)[:MAX_WORDS]
            mixed, p2 = (stepwise([model], features, words, lookahead=n).exp() for n in (1, 0))
            drawn = p2.clone()
            drawn[:, UNKNOWN], drawn[0, END] = 0, 0
            log_p = sum((row[y] / row.sum()).log() for row, y in zip(drawn, tokens, strict=False))
            policy_terms.append(-next(gains) * log_p)
            later = zip((mixed - p2)[1:], tokens[1:], strict=False)
            ahead_terms += [-row[y].log() for row, y in later]
    assert abs(sum(policy_terms)) > 0.1
    expected = sum(policy_terms) / 9 + sum(ahead_terms) / len(ahead_terms)
    assert_close(BatchLoss(model)(batch, count_terms(model, [batch])).detach(), expected)


def test_cross_entropy_smooths_its_labels_as_its_settings_say():
    model, captions = ToyPolicy(), {key: [(2, 3)] for key in KEYS}
    objective = CrossEntropy(CrossEntropySettings(label_smoothing=0.3), captions)
    batch = objective.prepare(model, KEYS, random_features(), 0)
    terms = []
    for decoder, words in zip(model.decoders, [(2, 3), (3, 2)], strict=True):
        rows = decoder.table.log_softmax(1)[[END, *words]]
        terms.append(-0.7 * rows[range(3), [*words, END]].mean() - 0.3 * rows.mean())
    assert_close(BatchLoss(model)(batch, count_terms(model, [batch])), sum(terms) / 2)


@pytest.mark.parametrize("probability", [0.0, 0.3, 1.0])
def test_scheduled_sampling_feeds_back_the_models_own_words(probability):
    model = ToyPolicy()
    model.decoders[0].table.data = 100 * torch.eye(6).roll(1, 1)  # always the next id
    sentences = Sentences.of([[(5,) * 4] * 100, [(5,) * 2], [(5,) * 3] * 50], model.special)
    torch.manual_seed(0)
    with torch.no_grad():
        mixed = with_sampled_inputs(
            encode([model], random_features())["forward"], sentences, probability
        )
    later, changed = sentences.positions > 0, mixed.inputs != sentences.inputs
    assert torch.equal(mixed.targets, sentences.targets)
    assert not changed[~later].any()
    assert torch.equal(mixed.inputs[changed], (mixed.inputs.roll(1)[changed] + 1) % 6)
    assert changed[later].float().mean().item() == pytest.approx(probability, abs=0.06)


def test_scheduled_sampling_rises_in_steps_to_its_limit():
    objective = CrossEntropy(CrossEntropySettings(sampling_increase=0.05), {})
    probabilities = [objective.sampling_probability(epoch) for epoch in (0, 4, 5, 14, 99)]
    assert probabilities == pytest.approx([0, 0, 0.05, 0.1, 0.25])


@pytest.mark.parametrize(
    ("settings", "step", "plateaus", "factor"),
    [
        ({"decay": 0.65}, 299, 0, 1),
        ({"decay": 0.65}, 300, 0, 0.65),
        ({"decay": 0.65}, 650, 5, 0.65**2),
        ({"schedule": "plateau", "decay": 0.5}, 650, 3, 0.125),
        ({"schedule": "noam", "warmup_steps": 100}, 24, 0, 0.25),
        ({"schedule": "noam", "warmup_steps": 100}, 399, 0, 0.5),
        ({"schedule": "cosine", "warmup_steps": 200}, 99, 0, 0.5),
        ({"schedule": "cosine", "warmup_steps": 200}, 600, 0, 0.5),
    ],
)
def test_learning_rates(settings, step, plateaus, factor):
    stage = StageSettings(epochs=10, learning_rate=2.0, **settings)
    assert learning_rate(stage, step, 100, plateaus) == pytest.approx(2 * factor)


def test_validation_every_half_epoch():
    stage = StageSettings(validations_per_epoch=2)
    assert [step for step in range(15) if validation_due(stage, step, 7)] == [4, 7, 11, 14]
    seldom = StageSettings(validation_steps=10)
    assert [step for step in range(20) if validation_due(seldom, step, 3)] == [9, 18]
