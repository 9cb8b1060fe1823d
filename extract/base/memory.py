"""Reusing memory, and telling in one line what to change when it runs out."""

import ctypes
import errno
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from extract.base.errors import CaptionerError, ExtractError

# torch has a class only for a GPU's own allocator; the rest are RuntimeErrors with these words.
_ON_A_GPU = re.compile(r"(CUDA|HIP|MPS)\b.*out of memory|CU\w+_ALLOC(ATION)?_FAILED")
_ON_THE_HOST = re.compile(r"DefaultCPUAllocator|std::bad_alloc|Cannot allocate memory")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's mallopt parameters


class OutOfMemoryError(CaptionerError, ExtractError):
    """Either package can run out, so the callers of either catch it."""


def exhausted_memory(error: BaseException) -> str | None:
    """Which ran out, "memory" or "GPU memory", if that is what this error means."""
    if isinstance(error, RuntimeError):
        if _ON_THE_HOST.search(str(error)):
            return "memory"
        if type(error).__name__ == "OutOfMemoryError" or _ON_A_GPU.search(str(error)):
            return "GPU memory"
    refused = isinstance(error, OSError) and error.errno == errno.ENOMEM
    return "memory" if refused or isinstance(error, MemoryError) else None


@contextmanager
def explaining_memory(advice: str | Callable[[], str]) -> Iterator[None]:
    """`advice` names the image or the setting; a function is asked only when memory has run out.

    Of nested uses, the innermost speaks.
    """
    try:
        yield
    except Exception as error:
        if not (memory := exhausted_memory(error)):
            raise
        remedy = advice if isinstance(advice, str) else advice()
        raise OutOfMemoryError(f"out of {memory}; {remedy}") from error


def keep_freed_memory() -> None:
    """Have glibc reuse large freed blocks, where it would fault in each new tensor's pages."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        if not mallopt(_M_MMAP_THRESHOLD, 1 << 28):
            mallopt(_M_MMAP_THRESHOLD, 1 << 25)  # the most that an older glibc takes
        mallopt(_M_TRIM_THRESHOLD, 1 << 29)
