"""The run that comes with the package. MODEL_CARD.md, beside this file, says what it is."""

import os
from pathlib import Path

STARTER = Path(__file__).parent
NOTICE = (
    "Using the starter model: it is small, for research use, and knows little beyond people and "
    "dogs outdoors. `captioner train` makes your own, for --run."
)


def locate_run(path: str | os.PathLike[str]) -> Path:
    """`starter` names the bundled run, unless the current folder has a run of that name."""
    path = Path(path)
    return STARTER if path == Path("starter") and not (path / "run.json").exists() else path
