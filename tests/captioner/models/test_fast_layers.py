"""The layers that exist for speed give what torch's own give."""

from functools import partial
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from captioner.data.packing import Packing, Vectors
from captioner.models.fast import recurrent, speed_up
from captioner.models.fast.dropout import FastDropout
from captioner.models.fast.linear import FastLinear, one_cast, repeated_calls
from captioner.models.layers.attention import DotProductAttention, KeysValues, MultiHeadAttention
from captioner.models.layers.likelihood import token_losses
from captioner.runs import Run
from extract.kernels import torch_private
from tests.support.models import build, random_features, stepwise, teacher_forced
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
    layer = FastLinear(width, width, bias=bias, device=device)
    start = torch.randn(5, width, device=device, requires_grad=True)
    inputs = [start, *layer.parameters()]
    plain = unrolled(partial(nn.Linear.forward, layer), start)
    expected = torch.autograd.grad(plain, inputs)
    with repeated_calls():
        held = unrolled(layer, start)
    for found in (held, unrolled(layer, start)):
        assert_close(found, plain)
        for _ in range(2):
            assert_close(torch.autograd.grad(found, inputs, retain_graph=True), expected)


@pytest.mark.skipif(not torch_private.has_onednn(), reason="no oneDNN")
def test_onednn_gives_torchs_gradients_and_is_never_given_a_slice(monkeypatch):
    torch.manual_seed(0)
    layer, wide = FastLinear(520, 600), torch.randn(510, 900, requires_grad=True)
    given, real = [], torch_private.linear
    monkeypatch.setattr(torch_private, "plain_products_are_slow", lambda: True)
    monkeypatch.setattr(torch_private, "linear", lambda *a: given.append(a[1]) or real(*a))
    outputs = layer(wide[:, :520]), nn.Linear.forward(layer, wide[:, :520])
    inputs, slopes = [wide, *layer.parameters()], torch.randn(510, 600)
    found = ([output, *torch.autograd.grad(output, inputs, slopes)] for output in outputs)
    assert_close(*found, atol=1e-3, rtol=0)
    assert len(given) == 3 and all(x.is_contiguous() or x.T.is_contiguous() for x in given)


@pytest.mark.parametrize("spread", [1, 100])  # At 100, most targets' probabilities round to 0.
def test_token_losses_are_torchs(spread):
    torch.manual_seed(0)
    logits, targets, slopes = spread * torch.randn(40, 9), torch.randint(8, (40,)), torch.randn(40)
    logits[:, 8] = -torch.inf
    ways = token_losses, partial(functional.cross_entropy, reduction="none")
    losses = (way(logits.requires_grad_(), targets) for way in ways)
    assert_close(*([loss, *torch.autograd.grad(loss, logits, slopes)] for loss in losses))


@pytest.mark.skipif(not torch_private.has_onednn(), reason="no oneDNN")
def test_equal_rows_are_multiplied_once_and_rows_of_equal_sums_are_not_confused(monkeypatch):
    torch.manual_seed(0)
    layer, distinct = FastLinear(1024, 2048), torch.randint(-9, 9, (3, 1024)).float()
    counts, real = [], torch_private.linear
    monkeypatch.setattr(torch_private, "linear", lambda x, *a: counts.append(len(x)) or real(x, *a))
    for rows in (distinct[[2, 0, 2, 1, 0]], torch.cat([distinct, distinct[:1].flip(1)])):
        inputs = [rows.requires_grad_(), *layer.parameters()]
        plain = nn.Linear.forward(layer, rows)
        with repeated_calls():
            layer(rows)  # The weights are packed only for a second call.
            held = layer(rows)
        assert_close(held, plain, atol=1e-4, rtol=0)
        slopes = torch.randn_like(plain)
        assert_close(*(torch.autograd.grad(output, inputs, slopes) for output in (held, plain)))
    assert counts == [3, 4]


def test_weights_are_held_no_longer_than_the_block():
    layer, rows = FastLinear(520, 520, bias=False), torch.ones(2, 520)
    with torch.no_grad():
        with repeated_calls():
            before = layer(rows)
        layer.weight.data = 2 * layer.weight.data
        with repeated_calls():
            assert_close(layer(rows), 2 * before)


def test_a_call_without_gradients_does_not_rob_a_later_one():
    layer, rows = FastLinear(4, 3), torch.ones(2, 4)
    with repeated_calls():
        with torch.no_grad():
            layer(rows)
        layer(rows).sum().backward()
    assert_close(layer.weight.grad, torch.full((3, 4), 2.0))


def test_held_weights_follow_a_change_of_precision():
    layer, rows = FastLinear(4, 3), torch.ones(2, 4)
    with repeated_calls():
        with torch.autocast("cpu", torch.bfloat16):
            assert layer(rows).dtype == torch.bfloat16
        assert_close(layer(rows), functional.linear(rows, layer.weight, layer.bias))


def test_one_cast_gives_what_autocast_does(cuda):
    torch.manual_seed(0)
    layers = nn.Sequential(FastLinear(7, 5), FastLinear(5, 16, bias=False), FastLinear(16, 3)).to(
        cuda
    )
    rows, weights = torch.randn(4, 7).to(cuda), list(layers.parameters())
    with torch.autocast("cuda", torch.bfloat16):
        plain = layers(rows).float().square().sum()
        with one_cast(layers):
            together = layers(rows).float().square().sum()
        with torch.no_grad(), one_cast(layers), torch.enable_grad():
            late = layers(rows).float().square().sum()
    expected = [plain, *torch.autograd.grad(plain, weights)]
    for loss in (together, late):
        found = [loss, *torch.autograd.grad(loss, weights)]
        assert_close([x.cpu() for x in found], [x.cpu() for x in expected], atol=1e-2, rtol=1e-2)


