"""What a piece of code would cost on the device."""

import sys
import threading
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path

_PACKAGE = str(Path(__file__).parent)
_ROOT = str(Path(__file__).parents[3])


class Ledger:
    """A launch is one dispatched operator, views and allocations apart. A few of them are several
    kernels on a real card."""

    def __init__(self, device):
        self.device = device
        self.launches = Counter()  # by operator
        self.waits = Counter()  # the host stops for the device; by "file:line" of our code
        self.dtypes = defaultdict(set)  # of each operator's results
        self._thread = threading.local()

    def clear(self):
        for table in (self.launches, self.waits, self.dtypes):
            table.clear()

    @contextmanager
    def paused(self):
        """Leave out what this thread does inside, such as a test's own scaffolding."""
        counting, self._thread.counting = self.counting, False
        try:
            yield
        finally:
            self._thread.counting = counting

    @property
    def counting(self):
        return getattr(self._thread, "counting", True)

    def add(self, table, key=None):
        if self.counting:
            table[key or _our_line()] += 1


def _our_line():
    frame = sys._getframe()
    while frame := frame.f_back:
        file = frame.f_code.co_filename
        if file.startswith(_ROOT) and not file.startswith(_PACKAGE) and "site-packages" not in file:
            return f"{file.removeprefix(_ROOT + '/')}:{frame.f_lineno}"
    return "a library"
