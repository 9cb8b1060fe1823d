"""Code from outside this project: a Python file that the caller names, or an installed package.

Stores and runs record its origin, and only ever show it. Nothing that they hold is executed.
"""

import hashlib
import importlib.util
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from extract.base.errors import CaptionerError, Error


@dataclass(frozen=True)
class Plugin:
    module: ModuleType
    origin: dict[str, str]  # "file" and "sha256"; or "entry_point", "package" and "version"


def names_a_file(name: str) -> bool:
    return name.endswith(".py")


def entry_points(**which: str) -> Any:
    from importlib import metadata  # slow to import

    return metadata.entry_points(**which)


def installed_names(group: str) -> list[str]:
    return sorted(entry_points(group=group).names)


def load_plugin(name: str, group: str) -> Plugin | None:
    """The file called `name`, or else the entry point; None if no package offers one."""
    if names_a_file(name):
        return load_file(Path(name).expanduser().resolve())
    found = list(entry_points(group=group, name=name))
    packages = sorted({entry.dist.name for entry in found if entry.dist})
    if len(packages) > 1:
        raise CaptionerError(f"{' and '.join(packages)} both offer {name!r}; uninstall one")
    if not found:
        return None
    entry = found[0]
    try:
        module = entry.load()
    except Exception as error:  # Somebody else's code may raise anything.
        raise CaptionerError(f"{entry.value}, installed as {name!r}: {error!r}") from error
    package = {"package": entry.dist.name, "version": entry.dist.version} if entry.dist else {}
    return Plugin(module, {"entry_point": name, **package})


def load_file(path: Path) -> Plugin:
    if not path.is_file():
        raise CaptionerError(f"{path}: no such file")
    source = path.read_bytes()
    digest = hashlib.sha256(source).hexdigest()
    # Named by place and content, so that it hides no other module and an edit is seen.
    name = f"_captioner_plugin_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            exec(compile(source, path, "exec"), vars(module))  # the very bytes that were hashed
        except Exception as error:
            del sys.modules[name]
            raise failure_in(path, error) from error
    return Plugin(sys.modules[name], {"file": str(path), "sha256": digest})


def failure_in(path: Path, error: Exception) -> CaptionerError:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path)]
    line = lines[-1] if lines else getattr(error, "lineno", None)
    cause = error if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    return CaptionerError(f"{path}, line {line}: {cause}" if line else f"{path}: {cause}")
