"""A model in plain torch gives what it gives after `speed_up`, on either kind of device."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from captioner import devices
from captioner.data.packing import Packing, Sentences, Vectors
from captioner.decoding.ensemble import encode
from captioner.decoding.generation import attention_weights, generate
from captioner.decoding.settings import DecodeSettings
from captioner.models.fast import FASTER, speed_up
from captioner.models.layers import Linear
from captioner.models.layers.attention import AdditiveAttention, MultiHeadAttention
from captioner.runs import Run
from tests.support.models import VARIANTS, build, random_features
from tests.support.tiny import make_run

CAPTIONS = [[(2, 3, 4), (5,)], [(6, 7, 8, 9, 2)], [(3, 3), (4, 5, 6, 7)]]


def plain_model(variant):
    name, changes = VARIANTS[variant]
    model = build(name, plain=True, sharpen=2, **changes)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def kinds(model):
    return {type(layer) for layer in model.modules()}


def computed(model, device):
    """The captions; and logits, gradients, the captions' probabilities and their attention."""
    features = random_features(device=device)
    memory, batch = model(features), Sentences.of(CAPTIONS, model.special, device=device)
    predictions = [decoder(decoder.prepare(memory), batch) for decoder in model.decoders]
    loss = sum(logits.sin().sum() + (0 if more is None else more) for logits, more in predictions)
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    found = generate([model], features, DecodeSettings(max_words=4))
    numbers = [tensor.cpu() for tensor in (predictions[-1].logits, *gradients)]
    numbers.append([h.logprob for image in found for h in image])
    if model.has_attention:
        numbers.append(
            attention_weights(encode([model], features), features, [f[0] for f in found])
        )
    return [[h.ids for h in image] for image in found], numbers


def assert_same(found, expected):
    assert found[0] == expected[0]
    assert_close(found[1], expected[1], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_model_is_the_same_with_and_without_them(variant, monkeypatch):
    plain, cpu = plain_model(variant), torch.device("cpu")
    assert not kinds(plain) & {*FASTER.values()}
    expected, fast = computed(plain, cpu), speed_up(copy.deepcopy(plain))
    assert not kinds(fast) & {*FASTER}
    assert [*fast.state_dict()] == [*plain.state_dict()]
    assert_same(computed(fast, cpu), expected)
    monkeypatch.setattr(devices, "ARITHMETIC_BOUND", set())
    assert_same(computed(fast, cpu), expected)


@pytest.mark.parametrize("variant", ["bitmulv-both-2", "m2", "lbpf"])
def test_and_with_a_cards_fused_kernels(variant, cuda):
    model = plain_model(variant)
    expected = computed(model, torch.device("cpu"))
    assert_same(computed(speed_up(model).to(cuda), cuda), expected)


def test_those_models_hold_every_speed_up():
    assert {*FASTER} <= set().union(*(kinds(plain_model(variant)) for variant in VARIANTS))


@pytest.mark.parametrize("counts", [(2, 2), (3, 1)])
def test_additive_attention_drops_the_same_terms_as_its_tanh(counts):
    torch.manual_seed(0)
    plain = AdditiveAttention(8, 6, dropout=0.5)
    speed_up(plain.dropout)  # so that both draw alike
    vectors, hidden = Vectors(torch.randn(7, 8), Packing.of_counts([4, 3])), torch.randn(4, 8)
    results = []
    for layer in (plain, speed_up(copy.deepcopy(plain)), copy.deepcopy(plain).eval()):
        torch.manual_seed(1)
        results.append(layer(hidden, layer.source(vectors), Packing.of_counts(counts)))
    assert_close(results[1], results[0])
    assert not torch.allclose(results[2][0], results[0][0])


def test_torchs_layers_and_a_subclass_of_ours_stay_as_they_were_written():
    class Mine(MultiHeadAttention):
        pass

    model = speed_up(nn.ModuleList([nn.Linear(2, 2), nn.Dropout(), Mine(4, 2, 0.0)]))
    assert [*map(type, model)] == [nn.Linear, nn.Dropout, Mine]
    assert type(model[2].query) is FASTER[Linear]


def test_a_runs_model_has_them(tmp_path):
    model = Run(make_run(tmp_path, "updown", xe__epochs=1)).load_model("xe")
    assert FASTER[Linear] in kinds(model) and not kinds(model) & {*FASTER}
