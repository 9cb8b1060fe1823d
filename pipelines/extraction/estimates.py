"""How long a job will take, how much disk it needs, and how large its shards should be."""

import logging
import math
import shutil
from pathlib import Path

from extract.base.errors import ExtractError
from extract.jobs.planning import Plan
from extract.spec import ExtractorSpec

_CORE_GFLOPS = 50  # about what one recent core sustains on these networks
_GPU_GFLOPS = 5000  # only sizes shards
_TYPICAL_REGIONS = 36
_SHARD_SECONDS = 60  # the work that a kill can lose
_SHARD_IMAGES = 256
_MOST_SHARDS = 256  # of a view: opening a store reads the index of each
_HUGE_JOB_SHARD_IMAGES = 1024  # a shard waits in memory until its commit
_LONG_RUN_SECONDS = 1200

logger = logging.getLogger(__name__)


def check_disk(spec: ExtractorSpec, plan: Plan, store: Path) -> None:
    """Say what the job needs, and refuse it if even the fewest regions would not fit."""
    least, likely = (_bytes(spec, plan, regions) for regions in (0, _TYPICAL_REGIONS))
    free = shutil.disk_usage(store).free
    message = f"about {_size(likely)} of disk is needed, and {_size(free)} is free"
    if least > free:
        raise ExtractError(f"{store}: {message}")
    logger.log(logging.WARNING if likely > free else logging.INFO, "%s: %s", store.name, message)


def warn_if_long(spec: ExtractorSpec, gflop: float, cores: int) -> None:
    if (seconds := gflop / (_CORE_GFLOPS * cores)) > _LONG_RUN_SECONDS:
        time = f"{seconds / 3600:.0f} hours" if seconds > 7200 else f"{seconds / 60:.0f} minutes"
        heavy = any(v.identity.get("detector") == "visual-genome" for v in spec.views.values())
        advice = "a GPU, or --preset light," if heavy else "a GPU"
        logger.warning(
            "this will take roughly %s on %d CPU core(s); %s is much faster. "
            "Stop it at any time: it resumes.",
            *(time, cores, advice),
        )


def shard_size(spec: ExtractorSpec, view: str, images: int, workers: int, *, gpu: bool) -> int:
    """About a minute's work, or less to keep every worker busy.

    A large job gets larger shards, so that its store has few files.
    """
    by_time = _SHARD_SECONDS * (_GPU_GFLOPS if gpu else _CORE_GFLOPS) / spec.gflop(view)
    by_workers = max(8, math.ceil(images / (4 * workers)))
    few_files = min(math.ceil(images / _MOST_SHARDS), _HUGE_JOB_SHARD_IMAGES)
    automatic = max(few_files, min(int(by_time), by_workers, _SHARD_IMAGES), 1)
    return spec.settings.store.shard_size or automatic


def _bytes(spec: ExtractorSpec, plan: Plan, regions: int) -> int:
    """With that many regions an image, or the nearest number that a view allows."""
    total, value_bytes = 0, 2 if spec.settings.store.dtype == "float16" else 4
    for view, images in plan.todo.items():
        described = spec.extractors[view].description
        fewest, most = described.regions
        rows = math.prod(described.shape or [min(max(regions, fewest), most)])
        total += len(images) * ((rows * described.width + described.pooled) * value_bytes + 4096)
    return total


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
