"""A bundle's model card and terms, for whoever is handed it."""

import re
from pathlib import Path

import jinja2

from captioner.runs.folder import FOLDERS, PRETRAINED, RunFolder
from captioner.runs.images import RunImages

_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader(__package__), trim_blocks=True)
_LOCAL_LINK = re.compile(rb"\[([^\]]+)\]\(\.\./[^)]*\)")  # into the manual, which stays behind


def write_notes(run: RunFolder, stage: str, folder: Path) -> None:
    """The run's own card and terms, if it has them, and else what its record can tell."""
    images, ancestors = RunImages.read(run.path), {}
    for name, path in FOLDERS.items():  # A run lists its ancestors' images among its own.
        theirs = {*RunImages.read(path).train}
        if name in images.unrecorded or (theirs and theirs <= {*images.train}):
            ancestors[name] = (path / "MODEL_CARD.md").read_text("utf-8")
    views = (view.identity | view.provenance for view in run.stored.views.values())
    named = [Path(its.get("backbone") or its.get("detector") or "unnamed") for its in views]
    if PRETRAINED in run.stored.sources:
        named.append(Path(run.stored.settings["model"].get(PRETRAINED, "a language model")))
    networks = {path.name if path.is_absolute() else path.as_posix() for path in named}
    facts = {"run": run, "stage": stage, "images": images, "ancestors": ancestors}
    for name in ("MODEL_CARD.md", "TERMS.md"):
        made = _TEMPLATES.get_template(f"{name}.jinja").render(facts, networks=sorted(networks))
        text = own.read_bytes() if (own := run.path / name).exists() else made.encode()
        (folder / name).write_bytes(_LOCAL_LINK.sub(rb"\1", text))
