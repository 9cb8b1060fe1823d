"""An accelerator's way to compute gives what a CPU's does, and its step can be captured."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from captioner import devices
from captioner.decoding import cuda_graphs
from captioner.decoding.ensemble import encode
from captioner.decoding.generation import attention_weights, generate
from captioner.decoding.search import begin
from captioner.decoding.settings import DecodeSettings
from captioner.models.layers.attention import MultiHeadAttention
from captioner.models.layers.recurrent_decoder import Recurrence, RecurrentDecoder
from extract.base.errors import SettingsError
from tests.support.models import (
    END,
    FROM_SCRATCH,
    build,
    random_features,
    teacher_forced,
    usual_views,
)

BEAM = {"max_words": 6, "block_trigrams": True, "length_penalty": 0.7}
METHODS = {
    "beam": BEAM,
    "greedy": {"method": "greedy", "max_words": 6},
    "sample": {"method": "sample", "max_words": 6, "top_k": 6, "top_p": 0.9},
}


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    return lambda: monkeypatch.setattr(devices, "ARITHMETIC_BOUND", set())


def opinionated(name, **changes):
    """No two layers alike: norms and biases too leave their starting values."""
    model = build(name, sharpen=2, **{"views": usual_views(name)} | changes)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def assert_same(found, expected, tolerance=1e-3):
    def flat(images):
        return [(n, h.ids, h.direction) for n, image in enumerate(images) for h in image]

    assert flat(found) == flat(expected)
    logprobs = [[h.logprob for image in images for h in image] for images in (found, expected)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=tolerance)


@pytest.mark.parametrize("method", ["beam", "greedy"])
@pytest.mark.parametrize("name", ["bitmulv", "lbpf"])
def test_captions_and_attention_are_the_same(name, method, as_on_an_accelerator):
    model, features, settings = (
        opinionated(name),
        random_features(),
        DecodeSettings(**METHODS[method]),
    )
    expected = generate([model], features, settings)
    best = [image[0] for image in expected]
    weights = attention_weights(encode([model], features), features, best)
    as_on_an_accelerator()
    assert_same(generate([model], features, settings), expected)
    assert_close(attention_weights(encode([model], features), features, best), weights)


@pytest.mark.parametrize("partner", ["bitmulv", "lbpf"])
def test_an_ensemble_is_the_same(partner, as_on_an_accelerator):
    models = [opinionated("bitmulv", feed_forward=24), opinionated(partner, seed=1)]
    expected = generate(models, random_features(), DecodeSettings(**BEAM))
    as_on_an_accelerator()
    forward, backward = encode(models, random_features()).values()
    assert forward.can_join(backward) == (partner == "bitmulv")
    assert_same(generate(models, random_features(), DecodeSettings(**BEAM)), expected)


@pytest.mark.parametrize("name", ["bitmulv", "lbpf"])
def test_teacher_forcing_is_the_same_where_images_have_equally_many_sentences(
    name, as_on_an_accelerator
):
    model, captions = opinionated(name), [[(2, 3, 4), (5,)], [(6, 7, 8), (4,)], [(3, 3), (4, 5)]]
    expected = teacher_forced(model, random_features(), captions)
    as_on_an_accelerator()
    assert_close(teacher_forced(model, random_features(), captions), expected, atol=1e-3, rtol=0)


def test_an_attention_of_ones_own_is_not_passed_by(as_on_an_accelerator):
    class Doubled(MultiHeadAttention):
        def keys_values(self, source):
            return super().keys_values(source.with_rows(2 * source.rows))

    model, settings = opinionated("bitmulv"), DecodeSettings(**BEAM)
    for module in model.modules():
        if isinstance(module, MultiHeadAttention):
            module.__class__ = Doubled
    expected = generate([model], random_features(), settings)
    as_on_an_accelerator()
    assert_same(generate([model], random_features(), settings), expected)


def test_a_layer_that_cannot_be_stacked_must_not_say_so(as_on_an_accelerator):
    model = build("bitmulv")
    for decoder in model.decoders:
        decoder.layers[0].add.norm = nn.RMSNorm(16)
    as_on_an_accelerator()
    with pytest.raises(TypeError, match=r"RMSNorm\.weight cannot be stacked"):
        generate([model], random_features(), DecodeSettings())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "method"),
    [*((name, "beam") for name in FROM_SCRATCH), ("bitmulv", "greedy"), ("lbpf", "sample")],
)
@torch.no_grad()
def test_the_step_traces_whole_and_once(name, method, as_on_an_accelerator):
    model, settings = opinionated(name), DecodeSettings(**METHODS[method])
    traced = []

    def counting(graph, _):
        traced.append(graph)
        return graph.forward

    def started():
        torch.manual_seed(0)
        return begin(list(encode([model], random_features()).values()), settings)

    as_on_an_accelerator()
    expected, search = started().run(), started()
    torch.compiler.reset()
    step = torch.compile(search.step, backend=counting, fullgraph=True)
    for _ in range(search.steps):
        step()
    assert len(traced) == 1
    assert not [node for node in traced[0].graph.nodes if str(node.target) in ("item", "nonzero")]
    assert_close(search.result(), expected)


@pytest.fixture
def captures(cuda, monkeypatch):
    """How many searches have been captured, each as two graphs."""
    monkeypatch.setattr(torch.cuda, "CUDAGraph", graphs := Mock(wraps=torch.cuda.CUDAGraph))
    return lambda: graphs.call_count / 2


@pytest.mark.parametrize("name", FROM_SCRATCH)
def test_a_captured_search_follows_new_batches_and_new_weights(name, cuda, captures):
    model = opinionated(name).to(cuda)
    for regions in [(3, 7, 1), (9, 2, 4)]:
        features = random_features(regions, device=cuda)
        expected = generate([model], features, DecodeSettings(**BEAM))
        assert_same(generate([model], features, DecodeSettings(**BEAM, capture=True)), expected)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(1.1)
    assert captures() == 1


@pytest.mark.parametrize("method", ["greedy", "sample"])
@pytest.mark.parametrize("name", ["bitmulv", "lbpf"])
def test_capture_in_half_precision_draws_the_same_words(name, method, cuda):
    model, features = opinionated(name).to(cuda), random_features(device=cuda)

    def drawn(seed, capture):
        torch.manual_seed(seed)
        with torch.autocast("cuda", torch.bfloat16):
            return generate([model], features, DecodeSettings(**METHODS[method], capture=capture))

    for seed in (0, 1):
        assert_same(drawn(seed, True), drawn(seed, False), tolerance=0.05)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(1.25)


def test_searches_of_several_shapes_take_turns_and_the_oldest_goes(cuda, captures, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MOST_KEPT", 2)
    model, settings = opinionated("bitmulv").to(cuda), DecodeSettings(max_words=3)
    turns = [(3, 7), (20, 2), (5, 1), (4, 4, 5), (6, 2), (18, 3)]  # of shapes A, B, A, C, A, B
    for regions, so_far in zip(turns, [1, 2, 2, 3, 3, 4], strict=True):
        features = random_features(regions, device=cuda)
        captured = generate([model], features, replace(settings, capture=True))
        assert_same(captured, generate([model], features, settings))
        assert captures() == so_far


def test_a_replayed_step_is_one_launch(standin):
    model, features = build("updown").to(standin.device), random_features(device=standin.device)
    with torch.no_grad():
        model.decoders[0].logit1.bias[END] -= 50
    for _ in range(2):
        standin.clear()
        generate([model], features, DecodeSettings(max_words=6, capture=True))
    assert standin.launches["graph"] == 7
    assert standin.launches["topk"] == 0


def test_a_context_of_packed_vectors_and_a_state_that_hands_on_are_captured(cuda, captures):
    """The mask is derived from the context at each step, and `older` is the last step's `newer`."""

    class Lagging(RecurrentDecoder):
        def __init__(self):
            super().__init__()
            self.embedding, self.output = nn.Embedding(11, 16), nn.Linear(16, 11)

        def prepare(self, memory):
            return memory

        def start(self, context, rows):
            return dict.fromkeys(["newer", "older"], context.rows.new_zeros(len(rows), 16))

        def inputs(self, context, tokens, images):
            return self.embedding(tokens) + 5 * context.mean().index_select(0, images)

        def recur(self, context, state, inputs, rows, options):
            newer = (inputs + 3 * state["older"]).sin()
            return Recurrence({"newer": newer, "older": state["newer"]}, newer, None)

        def logits(self, output):
            return self.output(output)

    model = opinionated("att2in")
    model.decoders[0] = Lagging()
    model.to(cuda)
    for regions in [(3, 7, 1), (1, 2, 8)]:
        features = random_features(regions, device=cuda)
        expected = generate([model], features, DecodeSettings(**METHODS["greedy"]))
        captured = DecodeSettings(**METHODS["greedy"], capture=True)
        assert_same(generate([model], features, captured), expected)
    assert captures() == 1


def test_a_context_that_cannot_be_copied_is_refused(cuda):
    model = build("att2in").to(cuda)
    model.decoders[0].prepare = lambda memory: {memory.rows}
    with pytest.raises(SettingsError, match="context holds a set"):
        generate([model], random_features(device=cuda), DecodeSettings(capture=True))


def test_a_state_that_grows_cannot_be_captured(cuda):
    model = build("transformer").to(cuda)
    model.decoders[0].reserve = lambda context, steps: context
    with pytest.raises(SettingsError, match="changes shape"):
        generate([model], random_features(device=cuda), DecodeSettings(capture=True))


def test_capture_changes_nothing_on_a_cpu():
    model, features = build("updown"), random_features()
    plain = generate([model], features, DecodeSettings(max_words=3))
    assert generate([model], features, DecodeSettings(max_words=3, capture=True)) == plain
