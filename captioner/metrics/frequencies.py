"""CIDEr-D's document frequencies in a file, for scoring a few images against a large corpus."""

import json
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from captioner.data.caption_files import read_captions
from captioner.metrics.cider import CiderD
from captioner.metrics.ngram_index import split_joined
from captioner.text.languages import ENGLISH, check_segmented, language_record, tokenizer_for
from extract.base.errors import CaptionerError
from extract.base.files import atomic_write
from extract.base.outputs import claim_output
from extract.base.paths import PathLike
from extract.base.progress import counted
from extract.base.text_files import parse_json, read_text

__all__ = ["count_frequencies", "load_frequencies", "save_frequencies", "write_frequencies"]

_FORMAT = "captioner-frequencies"
_VERSION = 2  # The first did not name its tokenizer, which was ptb.
_REMEDY = "make one with: captioner frequencies CAPTIONS --out FILE"


def write_frequencies(
    captions: PathLike,
    out: PathLike,
    *,
    split: str | None = None,
    image_column: str | None = None,
    caption_column: str | None = None,
    language: str = ENGLISH,
) -> int:
    """Store the frequencies of a caption file, or of one split; return the number of images."""
    tokenizer = tokenizer_for(language)
    with claim_output(out, inputs=[captions]):
        file = read_captions(
            Path(captions), image_column=image_column, caption_column=caption_column
        )
        references = [image.captions for image in file.in_split(split)]
        check_segmented(chain(*references), tokenizer, captions)
        frequencies = count_frequencies(references, language)
        save_frequencies(out, frequencies, language)
    return frequencies.images


def count_frequencies(references: Iterable[Sequence[str]], language: str = ENGLISH) -> CiderD[str]:
    """An item is one image's raw captions. Images without any are left out."""
    tokenize = tokenizer_for(language)
    return CiderD.from_corpus(
        [split_joined(tokenize(caption)) for caption in captions]
        for captions in counted(references, "Counting n-grams")
        if captions
    )


def save_frequencies(path: PathLike, frequencies: CiderD[str], language: str = ENGLISH) -> None:
    document = {
        "format": _FORMAT,
        "version": _VERSION,
        **language_record(language),
        "images": frequencies.images,
        "ngrams": dict(sorted((" ".join(gram), n) for gram, n in frequencies.frequencies())),
    }
    with atomic_write(Path(path)) as file:
        file.write(json.dumps(document, separators=(",", ":")).encode())


def load_frequencies(path: PathLike, language: str = ENGLISH) -> CiderD[str]:
    path, tokenizer = Path(path), tokenizer_for(language)
    document = parse_json(read_text(path), path)
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise CaptionerError(f"{path}: not a file of document frequencies; {_REMEDY}")
    if (theirs := document.get("tokenizer", "ptb")) != tokenizer.name:
        raise CaptionerError(
            f"{path}: counted with the {theirs!r} tokenizer, and these scores use "
            f"{tokenizer.name!r}; give both commands the same --language"
        )
    readable = document.get("version") in (1, _VERSION)
    if not readable or document.get("tokenizer_version") != tokenizer.version:
        raise CaptionerError(f"{path}: made with another format or tokenizer version; {_REMEDY}")
    images, counts = document.get("images"), document.get("ngrams")
    if not (
        isinstance(images, int)
        and isinstance(counts, dict)
        and all(isinstance(n, int) and 0 < n <= images for n in counts.values())
    ):
        raise CaptionerError(f"{path}: its counts are damaged; {_REMEDY}")
    return CiderD.from_frequencies(((gram.split(), n) for gram, n in counts.items()), images)
