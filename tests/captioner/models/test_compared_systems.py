"""The compared systems' sizes, and their equations written out again in plain loops."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from captioner.data.graphs.scene_graphs import SceneGraph, SceneGraphs
from captioner.data.packing import Sentences
from captioner.decoding.ensemble import encode
from captioner.decoding.generation import generate
from captioner.decoding.settings import DecodeSettings
from captioner.models import Sizes, architecture
from captioner.models.gcn_lstm import spatial_labels
from captioner.models.interface import Examples, StepOptions
from captioner.models.layers.embedding import sinusoids
from captioner.recipes import load_recipe
from captioner.text.vocabulary import Vocabulary
from extract.base.settings import with_changes
from extract.store import ViewInfo
from tests.support.models import END, build, random_features, stepwise, teacher_forced

WORDS = (4, 2, 7, 4, 3)
FIVE = dict(zip("abcde", (2048, 512, 768, 384, 768), strict=True))


@pytest.mark.parametrize(
    ("name", "changes", "widths", "count"),
    [
        ("lstm-a", {}, {"grid": 2048}, 30_960_912 + 2_049_000),  # and the detector
        ("gcn-lstm", {}, {"regions": 2048}, 71_393_564 + 513),  # our attention's two more biases
        ("gcn-lstm", {"graph": "semantic"}, {"regions": 2048}, 71_412_005 + 513),
        ("sgae", {}, {"regions": 2048}, 110_687_587),
        ("rfnet", {}, {"resnet": 2048, "dinov2": 384, "siglip": 768}, 210_794_721),
        ("rfnet", {"views": [*FIVE]}, FIVE, 402_416_849),
        ("arnet", {}, {"grid": 1536}, 19_175_185),
        ("arnet", {}, {"grid": 2048}, 20_748_049),
        ("m2", {}, {"regions": 2048}, 37_681_152),
        ("transformer", {"predict_forward": True}, {"regions": 2048}, 59_782_176),
    ],
)
def test_parameter_counts(name, changes, widths, count):
    recipe = load_recipe(name, "paper")
    settings = with_changes(recipe.settings.model, changes)
    views = {view: ViewInfo(width, "float32", {}) for view, width in widths.items()}
    with torch.device("meta"):
        model = architecture(recipe.architecture).Model(settings, Sizes(9488, views))
    assert sum(parameter.numel() for parameter in model.parameters()) == count


def shaken(name, **changes):
    model = build(name, **changes)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def predict(model, features, captions):
    decoder = model.decoders[0]
    return decoder(decoder.prepare(model(features)), Sentences.of(captions, Vocabulary.special))


def test_the_attribute_detector_is_a_noisy_or_that_starts_at_the_words_shares():
    model, features = shaken("lstm-a", views="grid", common_words=3), random_features()
    counts = torch.tensor([99, 99, 0, 5, 9, 0, 0, 7, 1, 0, 0])
    model.set_word_counts(counts, counts / 100)
    cells = features["grid"].padded()
    expected = 1 - (1 - model.detector(cells).sigmoid()).prod(1)
    assert_close(model(features).attributes, expected)
    sentences = Sentences.of([[(4, 8), (3,)], [(8, 2)], [(7, 7)]], Vocabulary.special)
    truth = torch.tensor([[1.0, 0, 1], [0, 0, 0], [0, 1, 0]])  # of the words 4, 7 and 3
    assert_close(
        model.own_loss("attributes", Examples(features, sentences, None)),
        torch.nn.functional.binary_cross_entropy(expected, truth, reduction="sum"),
    )
    model.detector.weight.data.zero_()
    assert_close(model(features).attributes[0], torch.tensor([0.09, 0.07, 0.05]))


def label_by_hand(i, j, diagonal):
    def holds(a, b):
        return (a[:2] < b[:2]).all() and (b[2:] < a[2:]).all()

    shared = (np.minimum(i[2:], j[2:]) - np.maximum(i[:2], j[:2]) + 1).clip(0).prod()
    union = (i[2:] - i[:2] + 1).prod() + (j[2:] - j[:2] + 1).prod() - shared
    x, y = (i[:2] + i[2:] - j[:2] - j[2:]) / 2
    if holds(i, j) or holds(j, i):
        return 1 if holds(i, j) else 2
    if shared / union >= 0.5 or x == y == 0:
        return 3
    angle = round(math.degrees(math.atan2(y, x)), 6) % 360 or 360
    return 3 + math.ceil(angle / 45) if math.hypot(x, y) < diagonal / 2 else 0


def test_spatial_labels_follow_the_rules_and_reverse_with_their_edge():
    """On a coarse lattice, so that many angles fall exactly on a sector's edge."""
    boxes = np.sort(np.random.default_rng(0).integers(0, 9, (60, 2, 2)), 1).reshape(60, 4) * 10.0
    labels = spatial_labels(torch.tensor(boxes)[None].float(), torch.tensor([[80.0, 60.0]]))[0]
    expected = torch.tensor([[label_by_hand(i, j, 100) for j in boxes] for i in boxes])
    assert torch.equal(labels, expected.fill_diagonal_(0))
    assert labels.unique().tolist() == [*range(12)]
    reverse = torch.tensor([0, 2, 1, 3, *(4 + k % 8 for k in range(4, 12))])
    assert torch.equal(labels.T, reverse[labels])


