import importlib.util
import io
import os
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from extract.base.errors import ExtractError
from extract.networks.weights import Weights
from extract.regions import visual_genome
from extract.regions.visual_genome import checkpoint as layouts
from extract.regions.visual_genome.checkpoint import (
    AIRSPLAY,
    ANCHORS_KEY,
    LAYOUTS,
    MILVLG,
    RPN_HEAD,
    check_state,
    read_checkpoint,
)
from extract.regions.visual_genome.proposals import caffe_anchors
from extract.settings import RegionSettings
from extract.spec import ExtractorSpec
from tests.support.file_server import file_server

each_layout = pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.name)


@pytest.fixture(autouse=True)
def no_resnet(monkeypatch):
    """Nearly all of a checkpoint's bytes, and no part of how it is read."""
    stem = layouts._with_norm("backbone.stem.conv1", 64, 3, 7)
    monkeypatch.setattr(layouts, "_resnet_shapes", lambda: stem)
    monkeypatch.setattr(layouts, "WIDTH", 8)


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    with file_server() as server:
        monkeypatch.setattr(visual_genome, "URL", f"{server.url}/checkpoint")
        monkeypatch.setenv("CAPTIONER_CACHE", str(tmp_path / "cache"))
        yield server


def state_of(layout):
    shapes = layout.shapes().items()
    return {key: torch.full(shape, float(number)) for number, (key, shape) in enumerate(shapes)}


def write_pickle(state, path, protocol):
    arrays = {key: tensor.numpy() for key, tensor in state.items()}
    data = pickle.dumps({"model": arrays, "__author__": "tests"}, protocol)
    path.write_bytes(data.replace(b"numpy._core", b"numpy.core") if protocol < 4 else data)


CONTAINERS = {
    "torch": torch.save,
    "old torch": lambda state, path: torch.save(
        {"model": state, "iteration": 1}, path, _use_new_zipfile_serialization=False
    ),
    "safetensors": save_file,
    **{f"pickle {n}": lambda state, path, n=n: write_pickle(state, path, n) for n in (2, 3, 4, 5)},
}


@each_layout
@pytest.mark.parametrize("container", CONTAINERS)
def test_files_are_told_apart_by_content(tmp_path, layout, container):
    state = state_of(layout)
    counter = {"backbone.stem.conv1.norm.num_batches_tracked": torch.tensor(0)}
    CONTAINERS[container](state | counter, tmp_path / "weights")
    checkpoint = read_checkpoint(tmp_path / "weights")
    assert checkpoint.layout is layout
    assert checkpoint.tensors.keys() == state.keys()
    assert all(torch.equal(checkpoint.tensors[key], state[key]) for key in state)


@each_layout
@pytest.mark.parametrize(
    "change, message",
    [
        ({"backbone.stem.conv1.weight": None}, r"1 missing \(backbone.stem.conv1.weight\)"),
        ({"backbone.res4.23.conv1.weight": torch.ones(1)}, r"1 unexpected \(backbone.res4.23"),
        ({RPN_HEAD + "conv.bias": torch.ones(1024)}, r"conv.bias is \[1024\], not \[512\]"),
        (
            {RPN_HEAD + "objectness_logits.weight": torch.ones(15, 512, 1, 1)},
            r"is \[15, 512, 1, 1\]",
        ),
        ({RPN_HEAD + "conv.bias": torch.full([512], torch.nan)}, "conv.bias .* not finite"),
    ],
)
def test_another_network_is_refused_by_what_differs(layout, change, message):
    state = {key: value for key, value in (state_of(layout) | change).items() if value is not None}
    with pytest.raises(ExtractError, match=f"^file: .*{message}"):
        check_state(state, "file")


def test_the_attribute_head_is_whole_or_absent(tmp_path, monkeypatch):
    state = state_of(AIRSPLAY)
    first, *others = AIRSPLAY.attribute_shapes()
    del state[first]
    with pytest.raises(ExtractError, match="1 missing"):
        check_state(state, "file")
    torch.save({key: state[key] for key in state.keys() - others}, tmp_path / "weights")
    monkeypatch.setattr(visual_genome.detector, "NativeNetwork", lambda *_: None)
    settings = RegionSettings(weights=str(tmp_path / "weights"))
    detector = visual_genome.build(settings, torch.device("cpu"), "float32")
    assert [part.shape for part in detector.labels(torch.ones(2, 8))] == [(2, 1600)]