def test_one_cast_gives_an_unused_layer_no_gradient(cuda):
    layers = nn.ModuleList([FastLinear(4, 4), FastLinear(4, 4)]).to(cuda)
    with torch.autocast("cuda", torch.bfloat16), one_cast(layers):
        total = layers[0](torch.ones(2, 4).to(cuda)).sum()
    total.backward()
    assert_close(layers[0].weight.grad.cpu(), torch.full((4, 4), 2.0))
    assert layers[1].weight.grad is None


def test_rows_changed_in_place_are_cast_again(cuda):
    layer = FastLinear(4, 4, bias=False).to(cuda)
    rows = torch.ones(2, 4).to(cuda).requires_grad_().clone()
    with torch.autocast("cuda", torch.bfloat16), one_cast(layer):
        before, after = layer(rows), layer(rows.mul_(2))
    assert_close(after.cpu(), 2 * before.cpu())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_fused_lstm_cell_is_the_plain_one(dtype, cuda, monkeypatch):
    def computed(device, dtype):
        torch.manual_seed(0)
        whole = torch.randn(3, 45).to(device, dtype).requires_grad_()
        hidden, cell = recurrent.FastLstmUpdate()(
            *whole.split([20, 5, 20], 1)
        )  # none is contiguous
        gradients = torch.autograd.grad((hidden + 2 * cell).sum(), whole)
        return [tensor.float().cpu() for tensor in (hidden, cell, *gradients)]

    monkeypatch.setattr(
        recurrent, "fused_lstm_cell", fused := Mock(wraps=recurrent.fused_lstm_cell)
    )
    tolerance = 1e-5 if dtype == torch.float32 else 0.05
    assert_close(computed(cuda, dtype), computed("cpu", torch.float32), atol=tolerance, rtol=0)
    assert fused.call_args.args[0].shape == (3, 20)


def test_a_changed_fused_lstm_cell_is_left_unused(standin, monkeypatch, caplog):
    monkeypatch.setattr(recurrent, "fused_lstm_cell", lambda gates, more_gates, cell: (cell, cell))
    monkeypatch.setattr(torch_private, "_passes_probe", torch_private._passes_probe.__wrapped__)
    gates, cell = torch.randn(3, 20), torch.randn(3, 5)
    hidden, _ = recurrent.FastLstmUpdate()(gates.to(standin.device), cell.to(standin.device))
    assert_close(hidden.cpu(), recurrent.FastLstmUpdate()(gates, cell)[0])
    assert "fail their check" in caplog.text


def test_cudnn_attention_is_off_in_our_calls_alone(cuda, monkeypatch):
    attention, seen = functional.scaled_dot_product_attention, []

    def watched(*arguments):
        seen.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attention(*arguments)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", watched)
    rows = Vectors(torch.randn(3, 16).to(cuda), Packing.of_counts([2, 1], cuda))
    speed_up(MultiHeadAttention(16, 2, 0.0)).to(cuda).among(rows)
    assert seen == [False]
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_recurrent_state_may_start_from_the_image():
    model, captions = build("att2in", views="regions"), [[(2,)], [(3, 4, 5)]]
    model.decoders[0].start = lambda context, rows: dict.fromkeys(
        ["hidden", "cell"], context.source.values[rows.group, 0]
    )
    alone = [stepwise([model], random_features(keep=[n]), captions[n][0]) for n in (0, 1)]
    assert_close(teacher_forced(model, random_features(keep=[0, 1]), captions), torch.cat(alone))


def test_a_frozen_layer_still_passes_gradients_on():
    layer, start = (
        FastLinear(520, 520).requires_grad_(False),
        torch.randn(5, 520, requires_grad=True),
    )
    with repeated_calls():
        held = unrolled(layer, start)
    assert_close(*(torch.autograd.grad(loss, start) for loss in (held, unrolled(layer, start))))


@pytest.mark.parametrize("probability", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(probability):
    torch.manual_seed(0)
    layer, ones = FastDropout(probability), torch.ones(50_001, 7)
    dropped = (result := layer(ones)) == 0
    assert_close(dropped.float().mean(0), torch.full([7], probability), atol=0.01, rtol=0)
    assert_close(torch.corrcoef(dropped.float().T), torch.eye(7), atol=0.02, rtol=0)
    assert result.max().item() == pytest.approx(1 / (1 - probability), rel=1e-3)
    assert layer.eval()(ones) is ones


@pytest.mark.parametrize("causal", [False, True])
def test_dot_product_attention_is_torchs(causal):
    torch.manual_seed(0)
    queries, keys, values = torch.randn(3, 2, 4, 5, 8)
    mask = None if causal else torch.arange(5) < torch.tensor([2, 5])[:, None, None, None]
    expected = functional.scaled_dot_product_attention(queries, keys, values, mask, 0.0, causal)
    assert_close(
        DotProductAttention(0.0)(queries, KeysValues(keys, values, mask), causal), expected
    )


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
