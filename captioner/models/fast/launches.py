"""The one distinction that the speed-ups and the search draw between devices.

A CPU's time goes in arithmetic, so there nothing is computed for padding or for a finished
sentence. An accelerator's goes in launching kernels, so there shapes are fixed, padding is computed
with the rest, and operations are merged. Both ways give the same results.
"""

import torch

ARITHMETIC_BOUND = {"cpu"}


def launch_bound(device: torch.device) -> bool:
    return device.type not in ARITHMETIC_BOUND


def aligned(keys: int) -> int:
    """Rounded up to a number of keys for which CUDA's attention takes a bias as it is."""
    return keys + -keys % 16