def test_the_graph_convolution():
    model = shaken("gcn-lstm", graph="semantic", project=False, mean_messages=False)
    regions, layer = random_features()["regions"], model.graph

    def message(way, v, label):
        gate = (layer.gates[way](v) + layer.label_gates[label - 1]).sigmoid()
        return gate * (layer.messages[way](v) + layer.label_vectors[label - 1])

    total = regions.rows + layer.own_gate(regions.rows).sigmoid() * layer.own(regions.rows)
    for image, subject, other, label in regions.relations.tolist():
        i, j = ((0, 3, 10)[image] + slot for slot in (subject, other))
        total[i] += message(0, regions.rows[j], label)
        total[j] += message(1, regions.rows[i], label)
    assert_close(model({"regions": regions}).vectors.rows, total.relu())


def test_sgae_s_sentence_nodes():
    encoder = shaken("sgae").graph_encoder
    ids = {"man": 0, "horse": 1, "ride": 2, "brown": 3, "big": 4}
    e = dict(zip(ids, table := torch.randn(5, 16), strict=True))
    attributes = ("horse", "big"), ("horse", "brown"), ("man", "unheard-of")
    graph = SceneGraph(("horse", "man"), attributes, (("man", "ride", "horse"),))
    graphs = SceneGraphs.of([SceneGraph(("unheard-of",), (), ()), graph], ids)
    labels = graphs.objects, graphs.relations[:, 1], graphs.attributes[:, 1]
    triple = torch.cat([e["man"], e["horse"], e["ride"]])
    expected = [
        torch.zeros(16),
        (encoder.alone(e["horse"]) + encoder.as_object(triple)) / 2,
        (encoder.alone(e["man"]) + encoder.as_subject(triple)) / 2,
        encoder.relation(triple),
        sum(encoder.attribute(torch.cat([e["horse"], e[a]])) for a in ("big", "brown")) / 2,
    ]
    assert_close(encoder(graphs, *(table[label] for label in labels)), torch.stack(expected))
    assert graphs.packing.mask.sum(1).tolist() == [1, 4]


def test_rfnet_s_margin_loss():
    model, features = shaken("rfnet", common_words=5, margin_weight=3.0), random_features(keep=[1])
    model.set_word_counts(torch.arange(11, 0, -1), torch.zeros(11))
    positive, costs = [2, 0, 1], []  # the words 4, 2 and 3; 7 is not among the commonest five
    for head, thoughts in zip(model.decoders[0].heads, model(features).thoughts, strict=True):
        s = head(thoughts.rows).amax(0)
        costs.append(sum((1 - s[j] + s[i]).relu() for j in positive for i in (3, 4)) / 5)
    assert_close(predict(model, features, [[WORDS]]).auxiliary_loss, 3 * sum(costs) / 3)


def test_arnet_reconstructs_each_earlier_state_without_detaching_it():
    model, features = shaken("arnet"), random_features(keep=[0])
    decoder, sentences = model.decoders[0], Sentences.of([[WORDS]], Vocabulary.special)
    context, reconstructor = decoder.prepare(model(features)), decoder.reconstructor
    hidden = decoder.unroll(context, sentences, StepOptions())
    state, expected = context.first, 0
    for t in range(1, len(hidden)):
        state = reconstructor.lstm(hidden[t : t + 1], state)
        guess = torch.nn.functional.leaky_relu(reconstructor.output(state[0]), 0.01)
        expected += 0.005 * (guess - hidden[t - 1]).square().sum()
    found = predict(model, features, [[WORDS]]).auxiliary_loss
    assert_close(found, expected)
    weight = decoder.from_word.weight
    assert_close(*(torch.autograd.grad(loss, weight)[0] for loss in (found, expected)))
    reconstructor.requires_grad_(False)
    assert predict(model, features, [[WORDS]]).auxiliary_loss is None


