"""What every engine gives, whichever library runs it."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol, TypeVar

import numpy as np
from PIL.Image import Image, fromarray

from captioner.decoding.steering import Steering
from captioner.evaluation.loading import LoadOptions
from captioner.names.lists import NAMES_NAME
from captioner.runs.folder import FREQUENCIES_NAME, SUBWORDS_NAME, VOCABULARY_NAME
from captioner.runs.record import RECORD_NAME
from extract.base.errors import SettingsError
from extract.base.paths import PathLike, sha256_of
from extract.images.decoding import ImageError, load_image
from pipelines.captioning.bundle_manifest import MANIFEST_NAME
from pipelines.captioning.caption import Caption

# Bytes are a file's content. An array is uint8 [height, width, 3] in RGB order, or grey, or RGBA.
ImageSource = str | os.PathLike[str] | bytes | IO[bytes] | Image | np.ndarray
Keep = Callable[[Image], Any]  # makes something small of a picture before it is let go
Small = TypeVar("Small")

OTHER_FILES = "record, vocabulary or extractor"
_NAMES = (RECORD_NAME, MANIFEST_NAME, VOCABULARY_NAME, SUBWORDS_NAME, FREQUENCIES_NAME, NAMES_NAME)


class EngineOptions(LoadOptions, total=False):
    """Here `settings` also takes `VIEW.*` keys, for each view's extractor."""

    preset: str | None  # names the extractor of features that were imported
    prompt: str | None  # for `hf:NAME`


class Pending(NamedTuple):
    """What stands for a picture until its batch is full."""

    name: str
    inputs: Any  # from `Engine.prepare`
    size: tuple[int, int]  # width and height of the upright picture
    kept: Any = None


class Engine(Protocol):
    """Cheap to make and to pickle until it is loaded, so that a finished job loads no network."""

    has_scores: bool = False  # each caption's log-probability and confidence
    can_use_gpu: bool = False
    review_below: float | None = None  # the confidence under which a person should check
    # The rest is known once it is loaded.
    has_attention: bool = False
    needs_names: bool = False  # whether it looks each picture up in a file, by its name
    models: Sequence[str] = ()  # one, or an ensemble's
    stages: Sequence[str] = ()
    batch_size: int = 1
    most_candidates: int = 1

    def fingerprint(self) -> dict[str, str]:
        """All that decides a caption but the picture, each under the name that a user knows."""

    def load(self, device: str) -> None: ...

    def check(self) -> None:
        """Before workers load it: download its weights once, and refuse bad settings early."""
        self.load("cpu")

    def prepare(self, picture: Image) -> Any:
        """All that the networks need of it. Any thread may call this."""

    def captions(self, images: list[Pending], attention: bool, steering: Steering) -> list[Caption]:
        """Of one batch, without the pasted text."""

    def read(self, name: str, image: ImageSource, keep: Keep | None) -> Pending:
        def shrink(picture: Image) -> Pending:
            return Pending(name, self.prepare(picture), picture.size, keep and keep(picture))

        return read_source(image, shrink, name)

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        """Sampling inside this is repeatable."""
        return nullcontext()

    def report(self) -> None:
        """Say what has been passed over."""
        return


def read_source(image: Any, shrink: Callable[[Image], Small], name: str = "") -> Small:
    """`image` should be an `ImageSource`."""
    if isinstance(image, str | os.PathLike):
        image = Path(image)
    elif isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (3,), (4,)):
            found = f"{image.dtype} {[*image.shape]}"
            raise ImageError(name or "image", f"is {found}, not uint8 [height, width, 3] in RGB")
        image = fromarray(image)
    elif hasattr(image, "read"):
        with suppress(AttributeError, OSError):  # A stream cannot go back to its start.
            image.seek(0)
        try:
            image = getattr(image, "buffer", image).read()
        except OSError as error:
            raise ImageError(name or "image", f"cannot be read ({error})") from error
    if not isinstance(image, Path | bytes | Image | ImageError):
        kinds = "a path, bytes, a binary file, a PIL image or a NumPy array"
        raise ImageError(name or "image", f"its type is {type(image).__name__}, not {kinds}")
    return load_image(image, shrink, name)


def flags_given(options: Mapping[str, Any], *taken: str) -> list[str]:
    """As the commands spell them, but for the device, the settings and those `taken`."""
    given = [key for key in options if options[key] and key not in ("device", "settings", *taken)]
    return [f"--{key.removesuffix('_file').replace('_', '-')}" for key in given]


def refuse_prompt(prompt: str | None) -> None:
    if prompt:
        raise SettingsError("our own models take no --prompt; it is for --run hf:NAME")


def fingerprint_of(runs: Sequence[Path], settings: Mapping[str, Any]) -> dict[str, str]:
    """All but the weights. A setting that names a file, such as code, is also its bytes."""
    found = {key: str(value) for key, value in settings.items()}
    files = [run / name for run in runs for name in _NAMES]
    return found | {OTHER_FILES: digests([*files, *sorted(found.values())])}


def digests(paths: Iterable[PathLike]) -> str:
    """Of those that are files."""
    return " ".join(sha256_of(Path(path)) for path in filter(os.path.isfile, paths))
