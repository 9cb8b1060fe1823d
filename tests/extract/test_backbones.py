"""Each family of backbone against its own library's processor and model."""

import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch.nn import functional

from extract.base.errors import ExtractError
from extract.extractor import Extractor
from extract.grid.from_timm import proper_name
from extract.kernels import torch_private
from extract.kernels.linear import Int8Forward
from extract.spec import ExtractorSpec
from extract.store import ViewInfo

TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = TINY | {"intermediate_size": 24, "image_size": 48, "patch_size": 8}
TEXT = TINY | {"intermediate_size": 24, "vocab_size": 50}
SQUARE = {"height": 48, "width": 48}
CROPPED = {"size": {"shortest_edge": 48}, "crop_size": SQUARE}
TOWERS = {"vision_config": VISION, "text_config": TEXT}
# The model as it is published, its configuration, its processor, and its leading tokens.
FAMILIES = {
    "siglip": ("SiglipModel", TOWERS, "SiglipImageProcessor", {"size": SQUARE}, 0),
    "clip": ("CLIPModel", TOWERS, "CLIPImageProcessor", CROPPED, 1),
    "dinov2": ("Dinov2Model", VISION | {"image_size": 80}, "BitImageProcessor", CROPPED, 1),
    "registers": ("Dinov2WithRegistersModel", VISION, "BitImageProcessor", CROPPED, 5),
    "vit": ("ViTForImageClassification", VISION, "ViTImageProcessor", {"size": SQUARE}, 1),
}
# Square, since we never crop and some processors do.
PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (70, 70, 3), np.uint8))


def resolve(backbone, view="mine", **changes):
    return ExtractorSpec.resolve([view], {view: {"backbone": str(backbone), **changes}})


def extracted(backbone, **changes):
    return Extractor(resolve(backbone, **changes), torch.device("cpu"))("mine", {"a": PICTURE})[0]


def assert_near(ours, theirs, tolerance=1e-4):
    theirs = theirs.detach().numpy()
    assert ours.shape == theirs.shape
    assert np.linalg.norm(ours - theirs) < tolerance * np.linalg.norm(theirs)


def pillow_processor(name):
    """Later releases give the plain name to one that resizes with torchvision."""
    import transformers

    return getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)


def saved(family, folder):
    import transformers

    model_name, config, processor_name, processing, leading = FAMILIES[family]
    torch.manual_seed(0)
    kind = getattr(transformers, model_name)
    model = kind(kind.config_class(**config)).eval()
    processor = pillow_processor(processor_name)(**processing)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return getattr(model, "vision_model", model.base_model), processor, leading


@pytest.mark.parametrize("family", FAMILIES)
def test_a_transformers_backbone_equals_the_librarys_own(family, tmp_path):
    tower, processor, leading = saved(family, tmp_path)
    output = tower(processor(images=PICTURE, return_tensors="pt")["pixel_values"])
    tokens = output.last_hidden_state[0]
    record = extracted(tmp_path, side=0)
    assert_near(record.features, tokens[leading:])
    assert_near(record.pooled, tokens[0] if family == "vit" else output.pooler_output[0])
    quarters = tokens[leading:].view(2, 3, 2, 3, -1).mean((1, 3)).flatten(0, 1)
    assert_near(extracted(tmp_path, side=2).features, quarters)
    larger = extracted(tmp_path, side=0, size=64).features
    assert larger.shape == (64, 16)
    if family == "siglip":  # whose positions we resize ourselves
        size = {"height": 64, "width": 64}
        pixels = processor(images=PICTURE, size=size, return_tensors="pt")["pixel_values"]
        assert_near(larger, tower(pixels, interpolate_pos_encoding=True).last_hidden_state[0])


def with_processor(family, folder, **settings):
    saved(family, folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return resolve(folder).views["mine"].identity


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("siglip", {"image_mean": None}, (224, "bicubic", 0.5, 0.5)),
        (
            "siglip",
            {"size": 32, "do_center_crop": True, "crop_size": 40},
            (32, "bicubic", 0.5, 0.5),
        ),
        ("siglip", {"size": {"shortest_edge": 32}, "do_normalize": False}, (32, "bicubic", 0, 1)),
        ("vit", {"size": 32}, (32, "bilinear", 0.5, 0.5)),
        ("clip", {"crop_size": 40, "resample": 1, "do_normalize": False}, (40, "lanczos", 0, 1)),
    ],
)
def test_what_a_processors_file_says_and_leaves_unsaid(family, settings, expected, tmp_path):
    found = with_processor(family, tmp_path, **settings)
    assert (found["size"], found["filter"], *{*found["mean"]}, *{*found["std"]}) == expected


@pytest.mark.parametrize("family", ["siglip", "vit"])
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"rescale_factor": 1 / 127.5}, "from 0 to 1"),
        ({"image_std": [0.5, 0.5]}, "three numbers each"),
        ({"size": {"longest_edge": 48}}, "neither a height nor"),
    ],
)
def test_a_processor_that_we_cannot_follow_is_refused(family, settings, cause, tmp_path):
    with pytest.raises(ExtractError, match=f"its configuration: .*{cause}"):
        with_processor(family, tmp_path, **settings)


needs_int8 = pytest.mark.skipif(not torch_private.int8_weight_limit(), reason="no oneDNN")


