"""CIDEr-D's document frequencies in a file, for scoring a few images against a large corpus."""

from itertools import chain
from pathlib import Path

from captioner.data.caption_files.reader import read_captions
from captioner.metrics.cider import CiderD, count_ngrams
from captioner.metrics.ngram_index import split_joined
from captioner.text.languages import ENGLISH, check_segmented, language_record, tokenizer_for
from extract.base.errors import CaptionerError
from extract.base.formats import Format
from extract.base.outputs import claim_results, replacing
from extract.base.paths import PathLike
from extract.base.progress import counted

_FORMAT = Format(
    "captioner-frequencies",
    steps=[lambda fields: {"tokenizer": "ptb"} | fields],
    remedy="make one with: captioner frequencies CAPTIONS --out FILE",
)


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
    with claim_results(out, inputs=[captions]):
        file = read_captions(captions, image_column=image_column, caption_column=caption_column)
        references = [image.captions for image in file.in_split(split) if image.captions]
        if not references:
            raise CaptionerError(f"{captions}: it has no captions to count")
        check_segmented(chain(*references), tokenizer, captions)
        frequencies, images = count_ngrams(
            [split_joined(tokenizer(text)) for text in texts]
            for texts in counted(references, "Counting n-grams")
        )
        ngrams = dict(sorted((" ".join(gram), n) for gram, n in frequencies))
        fields = {**language_record(language), "images": images, "ngrams": ngrams}
        with replacing(Path(out)) as partial:
            _FORMAT.write(partial, fields, indent=None)
    return images


def load_frequencies(path: PathLike, language: str = ENGLISH) -> CiderD[str]:
    ours = tokenizer_for(language)
    with _FORMAT.reading(Path(path)) as fields:
        name, version, images = fields["tokenizer"], fields["tokenizer_version"], fields["images"]
        if (name, version) != (ours.name, ours.version):
            raise CaptionerError(
                f"{path}: counted with the {name!r} tokenizer (version {version}), and these "
                f"scores use {ours.name!r} ({ours.version}); count again, with the same --language"
            )
        if not all(isinstance(n, int) and 0 < n <= images for n in fields["ngrams"].values()):
            raise ValueError("a count is impossible")
        return CiderD(((gram.split(), n) for gram, n in fields["ngrams"].items()), images)