def without_anchors(layout, path):
    torch.save({key: value for key, value in state_of(layout).items() if key != ANCHORS_KEY}, path)
    return path


def test_absent_anchors_are_caffes_or_must_be_chosen(tmp_path):
    def anchors(layout, setting):
        path = without_anchors(layout, tmp_path / "weights")
        return read_checkpoint(path, setting).tensors[ANCHORS_KEY]

    assert torch.equal(anchors(MILVLG, ""), caffe_anchors())
    assert torch.equal(anchors(AIRSPLAY, "caffe"), caffe_anchors())
    squares = anchors(AIRSPLAY, "detectron2")[[1, 10]].tolist()
    assert squares == [[-32, -32, 32, 32], [-256, -256, 256, 256]]
    with pytest.raises(ExtractError, match=r"stores no anchors.* anchors=detectron2"):
        ExtractorSpec.resolve(["regions"], {"regions.weights": tmp_path / "weights"})


@pytest.mark.parametrize("anchors", ["caffe", "detectron2"])
def test_a_view_keeps_its_anchors(tmp_path, anchors):
    path = without_anchors(AIRSPLAY, tmp_path / "weights")
    views = ExtractorSpec.resolve(
        ["boxes"], {"boxes": {"weights": path, "anchors": anchors, "detector": "visual-genome"}}
    ).views
    del views["boxes"].provenance["anchors"]  # as in a record that is older than the setting
    again = ExtractorSpec.resolve(["boxes"], recorded=views)
    assert again.extractors["boxes"].settings["anchors"] == anchors
    assert not views["boxes"].differences(again.views["boxes"])


@pytest.mark.parametrize(
    "save", [torch.save, lambda value, path: path.write_bytes(pickle.dumps(value))]
)
def test_a_pickle_runs_no_code(tmp_path, save):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    save({"model": MakesAFolder()}, tmp_path / "weights")
    with pytest.raises(ExtractError):
        read_checkpoint(tmp_path / "weights")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "content",
    [b"", b"<html>", pickle.dumps([1]), pickle.dumps({"a": np.array([{}])}), pickle.dumps({})],
    ids=["empty", "web page", "list", "objects", "no keys"],
)
def test_other_files(tmp_path, content):
    (tmp_path / "weights").write_bytes(content)
    with pytest.raises(ExtractError, match=f"^{tmp_path / 'weights'}: "):
        read_checkpoint(tmp_path / "weights")


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("length", [20, 100, 5000, -10])
def test_a_cut_file(tmp_path, container, length):
    path = tmp_path / "weights"
    CONTAINERS[container]({f"layer{n}": torch.ones(500) for n in range(9)}, path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ExtractError, match=f"^{path}: "):
        read_checkpoint(path)


def test_the_published_file_is_fetched_once(server, tmp_path):
    torch.save(state_of(MILVLG), buffer := io.BytesIO())
    server.files["checkpoint"] = buffer.getvalue()
    found = [visual_genome.find_weights(RegionSettings()) for _ in range(2)]
    (cached,) = (tmp_path / "cache").iterdir()
    assert cached.read_bytes() == buffer.getvalue()
    assert found == [Weights.named(cached)] * 2
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "files", [{}, {"checkpoint": b"<html>Sign in</html>"}], ids=["404", "page"]
)
def test_a_failed_download_says_what_to_do(server, tmp_path, files):
    server.files = files
    advice = r"Get bua-caffe-frcn-r101-k10-100.pth .*weights=FILE, .*=unc-nlp/frcnn-vg-finetuned;"
    with pytest.raises(ExtractError, match=advice):
        visual_genome.find_weights(RegionSettings())
    assert {path.suffix for path in (tmp_path / "cache").iterdir()} <= {".lock"}


def test_a_missing_back_end_is_reported_before_any_download(server, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ExtractError, match="needs detectron2"):
        visual_genome.find_weights(RegionSettings(backend="detectron2"))
    assert server.requests == []
