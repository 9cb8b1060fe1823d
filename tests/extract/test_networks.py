import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torchvision import transforms

from extract.base.errors import ExtractError
from extract.extractor import Extractor
from extract.images.decoding import decode_image
from extract.networks.inference import exact_inference, fold_batch_norm
from extract.regions import detr, select_regions
from extract.regions.detr import IMAGENET_MEAN, IMAGENET_STD
from extract.settings import RegionSettings
from extract.spec import ExtractorSpec
from pipelines.extraction import extract_features
from tests.support.tiny import EXTRACT_SETTINGS, make_images

CPU = torch.device("cpu")


def extractor(view, changes, device=CPU):
    return Extractor(ExtractorSpec.resolve([view], changes, preset="light"), device)


def plain_pixels(image, size, mean=IMAGENET_MEAN, std=IMAGENET_STD):
    steps = [transforms.Resize(size), transforms.ToTensor(), transforms.Normalize(mean, std)]
    return transforms.Compose(steps)(image)[None]


def relative_error(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.fixture
def images(tmp_path):
    return {path.name: decode_image(path) for path in make_images(tmp_path / "images", 3)}


def trained_looking(backbone, path):
    """Batch norms that are far from the identity, so that a wrong fold shows."""
    torch.manual_seed(0)
    model = timm.create_model(backbone).eval()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.weight, module.running_var):
                nn.init.uniform_(tensor, 0.5, 1.0)
            for tensor in (module.bias, module.running_mean):
                nn.init.normal_(tensor, 0, 0.2)
    save_file(model.state_dict(), path)
    return model


@pytest.mark.parametrize(
    ("backbone", "size"),
    [("test_resnet", 448), pytest.param("resnet101.tv_in1k", 224, marks=pytest.mark.slow)],
)
def test_the_grid_equals_the_plain_network_on_one_image_at_a_time(backbone, size, images, tmp_path):
    model = trained_looking(backbone, tmp_path / "weights")
    changes = {"grid.backbone": backbone, "grid.weights": tmp_path / "weights", "grid.size": size}
    changes["grid.filter"] = "bilinear"
    config = model.pretrained_cfg
    for record in extractor("grid", changes)("grid", images):
        with torch.no_grad():
            pixels = plain_pixels(images[record.key], (size, size), config["mean"], config["std"])
            cells = nn.functional.avg_pool2d(model.forward_features(pixels), size // 224)[0]
        assert (
            relative_error(record.features, cells.permute(1, 2, 0).reshape(49, -1).numpy()) < 1e-4
        )


@pytest.mark.parametrize("precision", ["float32", "tf32"])
def test_a_network_may_set_cudnns_flags(precision):
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.allow_tf32, cudnn.conv.fp32_precision, matmul.fp32_precision
    with exact_inference(precision):
        with cudnn.flags(enabled=False):
            pass
        assert cudnn.allow_tf32 == matmul.allow_tf32 == (precision == "tf32")
    assert (cudnn.allow_tf32, cudnn.conv.fp32_precision, matmul.fp32_precision) == before


def test_timms_weights_load_where_the_head_is_more_than_a_classifier(images, tmp_path):
    model = trained_looking("repvit_m0_9", tmp_path / "weights")
    built = extractor(
        "a",
        {"a.backbone": "repvit_m0_9", "a.weights": tmp_path / "weights", "a.filter": "bilinear"},
    )
    [record] = built("a", {"a": images["000.png"]})
    expected = model.forward_features(plain_pixels(images["000.png"], (224, 224)))[0].flatten(1).T
    assert relative_error(record.features, expected.detach().numpy()) < 1e-3


def test_detr_has_its_own_settings_in_any_view():
    changes = {view: {"detector": "detr", "weights": "random"} for view in ("regions", "boxes")}
    views = ExtractorSpec.resolve([*changes], changes).views
    assert views["regions"].identity == views["boxes"].identity
    assert (views["regions"].identity["proposals"], views["regions"].identity["min_size"]) == (
        100,
        320,
    )


def test_folding_leaves_no_batch_norm():
    folded = fold_batch_norm(timm.create_model("test_resnet"))
    assert not any(isinstance(module, nn.BatchNorm2d) for module in folded.modules())


@pytest.mark.parametrize("backbone", ["test_vit", "test_convnext", "test_efficientnet"])
def test_other_kinds_of_backbone(backbone, images):
    built = extractor(
        "grid", {"grid.backbone": backbone, "grid.weights": "random", "grid.size": 160}
    )
    assert built("grid", images)[0].features.shape == (49, built.spec.views["grid"].width)


def test_weights_of_another_network_are_refused(images, tmp_path):
    trained_looking("test_resnet", tmp_path / "weights")
    with pytest.raises(ExtractError, match=r"not weights of resnet18: conv1\.weight is missing"):
        extractor("grid", {"grid.backbone": "resnet18", "grid.weights": tmp_path / "weights"})(
            "grid", images
        )


def test_a_pickle_that_would_run_code_is_refused(images, tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"conv1.weight": Payload()}, tmp_path / "weights")
    with pytest.raises(ExtractError, match="not a safetensors or plain torch"):
        extractor("grid", {**EXTRACT_SETTINGS, "grid.weights": tmp_path / "weights"})(
            "grid", images
        )
    assert not (tmp_path / "ran").exists()


