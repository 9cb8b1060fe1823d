"""The one way to read a stored file of any released version, and to write one in today's."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from extract.base.errors import CaptionerError, Error
from extract.base.files import atomic_write

Json = dict[str, Any]


@dataclass(frozen=True)
class Format:
    """A kind of stored file. To change its fields, add a step: that is its next version."""

    name: str
    steps: Sequence[Callable[[Any], Any]] = ()  # the first turns version 1 into 2, and so on
    remedy: str = "restore it from a copy"  # for a damaged one
    error: type[Error] = CaptionerError

    @property
    def version(self) -> int:
        return len(self.steps) + 1

    def upgraded(self, content: Any, version: int, path: Path) -> Any:
        """What the file at `path`, of that version, would hold if it were written today."""
        if version > self.version:
            raise self.error(
                f"{path}: {self.name} version {version} is from a later release of captioner; "
                "upgrade to read it"
            )
        if version < 1:
            raise ValueError(f"there is no version {version}")
        for step in self.steps[version - 1 :]:
            content = step(content)
        return content

    @contextmanager
    def reading(self, path: Path) -> Iterator[Json]:
        """A JSON file's fields. One that proves absent or wrong inside the block is damage."""
        try:
            fields = json.loads(path.read_bytes())
            if fields.get("format") != self.name:
                raise self.error(f"{path}: not a {self.name} file; {self.remedy}")
            yield self.upgraded(fields, fields["version"], path)
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise self.error(f"{path}: damaged ({cause}); {self.remedy}") from error
        except RecursionError as error:
            raise self.error(f"{path}: damaged (nested too deeply); {self.remedy}") from error

    def write(self, path: Path, fields: Mapping[str, Any], indent: int | None = 2) -> None:
        """Without an `indent`, it is as compact as JSON can be."""
        stamped = {"format": self.name, "version": self.version, **fields}
        text = json.dumps(stamped, indent=indent, separators=None if indent else (",", ":"))
        with atomic_write(path) as file:
            file.write(text.encode() + b"\n")
