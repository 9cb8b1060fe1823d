"""A bundle's model card and terms, for whoever is handed it."""

import re
from pathlib import Path

from captioner.runs.folder import FOLDERS, PRETRAINED, RunFolder
from captioner.runs.images import RunImages
from captioner.stages import Stage

CARD_NAME, TERMS_NAME = "MODEL_CARD.md", "TERMS.md"

_APACHE = "under [Apache-2.0](https://www.apache.org/licenses/LICENSE-2.0)"
_IMAGENET = "It learned from ImageNet, whose own terms are for non-commercial research."
_NETWORK_TERMS = {
    "google/siglip-base-patch16-224": f"by Google, {_APACHE}.",
    "resnet50.a1_in1k": f"from timm, {_APACHE}. {_IMAGENET}",
    "detr": f"by Facebook, {_APACHE}.",
}
_LOCAL_LINK = re.compile(rb"\[([^\]]+)\]\(\.\./[^)]*\)")  # into the manual, which stays behind


def write_notes(run: RunFolder, stage: Stage, folder: Path) -> None:
    """The run's own card and terms, if it has them, and else what its record can tell."""
    for name, made in {CARD_NAME: _card(run, stage), TERMS_NAME: _terms(run)}.items():
        text = own.read_bytes() if (own := run.path / name).exists() else made.encode()
        (folder / name).write_bytes(_LOCAL_LINK.sub(rb"\1", text))


def _card(run: RunFolder, stage: Stage) -> str:
    record, images = run.stored, RunImages.read(run.path)
    score = run.stages()[stage]["scores"]["CIDEr"]
    facts = {
        "Model": f"{record.model}, {record.size}, with its {stage} weights",
        "Reads": ", ".join(_networks(run)),
        "Language": record.settings["data"]["language"],
        "Training images": "not recorded" if images.unrecorded else f"{len(images.train):,}",
        "Validation CIDEr-D": f"{100 * score:.1f}, on the images that chose these weights",
    }
    return (
        "# Model card\n\nThis model writes a caption for a picture: "
        "`captioner caption photo.jpg --run FOLDER`.\n\n"
        + "".join(f"- {name}: {fact}\n" for name, fact in facts.items())
        + "\nIt can name things that are not there, and repeats the biases of its training "
        f"captions. See also its [terms]({TERMS_NAME}).\n"
    )


def _terms(run: RunFolder) -> str:
    text = "# Terms\n\nThe model keeps the terms of the pictures and captions that it learned from."
    text += " This folder also holds the weights of:\n\n"
    for network in _networks(run):
        terms = _NETWORK_TERMS.get(network, "under its publisher's terms.")
        text += f"- `{network}`, {terms}\n"
    images = RunImages.read(run.path)
    for name, path in FOLDERS.items():  # A run lists its ancestors' images among its own.
        theirs = {*RunImages.read(path).train}
        if name in images.unrecorded or (theirs and theirs <= {*images.train}):
            credit = (path / CARD_NAME).read_text("utf-8").rpartition("\n## Credit")[2]
            text += f"\n## From the {name} model\n\nIt builds on `{name}`, which is for research.\n"
            text += credit.partition("\n")[2]
    return text


def _networks(run: RunFolder) -> list[str]:
    """A network that came from a folder is named without its path."""
    facts = ({**view.identity, **view.provenance} for view in run.stored.views.values())
    names = [Path(its.get("backbone") or its.get("detector") or "unnamed") for its in facts]
    if PRETRAINED in run.stored.sources:
        names.append(Path(run.stored.settings["model"].get(PRETRAINED, "a language model")))
    return [*dict.fromkeys(name.name if name.is_absolute() else name.as_posix() for name in names)]