def test_the_record_rebuilds_the_settings():
    made = ExtractorSpec.resolve(["grid", "regions"], EXTRACT_SETTINGS, preset="light")
    assert (
        ExtractorSpec.resolve(["grid", "regions"], preset=None, recorded=made.views).views
        == made.views
    )


@pytest.mark.parametrize(
    ("confidence", "kept"),
    [
        ([0.3, 0.1, 0.9, 0.2], [0, 2, 3]),
        ([0.1, 0.05, 0.9, 0.15], [2, 3]),
        ([0.3, 0.5, 0.9, 0.4], [2, 1, 3]),
    ],
)
def test_the_selection_rule(confidence, kept):
    settings = RegionSettings(min_boxes=2, max_boxes=3)
    assert select_regions(torch.tensor(confidence), settings).tolist() == kept


@pytest.mark.slow
def test_the_light_detector_equals_plain_detr_whatever_its_batch_mates(shared_data):
    paths = sorted((shared_data / "flickr8k" / "images").iterdir())[:3]
    images = {path.name: decode_image(path) for path in paths}
    images["wide"] = images[paths[0].name].resize((300, 200), Image.Resampling.BILINEAR)
    light = extractor("regions", {})
    plain = detr.build_network(
        detr.find_weights(light.spec.extractors["regions"].open("regions")[1])
    )
    for record in light("regions", images):
        image = images[record.key]
        [alone] = light("regions", {record.key: image})
        assert relative_error(record.features, alone.features) < 1e-4
        with torch.no_grad():
            output = plain(plain_pixels(image, (320, 320 * image.width // image.height)))
        confidence = output.logits[0].softmax(-1)[:, :-1].max(1).values
        assert len(record.scores) == max(10, (confidence >= 0.2).sum())
        x, y, w, h = output.pred_boxes[0, confidence.argmax()].tolist()
        box = np.clip([x - w / 2, y - h / 2, x + w / 2, y + h / 2], 0, 1) * (image.size * 2)
        np.testing.assert_allclose(record.boxes[record.scores.argmax()], box, atol=0.1)
        assert record.features.shape == (len(record.scores), 2048)


@pytest.mark.gpu
@pytest.mark.parametrize("view", ["grid", "regions"])
def test_a_gpu_gives_the_same_features(view, images):
    on_cpu, on_gpu = (
        extractor(view, EXTRACT_SETTINGS, torch.device(name))(view, images)[0]
        for name in ("cpu", "cuda")
    )
    assert relative_error(on_gpu.features.mean(0), on_cpu.features.mean(0)) < 1e-2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_reduced_precision_is_near_float32_and_recorded(precision, device, images):
    exact, reduced = (
        extractor("grid", EXTRACT_SETTINGS | {"precision": name}, torch.device(device))
        for name in ("float32", precision)
    )
    features = [network("grid", images)[0].features for network in (reduced, exact)]
    assert 0 < relative_error(*features) < 0.03
    assert reduced.spec.views["grid"].provenance["precision"] == precision


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("detector", ["detr", "visual-genome"])
def test_detectors_run_in_reduced_precision(detector, device, images):
    changes = EXTRACT_SETTINGS | {"regions.detector": detector}
    if detector == "visual-genome":
        changes |= {"regions.proposals": 2, "regions.min_boxes": 2}
    first = dict([next(iter(images.items()))])
    reduced, exact = (
        extractor("regions", changes | {"precision": name}, torch.device(device))("regions", first)
        for name in ("bfloat16", "float32")
    )
    assert reduced[0].features.dtype == reduced[0].boxes.dtype == np.float32
    assert 0 < relative_error(reduced[0].features.mean(0), exact[0].features.mean(0)) < 0.3


def test_a_view_does_not_mix_precisions(images, tmp_path):
    options = {"preset": "light", "views": ["grid"], "workers": 0, "device": "cpu"}
    extract_features(tmp_path / "images", tmp_path / "store", settings=EXTRACT_SETTINGS, **options)
    reduced = EXTRACT_SETTINGS | {"precision": "float16"}
    with pytest.raises(ExtractError, match="precision is float32, not float16"):
        extract_features(tmp_path / "images", tmp_path / "store", settings=reduced, **options)