def test_the_meshed_memory_transformer():
    model = shaken("m2", views="regions", decoder_layers=1)
    features = random_features()

    def attend(attention, queries, rows, *, causal=False, memories=None):
        keys, values = attention.key_value(rows).chunk(2, 1)
        if memories is not None:
            keys = torch.cat([keys, math.sqrt(16 / 4) * memories[0]])
            values = torch.cat([values, math.sqrt(len(memories[1])) * memories[1]])
        heads = [x.view(-1, 4, 4).transpose(0, 1) for x in (attention.query(queries), keys, values)]
        mixed = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=causal)
        return getattr(attention, "level_output", attention.output)(
            mixed.transpose(0, 1).flatten(1)
        )

    x, levels = model.norm(model.projection[0](features["regions"].rows[:3]).relu()), []
    for layer in model.encoder:
        attended = attend(layer.attention, x, x, memories=layer.attention.memories)
        z = layer.adds[0].norm(x + attended)
        levels.append(x := layer.adds[1].norm(z + layer.feed_forward(z)))
    [layer], tokens = model.decoders[0].layers, torch.tensor([END, *WORDS])
    y = model.embedding(tokens) + sinusoids(torch.arange(1, 7), 16)
    s, z = layer.adds[0].norm(y + attend(layer.self_attention, y, y, causal=True)), 0
    for gate, level in zip(layer.gates, levels, strict=True):
        c = layer.adds[1].norm(s + attend(layer.image_attention, s, level))
        z += gate(torch.cat([s, c], 1)).sigmoid() * c / math.sqrt(2)
    expected = model.decoders[0].output(layer.adds[2].norm(z + layer.feed_forward(z)))
    found = predict(model, features, [[WORDS], [(2,)], [(3,)]]).logits[:6]
    assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("head", ["layer", "plain"])
@pytest.mark.parametrize("name", ["transformer", "bitmulv"])
def test_a_transformer_predicts_forward_without_seeing_the_word_between(name, head):
    model = shaken(name, predict_forward=True, second_head=head)
    features, seen = random_features(keep=[1]), []
    hook = model.decoders[0].ahead.register_forward_hook(lambda _, __, out: seen.append(out))
    loss = predict(model, features, [[WORDS]]).auxiliary_loss
    predict(model, features, [[(*WORDS[:2], 9, *WORDS[3:])]])
    hook.remove()
    p3, changed = (logits.softmax(-1) for logits in seen)  # Row t is for word t + 1.
    assert_close(p3[:3], changed[:3])
    assert not torch.allclose(p3[3], changed[3])
    assert_close(loss, -p3[range(5), [*WORDS[1:], END]].log().sum())
    expected = teacher_forced(model, features, [[WORDS]]).exp()
    expected[1:] += 0.4 * p3
    assert_close(stepwise([model], features, WORDS, lookahead=0.4).exp(), expected)


@torch.no_grad()
def test_an_ensemble_weighs_runs_that_read_different_views():
    models = [shaken("gcn-lstm"), shaken("lstm-a", views="grid"), shaken("bitmulv")]
    features, weights = random_features(keep=[0]), (7.0, 2.0, 1.0)
    settings = DecodeSettings(method="greedy", max_words=4, weights=weights)
    for found in generate(models, features, settings)[0]:
        words, way = [[found.ids]], found.direction
        members = [(m, w) for m, w in zip(models, weights, strict=True) if way in m.directions]
        mean = sum(w * teacher_forced(m, features, words, way).exp() for m, w in members)
        mean /= sum(w for _, w in members)
        expected = (
            mean.log()
            .gather(1, Sentences.of(words, Vocabulary.special, way).targets[:, None])
            .sum()
        )
        assert found.logprob == pytest.approx(expected.item(), abs=1e-4)
        assert_close(encode(models, features, weights)[way].log_probs(words)[0], expected)
