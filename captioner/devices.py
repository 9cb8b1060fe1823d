"""Choosing where to compute, and in what precision."""

import os
import re
import shutil
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from extract.base.errors import CaptionerError, SettingsError
from extract.kernels import torch_private

_SMI_DRIVER_MISMATCH = 18  # nvidia-smi's exit status after an upgrade that awaits a reboot
_SMI_SECONDS = 20
_OTHER_TORCH = "from https://pytorch.org/get-started/locally/"
ARITHMETIC_BOUND = {"cpu"}


def check_device_name(name: str) -> None:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise SettingsError(f"unknown device {name!r}; choose auto, cpu, cuda, cuda:N or mps")


def pick_device(name: str = "auto") -> torch.device:
    """`auto` is a CUDA card where there is one, and an error where one cannot be used."""
    check_device_name(name)
    if name == "cpu":
        return torch.device(name)
    if name == "mps":
        if not torch.backends.mps.is_available():
            raise CaptionerError("--device mps: torch sees no Apple GPU; use --device cpu")
        return torch.device("mps", 0)
    device = torch.device("cuda" if name == "auto" else name)
    if problem := cuda_problem(device.index or 0):
        raise CaptionerError(f"{problem}; or use --device cpu")
    if (device.index or 0) < (count := torch.cuda.device_count()):
        return device
    if name == "auto":
        return torch.device("cpu")
    raise CaptionerError(f"--device {name}: torch sees {count} GPUs; use --device cpu")


def cuda_problem(index: int = 0) -> str | None:
    """Why a card that is there cannot be used, and the remedy. It takes no memory on the card."""
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if available:
        return _lacking_kernels(index) if index < torch.cuda.device_count() else None
    if not (card := nvidia_card()):
        return None
    found = f"this machine has a GPU ({card}), but torch {torch.__version__}"
    if not torch.version.cuda:
        return f"{found} was built without CUDA: install a CUDA build {_OTHER_TORCH}"
    said = f" ({str(complaints[0].message).split('. ')[0]})" if complaints else ""
    return (
        f"{found} cannot start it{said}: install a driver for CUDA {torch.version.cuda} and "
        f"reboot, or a torch for this driver {_OTHER_TORCH}"
    )


def nvidia_card() -> str | None:
    """The first card that this process may use, and its driver. torch need not be able to."""
    hidden = not re.match(r"\d|GPU-|MIG-", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    if hidden or not (program := shutil.which("nvidia-smi")):
        return None
    command = [program, "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_SMI_SECONDS)
    except subprocess.TimeoutExpired:
        return "nvidia-smi does not answer"
    first = done.stdout.partition("\n")[0].strip()
    if done.returncode == 0:
        return first.replace(", ", ", driver ") or None
    # Any other failure means no card: clusters install the program on every node.
    return first if done.returncode == _SMI_DRIVER_MISMATCH else None


def _lacking_kernels(index: int) -> str | None:
    card = torch.cuda.get_device_properties(index)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # Machine code runs on later cards of its own generation, and PTX on any later card.
    if not built or any(
        (int(major), int(minor)) <= (card.major, card.minor)
        and (form == "compute" or int(major) == card.major)
        for form, major, minor in built
    ):
        return None
    return (
        f"torch {torch.__version__} has no kernels for this GPU ({card.name}, compute capability "
        f"{card.major}.{card.minor}): install a build that has {_OTHER_TORCH}"
    )


def seed_generators(seed: int, device: torch.device) -> None:
    """The CPU's and this device's. `torch.manual_seed` walks the stack for every absent kind."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Make sampling repeatable, and leave the caller's generator as it was."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        seed_generators(seed, device)
        yield


def autocast_dtype(device: torch.device, precision: str) -> torch.dtype | None:
    """The reduced precision to train in, if any. `auto` uses one only where hardware has it."""
    if precision != "auto":
        return None if precision == "float32" else getattr(torch, precision)
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    return torch.bfloat16 if device.type == "cpu" and torch_private.has_bfloat16() else None


def fastest_precision(device: torch.device) -> str:
    """For a transformer backbone."""
    if dtype := autocast_dtype(device, "auto"):
        return str(dtype).removeprefix("torch.")
    return "int8" if device.type == "cpu" and torch_private.int8_weight_limit() else "float32"


def launch_bound(device: torch.device) -> bool:
    """A CPU's time goes in arithmetic, so it computes no padding and no finished sentence. An
    accelerator's goes in launching kernels, so it fixes shapes and merges operations."""
    return device.type not in ARITHMETIC_BOUND


def aligned(keys: int) -> int:
    """Rounded up to a number of keys for which CUDA's attention takes a bias as it is."""
    return keys + -keys % 16
