"""The runs that come with the package. Each has a folder in it, with a model card."""

from pathlib import Path

from extract.base.paths import PathLike

DEFAULT_RUN = "everyday"

# What a user is told on loading each.
NOTICES = {
    "everyday": (
        "Using the everyday model: it is small, knows what COCO's photographs show, and can name "
        "things that are not there. `captioner train` makes your own, for --run."
    ),
    "starter": (
        "Using the starter model: it is small, for research use, and knows little beyond people "
        "and dogs outdoors. `captioner train` makes your own, for --run."
    ),
}
FOLDERS = {name: Path(__file__).parents[1] / name for name in NOTICES}


def locate_run(path: PathLike) -> Path:
    """A bundled run's name stands for it, unless the current folder has a run of that name."""
    path = Path(path)
    return path if (path / "run.json").exists() else FOLDERS.get(str(path), path)


def bundled_name(path: Path) -> str | None:
    return next((name for name, at in FOLDERS.items() if at.resolve() == path.resolve()), None)
