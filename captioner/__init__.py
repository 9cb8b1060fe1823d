"""The Python API: see docs/reference/python-api.md. The subpackages turn features into words.

Each package lists its part in `api.pyi`. A name is imported when it is first used, so that
`captioner --help` does not wait for torch. Nothing else in this package points up to `pipelines`.
"""

from pathlib import Path
from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from captioner.api import *  # noqa: F403
    from extract.api import *  # noqa: F403
    from pipelines.api import *  # noqa: F403
else:  # Hidden from type checkers, which would accept any misspelt name.
    _loaders = {}
    for _package in ("captioner", "extract", "pipelines"):
        _stub = Path(__file__).parents[1] / _package / "api.pyi"
        _load, _, _names = lazy_loader.attach_stub(_package, str(_stub))
        _loaders |= dict.fromkeys(_names, _load)
    __all__ = sorted(_loaders)

    def __getattr__(name: str) -> object:
        if name not in _loaders:
            raise AttributeError(f"module 'captioner' has no attribute {name!r}")
        return _loaders[name](name)

    def __dir__() -> list[str]:
        return __all__
