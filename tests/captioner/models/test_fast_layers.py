"""The layers that exist for speed give what torch's own give."""

import pytest
import torch
from torch.testing import assert_close

from captioner.data.packing import Packing, Vectors
from captioner.models.layers.attention import MultiHeadAttention
from captioner.models.layers.dropout import Dropout
from captioner.models.layers.linear import Linear, repeated_calls
from captioner.runs import Run
from tests.support.tiny import make_data, train_tiny

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def unrolled(layer, start):
    """The rows dwindle, and one call's result is never used."""
    rows, total = start, 0
    for count in (5, 3, 1):
        rows = layer(rows[:count]).tanh()
        total = total + rows.square().sum()
    layer(rows)
    return total


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("width", [7, 520])  # the second is wide enough to be packed
def test_repeated_calls_change_no_value_and_no_gradient(width, bias, device):
    torch.manual_seed(0)
    layer = Linear(width, width, bias=bias, device=device)
    start = torch.randn(5, width, device=device, requires_grad=True)
    inputs = [start, *layer.parameters()]
    plain = unrolled(layer, start)
    expected = torch.autograd.grad(plain, inputs)
    with repeated_calls():
        held = unrolled(layer, start)
    assert_close(held, plain)
    for _ in range(2):
        assert_close(torch.autograd.grad(held, inputs, retain_graph=True), expected)


def test_weights_are_held_no_longer_than_the_block():
    layer, rows = Linear(520, 520, bias=False), torch.ones(2, 520)
    with torch.no_grad():
        with repeated_calls():
            before = layer(rows)
        layer.weight *= 2
        with repeated_calls():
            assert_close(layer(rows), 2 * before)


def test_a_frozen_layer_still_passes_gradients_on():
    layer, start = Linear(520, 520).requires_grad_(False), torch.randn(5, 520, requires_grad=True)
    with repeated_calls():
        held = unrolled(layer, start)
    assert_close(*(torch.autograd.grad(loss, start) for loss in (held, unrolled(layer, start))))


@pytest.mark.parametrize("probability", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(probability):
    torch.manual_seed(0)
    layer, ones = Dropout(probability), torch.ones(50_001, 7)
    dropped = (result := layer(ones)) == 0
    assert_close(dropped.float().mean(0), torch.full([7], probability), atol=0.01, rtol=0)
    assert_close(torch.corrcoef(dropped.float().T), torch.eye(7), atol=0.02, rtol=0)
    assert result.max().item() == pytest.approx(1 / (1 - probability), rel=1e-3)
    assert layer.eval()(ones) is ones


@pytest.mark.parametrize("causal", [False, True])
def test_attention_in_training_equals_the_fused_kernel(causal):
    torch.manual_seed(0)
    layer = MultiHeadAttention(16, 4, 0.0)
    rows = Vectors(torch.randn(9, 16), Packing.of_counts([2, 6, 1]))
    with torch.no_grad():
        fused = layer(rows, layer.keys_values(rows), causal=causal)
    assert_close(layer(rows, layer.keys_values(rows), causal=causal), fused)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", ["bitmulv", "updown"])
def test_a_compiled_run_learns_what_a_plain_one_does(model, device, tmp_path):
    data, graphs = make_data(tmp_path), torch._dynamo.utils.counters["stats"]
    certain = {"model__dropout": 0} | ({"model__feature_dropout": 0} if model == "bitmulv" else {})
    losses = []
    for compiled in (False, True):
        before, out = graphs["unique_graphs"], tmp_path / str(compiled)
        train_tiny(
            *data, out, model, options={"device": device}, runtime__compile=compiled, **certain
        )
        assert (graphs["unique_graphs"] > before) == compiled
        losses.append([row["loss"] for row in Run(out).log() if row["kind"] == "train"])
        Run(out).load_model("xe")
    assert losses[1] == pytest.approx(losses[0], rel=1e-2)
