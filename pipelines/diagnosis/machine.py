"""What is installed, attached, cached and free."""

import platform
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

import psutil
import torch
from huggingface_hub.constants import HF_HUB_CACHE

from captioner.devices import nvidia_card
from captioner.metrics.meteor import meteor_command
from captioner.metrics.spice import spice_command
from extract.base.errors import CaptionerError
from extract.base.paths import cache_folder
from extract.networks import vision_part
from extract.networks.hub import Repository
from extract.regions.detr import REPOSITORY as DETR
from extract.regions.visual_genome import FILE_NAME as DETECTOR
from extract.settings import PRESETS
from pipelines.cluster.resources import usable_cpus

_LIBRARIES = ("torch", "torchvision", "timm", "transformers", "numpy", "pillow", "lmdb", "ray")
_GB = 1e9
_GB_FOR_WEIGHTS, _GB_FOR_COCO = 2, 100


@dataclass(frozen=True)
class Finding:
    topic: str
    status: Literal["ok", "note", "error"]  # a note limits only some uses
    found: str
    advice: str = ""


def host() -> Iterator[Finding]:
    listed = ", ".join(f"{name} {_version(name)}" for name in ("captioner", *_LIBRARIES))
    yield Finding("versions", "ok", f"Python {platform.python_version()}, {listed}")
    memory = psutil.virtual_memory().total / _GB
    yield Finding("cpu", "ok", f"{platform.platform()}, {usable_cpus()} cores, {memory:.0f} GB")
    if card := nvidia_card():
        yield Finding("driver", "ok", f"{card}; torch is for CUDA {torch.version.cuda or 'none'}")


def devices(name: str, device: torch.device) -> Iterator[Finding]:
    """`device` is what `name` has come to mean."""
    if device.type == "cuda":
        for index in range(torch.cuda.device_count()):
            found = torch.cuda.get_device_properties(index)
            about = f"{found.name}, {found.total_memory / _GB:.0f} GB"
            yield Finding("device", "ok", f"cuda:{index}: {about}")
    elif name != "auto":
        yield Finding("device", "ok", name)
    elif torch.backends.mps.is_available():
        yield Finding("device", "note", "auto is the CPU", "to use Apple's GPU, pass --device mps")
    else:
        advice = "on a CPU, use `extract --preset modern` or `light`, and `train --size small`"
        yield Finding("device", "note", "no GPU", advice)


def java() -> Iterator[Finding]:
    for metric, command in (("METEOR", meteor_command), ("SPICE", spice_command)):
        try:
            yield Finding("java", "ok", f"{metric} can run, on {command()[0]}")
        except CaptionerError as error:
            yield Finding("java", "note", f"{metric} cannot run", str(error))


def weights() -> Iterator[Finding]:
    for preset, views in PRESETS.items():
        lacking = [view for view, settings in views.items() if not _is_cached(settings)]
        if lacking:
            advice = f"`extract --preset {preset}` downloads them, so run it once with a network"
            found = f"preset {preset}: none cached for {' and '.join(lacking)}"
            yield Finding("weights", "note", found, advice)
        else:
            yield Finding("weights", "ok", f"preset {preset}: cached")


def disks(folder: Path) -> Iterator[Finding]:
    needs = (
        (folder, _GB_FOR_COCO, "all of COCO takes about {} GB; put stores on a larger disk"),
        (Path(HF_HUB_CACHE), _GB_FOR_WEIGHTS, "the hub's weights take about {} GB; set HF_HOME"),
        (cache_folder(), _GB_FOR_WEIGHTS, "other downloads take up to {} GB; set CAPTIONER_CACHE"),
    )
    for path, needed, advice in needs:
        path = path.absolute()
        free = shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free / _GB
        found = f"{free:,.1f} GB free for {path}"
        if free < needed:
            yield Finding("disk", "note", found, advice.format(needed))
        else:
            yield Finding("disk", "ok", found)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _is_cached(settings: dict[str, str]) -> bool:
    if settings.get("detector") == "visual-genome":
        return (cache_folder() / DETECTOR).is_file()
    name = settings.get("backbone", DETR)
    if name == vision_part.SOURCE.place and vision_part.cached_path().exists():
        return True
    return Repository(name if "/" in name else f"timm/{name}").has_cached_weights()
