"""The settings of an extraction and of our two extractors, and the presets."""

from dataclasses import dataclass, field
from typing import Any, Literal

from extract.base.errors import ExtractError
from extract.base.settings import require

GRID_SIDE = 7
DEFAULT_BATCH_SIZES = {"cpu": 4, "cuda": 32, "mps": 8}

Precision = Literal["float32", "tf32", "float16", "bfloat16", "int8"]
Filter = Literal["own", "nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]


@dataclass(frozen=True, kw_only=True)
class GridSettings:
    backbone: str = "resnet101.tv_in1k"  # a timm model, OWNER/NAME on the hub, or a folder
    weights: str = ""  # a file, or "random"; empty means the backbone's published weights
    revision: str = ""  # of the hub's files
    size: int = 0  # the input's side; 0 takes the backbone's own
    filter: Filter = "own"  # for resizing
    side: int = GRID_SIDE  # of the stored grid; 0 keeps the backbone's own map
    pooled: bool = True  # also store its vector for the whole image

    def __post_init__(self) -> None:
        require(not self.size or 32 <= self.size <= 4096, "size must be from 32 to 4096")
        require(0 <= self.side <= 256, "side must be from 0 to 256")


@dataclass(frozen=True, kw_only=True)
class RegionSettings:
    # the `paper` preset's, or the `light` one's
    detector: Literal["visual-genome", "detr"] = "visual-genome"
    weights: str = ""  # a file, "random" or unc-nlp/frcnn-vg-finetuned; empty is the published one
    revision: str = ""  # of the hub's files
    backend: Literal["native", "detectron2"] = "native"  # what runs the Visual Genome detector
    anchors: Literal["", "caffe", "detectron2"] = ""  # for an `airsplay` file that stores none
    min_size: int = 600  # the short side after resizing
    max_size: int = 1000  # the limit on the long side
    proposals: int = 300  # boxes to choose from
    threshold: float = 0.2  # boxes of at least this confidence are kept
    min_boxes: int = 10  # but no fewer than this
    max_boxes: int = 100  # and no more than this

    def __post_init__(self) -> None:
        if not 32 <= self.min_size <= self.max_size <= 4096:
            raise ValueError("min_size and max_size must rise, from 32 to 4096")
        if not 1 <= self.min_boxes <= min(self.max_boxes, self.proposals):
            raise ValueError("min_boxes must be at least 1, and at most max_boxes and proposals")
        require(0 <= self.threshold <= 1, "threshold must be from 0 to 1")
        if self.detector == "detr" and (self.backend != "native" or self.proposals != 100):
            raise ValueError("the detr detector has only backend=native and proposals=100")


@dataclass(frozen=True, kw_only=True)
class StoreSettings:
    dtype: Literal["float16", "float32"] = "float16"  # values that overflow it are refused
    shard_size: int = 0  # images a shard; 0 is about a minute's work, or 1/256 of a large job

    def __post_init__(self) -> None:
        require(self.shard_size >= 0, "shard_size must not be negative")


@dataclass(frozen=True, kw_only=True)
class ExtractSettings:
    """What all views share."""

    store: StoreSettings = field(default_factory=StoreSettings)
    batch_size: int = 0  # 0 is 4 on a CPU, 32 on CUDA and 8 on mps; halved if memory runs out
    precision: Precision = "float32"  # of the networks; a view keeps to one

    def __post_init__(self) -> None:
        require(self.batch_size >= 0, "batch_size must not be negative")


PAPERS_GRID = {"size": 224, "filter": "bilinear", "pooled": False}
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "paper": {
        "grid": {"backbone": "resnet101.tv_in1k", **PAPERS_GRID},
        "regions": {"detector": "visual-genome"},
    },
    "light": {
        "grid": {"backbone": "resnet50.a1_in1k", **PAPERS_GRID},
        "regions": {"detector": "detr", "min_size": 320, "max_size": 533, "proposals": 100},
    },
    "modern": {"siglip": {"backbone": "google/siglip2-base-patch16-224"}},
}
FORMER_MODERN = "google/siglip-base-patch16-224"  # the backbone of earlier stores of that preset


def preset_views(name: str) -> dict[str, dict[str, Any]]:
    """Each view's settings, where they differ from the defaults."""
    if name not in PRESETS:
        raise ExtractError(f"no preset is called {name!r}; choose from {', '.join(PRESETS)}")
    return PRESETS[name]
