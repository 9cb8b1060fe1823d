"""The papers' equations, written out again in plain tensor operations."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from captioner.data.packing import Sentences
from captioner.decoding.generation import generate
from captioner.decoding.settings import DecodeSettings
from captioner.models import Sizes, architecture
from captioner.recipes import load_recipe
from captioner.text.vocabulary import Vocabulary
from captioner.training.objectives.loss import BatchLoss, MicroBatch, count_terms
from extract.store import ViewInfo
from tests.support.models import END, build, random_features, stepwise, teacher_forced

WORDS = (4, 2, 7, 3)


@pytest.mark.parametrize(
    ("name", "tokens", "count"),
    [
        ("updown", 9488, 52_125_025),
        ("lb", 9488, 52_637_025),
        ("pf", 9488, 61_622_513),
        ("lbpf", 9488, 62_134_513),
        ("aoanet", 10370, 87_369_858),
        ("transformer", 9488, 54_914_832),
    ],
)
def test_parameter_counts(name, tokens, count):
    recipe = load_recipe(name, "paper")
    with torch.device("meta"):
        model = architecture(recipe.architecture).Model(
            recipe.settings.model, Sizes(tokens, {"regions": ViewInfo(2048, "float32", {})})
        )
    assert sum(parameter.numel() for parameter in model.parameters()) == count


def lbpf_by_hand(model, regions, words, *, detach=True, carry_h3=False):
    """p2 and p3 [T, vocabulary] for one sentence."""
    decoder = model.decoders[0]
    attention, cell = decoder.attention, decoder.language_lstm

    def lstm2(*inputs):
        weights = {"weight_ih": cell.from_input.weight, "weight_hh": cell.from_hidden.weight}
        weights |= {"bias_ih": cell.from_input.bias, "bias_hh": cell.from_hidden.bias}
        return torch.func.functional_call(nn.LSTMCell(32, 16), weights, inputs)

    v = model.projection[0](regions).relu()
    mean = model.mean_projection[0](regions.mean(0)).relu()
    from_h2, from_h1 = decoder.recurrent_gates.weight.chunk(2, 1)
    lstm1 = {
        "weight_ih": torch.cat([from_h2, decoder.mean_gates.weight, decoder.word_gates.weight], 1),
        "weight_hh": from_h1,
        "bias_ih": decoder.mean_gates.bias,
        "bias_hh": decoder.recurrent_gates.bias,
    }

    def attend(h, previous):
        inside = attention.key(v) + attention.query(h)
        if decoder.look_back:
            inside = inside + decoder.look_back.weight @ (previous.detach() if detach else previous)
        return attention.score(inside.tanh())[:, 0].softmax(0) @ v

    h1 = c1 = h2 = c2 = att1 = att2 = torch.zeros(16)
    p2, p3 = [], []
    for token in (END, *words):
        word = decoder.embedding[0].table.weight[token].relu()
        inputs = torch.cat([h2, mean, word]), (h1, c1)
        h1, c1 = torch.func.functional_call(nn.LSTMCell(48, 16), lstm1, inputs)
        att1 = attend(h1, att1)
        h2, c2 = lstm2(torch.cat([h1, att1]), (h2, c2))
        p2.append(decoder.logit1(h2).softmax(0))
        if decoder.predicts_ahead:
            att2 = attend(h2, att2)
            h3, c3 = lstm2(torch.cat([h2, att2]), (h2, c2))
            p3.append(decoder.logit2(h3).softmax(0))
            h2, c2 = (h3, c3) if carry_h3 else (h2, c2)
    return torch.stack(p2), torch.stack(p3) if p3 else None


def loss_by_hand(model, captions, **options):
    first, second = [], []
    for image, sentences in enumerate(captions):
        for words in sentences:
            regions = random_features(keep=[image])["regions"].rows
            p2, p3 = lbpf_by_hand(model, regions, words, **options)
            targets = (*words, END)
            first += [-p2[t, y].log() for t, y in enumerate(targets)]
            if p3 is not None:
                second += [-p3[t, y].log() for t, y in enumerate(targets[1:])]
    return sum(first) / len(first) + (sum(second) / len(second) if second else 0)


def our_loss(model, captions, **options):
    sentences = {
        name: Sentences.of(captions, Vocabulary.special, name) for name in model.directions
    }
    batch = MicroBatch(random_features(keep=range(len(captions))), sentences, **options)
    return BatchLoss(model)(batch, count_terms(model, [batch]))


def gradient(loss, model):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])


@pytest.fixture
def lbpf():
    return build("lbpf", sharpen=3, views="regions")


@pytest.mark.parametrize("name", ["updown", "lb", "pf", "lbpf"])
def test_loss_and_gradient_of_the_updown_family(name):
    model, captions = build(name, sharpen=3, views="regions"), [[WORDS, (5,)], [(6, 8)]]
    ours, theirs = our_loss(model, captions), loss_by_hand(model, captions)
    assert_close(ours, theirs)
    assert_close(gradient(ours, model), gradient(theirs, model))


def test_no_gradient_flows_through_the_looked_back_vector(lbpf):
    ours = gradient(our_loss(lbpf, [[WORDS]]), lbpf)
    assert_close(ours, gradient(loss_by_hand(lbpf, [[WORDS]]), lbpf))
    assert (ours - gradient(loss_by_hand(lbpf, [[WORDS]], detach=False), lbpf)).abs().max() > 1e-3


@pytest.mark.parametrize("normalise", [False, True])
def test_inference_adds_the_previous_p3_and_does_not_carry_h3(lbpf, normalise):
    features = random_features(keep=[1])
    ours = stepwise([lbpf], features, WORDS, lookahead=0.5, normalise_lookahead=normalise).exp()

    def mixed(**options):
        p2, p3 = lbpf_by_hand(lbpf, features["regions"].rows, WORDS, **options)
        return torch.cat([p2[:1], (p2[1:] + 0.5 * p3[:-1]) / (1.5 if normalise else 1)])

    assert_close(ours, mixed())
    assert (ours - mixed(carry_h3=True)).abs().max() > 1e-3


def test_p3_follows_its_beam(lbpf):
    found = generate([lbpf], random_features(), DecodeSettings(beam=5, max_words=5))
    for image, hypotheses in enumerate(found):
        for hypothesis in hypotheses:
            regions = random_features(keep=[image])["regions"].rows
            p2, p3 = (p.tolist() for p in lbpf_by_hand(lbpf, regions, hypothesis.ids))
            targets = enumerate((*hypothesis.ids, END))
            expected = sum(
                math.log(p2[t][y] + (0.5 * p3[t - 1][y] if t else 0)) for t, y in targets
            )
            assert hypothesis.logprob == pytest.approx(expected, abs=1e-4)


def test_a_lookahead_of_zero_is_decoding_without_predict_forward(lbpf):
    look_back = build("lb", views="regions")
    look_back.load_state_dict({k: v for k, v in lbpf.state_dict().items() if "logit2" not in k})
    settings = DecodeSettings(lookahead=0, max_words=5)
    without = generate([look_back], random_features(), settings)
    assert generate([lbpf], random_features(), settings) == without
    assert generate([lbpf], random_features(), DecodeSettings(max_words=5)) != without


def attention_by_torch(attention, queries, source, mask=None):
    width = queries.shape[1]
    reference = nn.MultiheadAttention(width, attention.heads)
    reference.in_proj_weight.data = torch.cat([attention.query.weight, attention.key_value.weight])
    reference.in_proj_bias.data = torch.cat([attention.query.bias, attention.key_value.bias])
    reference.out_proj.weight.data, reference.out_proj.bias.data = (
        torch.eye(width),
        torch.zeros(width),
    )
    return attention.output(reference(queries, source, source, attn_mask=mask)[0])


def aoa_by_hand(gate, attended, query):
    information, gating = gate.information_and_gate(torch.cat([attended, query], -1)).chunk(2, -1)
    return information * gating.sigmoid()


def bitmulv_by_hand(model, features, words, decoder):
    r, g = (model.projections[view][0](features[view].rows) for view in ("regions", "grid"))
    for layer in model.encoder:
        attended = attention_by_torch(layer.attention, r, g)
        r = layer.fusion.add.norm(r + aoa_by_hand(layer.fusion.gate, attended, r))
    tokens = [END, *words]
    waves = [
        [(math.cos if i % 2 else math.sin)(t / 10000 ** (i // 2 * 2 / 16)) for i in range(16)]
        for t in range(len(tokens))
    ]
    s = model.embedding.table.weight[tokens] * 4 + torch.tensor(waves)
    later = torch.ones(len(tokens), len(tokens), dtype=torch.bool).triu(1)
    for layer in decoder.layers:
        a = layer.add.norm(s + attention_by_torch(layer.self_attention, s, s, later))
        attended = attention_by_torch(layer.image_attention, a, r)
        s = layer.fusion.add.norm(a + aoa_by_hand(layer.fusion.gate, attended, a))
    return decoder.output(s).log_softmax(-1)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_bitmulv_loss_is_the_mean_of_both_directions(smoothing):
    model, captions = build("bitmulv", feature_norm=False, encoder_layers=2), [[WORDS], [(5, 6)]]
    terms = []
    for decoder, order in zip(model.decoders, (1, -1), strict=True):
        for image, [words] in enumerate(captions):
            log_probs = bitmulv_by_hand(
                model, random_features(keep=[image]), words[::order], decoder
            )
            for row, target in zip(log_probs, (*words[::order], END), strict=True):
                terms.append(-(1 - smoothing) * row[target] - smoothing * row.mean())
    assert_close(our_loss(model, captions, label_smoothing=smoothing), sum(terms) / len(terms))


@pytest.mark.parametrize("name", ["att2in", "att2all"])
def test_att2in_and_att2all(name):
    model, features = build(name, views="regions", sharpen=2), random_features(keep=[1])
    decoder, v = model.decoders[0], model.projection(features["regions"].rows)
    h = c = torch.zeros(16)
    expected = []
    for token in (END, *WORDS):
        energy = (decoder.attention.key(v) + decoder.attention.query(h)).tanh()
        seen = decoder.attention.score(energy)[:, 0].softmax(0) @ v
        parts = decoder.from_word(decoder.embedding.table.weight[token]) + decoder.from_hidden(h)
        gates, pieces = parts[:48], parts[48:] + decoder.from_image(seen)[-32:]
        if name == "att2all":
            gates = gates + decoder.from_image(seen)[:48]
        admit, forget, emit = gates.sigmoid().chunk(3)
        c = forget * c + admit * pieces.view(2, 16).max(0).values
        h = emit * c.tanh()
        expected.append(decoder.output(torch.cat([h, seen]) if name == "att2all" else h))
    assert_close(teacher_forced(model, features, [[WORDS]]), torch.stack(expected).log_softmax(-1))


def test_aoanet():
    model, features = build("aoanet", views="regions", sharpen=2), random_features(keep=[1])

    def norm(x):  # with the gains and biases that it starts with
        return (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6)

    v = model.projection[0](features["regions"].rows).relu()
    for layer in model.refiner:
        y = norm(v)
        v = v + aoa_by_hand(layer.gate, attention_by_torch(layer.attention, y, y), y)
    v, decoder = norm(v), model.decoders[0]
    from_image, from_hidden = decoder.recurrent_gates.weight.chunk(2, 1)
    lstm = nn.LSTMCell(32, 16)
    lstm.weight_ih.data = torch.cat([decoder.word_gates.weight, from_image], 1)
    lstm.weight_hh.data = from_hidden
    lstm.bias_ih, lstm.bias_hh = decoder.word_gates.bias, decoder.recurrent_gates.bias
    h = c = context = torch.zeros(16)
    expected = []
    for token in (END, *WORDS):
        word = decoder.embedding[0].table.weight[token].relu()
        h, c = lstm(torch.cat([word, v.mean(0) + context]), (h, c))
        attended = attention_by_torch(decoder.attention, norm(h)[None], v)[0]
        context = aoa_by_hand(decoder.gate, attended, h)
        expected.append(decoder.output(context).log_softmax(0))
    assert_close(teacher_forced(model, features, [[WORDS]]), torch.stack(expected))
