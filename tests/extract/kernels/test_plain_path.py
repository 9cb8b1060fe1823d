"""Without torch's private operators, whether by request or because they fail their probe."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from captioner.models.fast.linear import FastLinear, repeated_calls
from extract.extractor import Extractor
from extract.kernels import torch_private
from extract.spec import ExtractorSpec
from tests.support.tiny import GRID_SETTINGS

ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def fresh_probe(monkeypatch):
    monkeypatch.delenv("CAPTIONER_PLAIN", raising=False)
    torch_private._passes_probe.cache_clear()
    yield
    torch_private._passes_probe.cache_clear()


def results():
    network = Extractor(ExtractorSpec.resolve(["grid"], GRID_SETTINGS), torch.device("cpu"))
    picture = Image.linear_gradient("L").convert("RGB")
    torch.manual_seed(0)
    with torch.no_grad(), repeated_calls():
        layer = FastLinear(512, 512)
        rows = layer(layer(torch.randn(3, 512)))  # The second call packs its weights.
    return network("grid", {"a": picture})[0].features, rows.numpy()


def gone(*_):
    raise AttributeError


@pytest.mark.parametrize("cause", ["requested", "removed", "wrong"])
def test_the_plain_layers_give_the_same(cause, monkeypatch, caplog):
    if not torch_private.has_onednn():
        pytest.skip("this CPU has only the plain layers")
    fast = results()
    torch_private._passes_probe.cache_clear()
    monkeypatch.setattr(
        torch_private, "convolution", (lambda x, *_: x) if cause == "wrong" else gone
    )
    if cause != "wrong":
        monkeypatch.setattr(torch_private, "linear", gone)
    if cause == "requested":
        monkeypatch.setenv("CAPTIONER_PLAIN", "1")
    for plain, expected in zip(results(), fast, strict=True):
        np.testing.assert_allclose(plain, expected, atol=1e-4)
    assert caplog.text.count("fail their check") == (cause != "requested")


def test_private_torch_calls_stand_in_one_module():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|torch\.ops\b")
    sources = [
        p for name in ("captioner", "extract", "pipelines") for p in (ROOT / name).rglob("*.py")
    ]
    assert [p.name for p in sources if private.search(p.read_text())] == ["torch_private.py"]
