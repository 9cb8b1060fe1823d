"""Whatever befalls a TSV file, each row is imported as it was written, or reported.

The format has no checksum, so damage that leaves a well-formed row, such as one digit or base64
character changed for another, cannot be noticed by anyone and is not made here.
"""

import random

import numpy as np
import pytest

from extract.base.errors import ExtractError
from extract.formats.importing import import_features
from extract.store import FeatureStore
from tests.support.published_features import caffe_fields, lxmert_fields, made_up_image


def damage(rows, generator):
    """Change one row, which is a list of fields that ends with its line end."""
    row = generator.choice(rows)
    column = generator.randrange(len(row) - 1)
    array = generator.choice([-2, -3])  # the features or the boxes
    at = generator.randrange(len(row[column]) + 1)
    span = 4 * generator.choice([1, 4, 16, 20, 24, 48])  # Some of these are whole vectors.
    match generator.randrange(8):
        case 0:
            stray = generator.choice(['"', "\0", "\t", "\0" * 30])
            row[column] = row[column][:at] + stray + row[column][at:]
        case 1:
            row[array] = row[array][:-span]
        case 2:
            row[array] = row[array][:span] + row[array]
        case 3:
            row[array] = row[array][:span] + generator.choice("\n\r ,é") + row[array][span:] + "A"
        case 4:
            del row[column]
        case 5:
            row[-1] = ""
        case 6:
            other = generator.choice([n for n in range(-len(row), -1) if n != array])
            row[array], row[other] = row[other], row[array]
        case 7:
            row[array] = row[array][span:]


@pytest.mark.parametrize("fields", [caffe_fields, lxmert_fields])
def test_each_row_is_the_original_or_is_reported(tmp_path, fields):
    images = {str(100 + n): made_up_image(n) for n in range(6)}
    for seed in range(120):
        generator = random.Random(seed)
        rows = [[*fields(*image), "\r\n"] for image in images.items()]
        damage(rows, generator)
        text = "".join("\t".join(row[:-1]) + row[-1] for row in rows)
        if cut := seed % 4 == 0:
            text = text[: generator.randrange(len(text) // 2, len(text))]
        (path := tmp_path / "features.tsv").write_bytes(text.encode())
        try:
            result = import_features(path, tmp_path / str(seed), {"store.dtype": "float32"})
        except ExtractError as error:
            assert str(path) in str(error), seed
            continue
        store = FeatureStore(result.store)
        assert result.skipped or cut or len(store) == len(images), seed
        for key, record in store.items():
            assert key in images and (record.width, record.height) == (640, 480), seed
            assert np.array_equal(record.regions, images[key]["features"]), seed
            assert np.array_equal(record.boxes, images[key]["boxes"]), seed
            for label in ("scores", "class_ids", "attribute_ids", "attribute_scores"):
                found = getattr(record, label)
                assert found is None or np.array_equal(found, images[key][label]), seed