@needs_int8
def test_int8_keeps_the_small_channels_beside_an_outlier_and_rows_apart():
    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(256, 64), torch.randn(2, 9, 256)
    rows[..., 5], rows[0, 0] = 100, 1e4 * rows[0, 0]
    with torch.no_grad():
        layer.weight[:, 5] = 0  # Unturned, the others would be off by about a fifth.
        found, wanted = Int8Forward(layer)(rows), layer(rows)
        # Without VNNI a weight has seven bits, and the worst row is off by an eighth.
        assert ((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max() < 0.15
        assert torch.allclose(Int8Forward(layer)(rows[1]), found[1], atol=1e-5)


@needs_int8
def test_int8_is_close_on_a_transformer_and_refused_on_a_convolutional_network():
    def features(backbone, precision):
        changes = {"mine": {"backbone": backbone, "weights": "random"}, "precision": precision}
        extractor = Extractor(ExtractorSpec.resolve(["mine"], changes), torch.device("cpu"))
        return torch.from_numpy(extractor("mine", {"a": PICTURE})[0].features)

    rounded, exact = (features("vit_tiny_patch16_224", p) for p in ("int8", "float32"))
    assert 1e-4 < (rounded - exact).norm() / exact.norm() < 0.05
    with pytest.raises(ExtractError, match="int8 is for transformer backbones, and resnet18"):
        features("resnet18", "int8")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model_name", "processor_name", "leading"),
    [
        ("google/siglip2-base-patch16-224", "SiglipVisionModel", "SiglipImageProcessor", 0),
        ("facebook/dinov2-small", "Dinov2Model", "BitImageProcessor", 1),
    ],
)
def test_published_weights_by_their_hub_name(name, model_name, processor_name, leading):
    import transformers

    processor = pillow_processor(processor_name).from_pretrained(name)
    pixels = processor(images=PICTURE, size={"height": 224, "width": 224}, return_tensors="pt")
    output = getattr(transformers, model_name).from_pretrained(name)(**pixels)
    record = extracted(name, side=0)
    assert_near(record.features, output.last_hidden_state[0, leading:])
    assert_near(record.pooled, output.pooler_output[0])
    assert len(resolve(name).views["mine"].provenance["revision"]) == 40


@pytest.mark.parametrize("name", ["test_vit", "test_vit3", "test_resnet", "test_mambaout"])
def test_a_timm_folder_equals_timms_own(name, tmp_path):
    from timm.models._hub import save_for_hf

    torch.manual_seed(0)
    model = timm.create_model(name).eval()
    save_for_hf(model, tmp_path, safe_serialization=True)
    config = timm.data.resolve_model_data_config(model) | {"crop_pct": 1.0}
    output = model.forward_features(timm.data.create_transform(**config)(PICTURE)[None])
    cells = {
        "test_resnet": lambda: output[0].flatten(1).T,
        "test_mambaout": lambda: output[0].flatten(0, 1),
    }.get(name, lambda: output[0, model.num_prefix_tokens :])()
    record = extracted(tmp_path, side=0)
    assert_near(record.features, cells, 1e-3)
    assert_near(record.pooled, model.forward_head(output, pre_logits=True)[0], 1e-3)
    side = round(len(cells) ** 0.5)
    averaged = functional.adaptive_avg_pool2d(cells.T.unflatten(1, (side, side)), 3)
    assert_near(extracted(tmp_path, side=3).features, averaged.flatten(1).T, 1e-3)


@pytest.mark.parametrize("view", ["grid", "mine"])
@pytest.mark.parametrize("name", ["levit_128s", "pit_ti_224"])
def test_an_output_that_is_no_grid_is_refused(name, view):
    with pytest.raises(ExtractError, match=rf"{name} gives \[\d+, \d+\] .* cannot be read as a"):
        resolve(name, view, weights="random")


def test_an_unknown_family_is_refused_and_its_code_is_not_run(tmp_path):
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"model_type": "vit_mae", "auto_map": {"AutoModel": "mine.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ExtractError, match="a vit_mae model cannot be read as a grid"):
        resolve(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_weights_of_another_family_are_refused(tmp_path):
    saved("vit", tmp_path / "vit")
    saved("siglip", tmp_path / "siglip")
    with pytest.raises(ExtractError, match="not weights of siglip"):
        extracted(tmp_path / "siglip", weights=tmp_path / "vit" / "model.safetensors")


def test_a_moved_folder_is_the_same_extractor(tmp_path):
    saved("siglip", tmp_path / "here")
    before = resolve(tmp_path / "here").views["mine"]
    after = resolve((tmp_path / "here").rename(tmp_path / "there")).views["mine"]
    assert before.differences(after) == []


def test_a_backbone_has_its_own_preprocessing_in_any_view():
    grid, other = (resolve("test_vit", v, weights="random").views[v] for v in ("grid", "b"))
    assert grid.identity == other.identity
    assert (grid.identity["size"], grid.identity["filter"], grid.pooled) == (160, "bicubic", 64)


@pytest.mark.parametrize("name", ["test_resnet", "vit_base_patch32_clip_224.openai"])
def test_a_store_and_its_runs_keep_the_preprocessing_and_variant_that_they_began_with(name):
    identity = {"backbone": name, "weights": "random", "size": 224, "preprocessing": 1}
    old = {"grid": ViewInfo(1, "float16", identity, kind="grid")}
    named = {"grid.backbone": f"timm/{name}", "grid.weights": "random"}
    for preset, changes in (("paper", named), (None, {})):
        spec = ExtractorSpec.resolve(["grid"], changes, preset=preset, recorded=old)
        assert (spec.views["grid"].identity, spec.views["grid"].pooled) == (identity, 0)


def test_clip_weights_get_the_activation_that_they_were_trained_with():
    assert (
        proper_name("hf-hub:timm/vit_base_patch16_clip_224.openai")
        == "vit_base_patch16_clip_quickgelu_224.openai"
    )
    assert proper_name("vit_base_patch16_clip_224.laion2b") == "vit_base_patch16_clip_224.laion2b"
