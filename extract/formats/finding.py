"""From the paths that a user names to the feature files under them."""

import logging
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import h5py

from extract.base.errors import ExtractError, SettingsError, examples
from extract.base.walking import walk
from extract.formats.hdf5 import hdf5_sources, open_hdf5
from extract.formats.ids import ids_beside
from extract.formats.per_image import ATT, BOX, FC, npy_source, npz_source
from extract.formats.source import NPY_MAGIC, Bare, Source
from extract.formats.stacked import is_stacked, stacked_source
from extract.formats.tsv import is_oscar, tsv_source

# Inside a folder, names decide what is looked at. The published training set is `.tsv.0`, `.tsv.1`.
_WHOLE_SET_NAME = re.compile(r".*\.(tsv(\.\d+)?|hdf5|h5)", re.IGNORECASE)
_ARRAY_NAME = re.compile(r".*(?<!_info)\.npy", re.IGNORECASE)
_OSCARS_OTHERS = re.compile(r"(?!.*feat).*\.tsv", re.IGNORECASE)
_ZIP_MAGIC = b"PK\x03\x04"

logger = logging.getLogger(__name__)


def find_sources(
    paths: Sequence[Path], ids: Path | None, bare: Bare, left_out: dict[str, str]
) -> list[Source]:
    """`ids` are a stacked file's. `left_out` is told of what may be features, and is not read."""
    paths = list(dict.fromkeys(map(_features_path, paths)))
    for path in paths:
        if not (path.is_file() or path.is_dir()):
            cause = "not a regular file" if path.exists() else "no such file or folder"
            raise ExtractError(f"{path}: {cause}")
    lone = paths[0] if len(paths) == 1 and paths[0].is_file() else None
    if lone and _begins(lone, NPY_MAGIC):
        ids = ids or ids_beside(lone)
    elif ids and not (lone and h5py.is_hdf5(lone)):
        raise SettingsError("--ids names the images of one stacked HDF5 or .npy file")
    if lone and ids:
        return [stacked_source(lone, ids, bare)]
    sources: list[Source] = []
    arrays = []
    for path in paths:
        if path.is_dir():
            sources += _folder_sources(path, bare, left_out)
        elif _begins(path, NPY_MAGIC):
            arrays.append(path)
        else:
            sources += _file_sources(path, bare)
    return [*sources, npy_source(arrays, bare)] if arrays else sources


def _features_path(path: Path) -> Path:
    """`cocobu`, `cocobu_fc` and `cocobu_box` all mean `cocobu_att`, which brings its boxes."""
    if path.name.endswith((FC, BOX)) or not path.exists():
        features = path.parent / (path.name.removesuffix(FC).removesuffix(BOX) + ATT)
        if features.is_dir():
            return features
    return path


def _begins(path: Path, magic: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(magic)) == magic


def _file_sources(path: Path, bare: Bare) -> list[Source]:
    if _begins(path, _ZIP_MAGIC):
        return [npz_source([path])]
    if not h5py.is_hdf5(path):
        return [tsv_source(path)]
    with open_hdf5(path) as file:
        if not is_stacked(file):
            return hdf5_sources(path, [name for name in file if isinstance(name, str)])
    return [stacked_source(path, None, bare)]


def _folder_sources(root: Path, bare: Bare, left_out: dict[str, str]) -> list[Source]:
    """A .npy file may hold anything, so those count only where there are no other features."""
    sources: list[Source] = []
    arrays: list[list[Path]] = []
    for folder, found in groupby((root / name for name in walk(root)), lambda file: file.parent):
        files = list(found)
        if archives := [file for file in files if file.suffix.lower() == ".npz"]:
            sources.append(npz_source(archives))
        sets = [file for file in files if _WHOLE_SET_NAME.fullmatch(file.name)]
        for file in _without_oscars_others(sets):
            sources += _file_sources(file, bare)
        # Boxes and means go with the features in a third folder. MMF keeps a pickle beside each.
        if _features_path(folder) == folder:
            id_lists = set(map(ids_beside, sets))
            arrays.append([f for f in files if _ARRAY_NAME.fullmatch(f.name) and f not in id_lists])
    if not (sources or any(arrays)):
        raise ExtractError(f"{root}: holds no .tsv, .npz, .npy or .hdf5 feature files")
    if sources:
        cause = "its folder holds other features; name it, or move it away"
        left_out.update((str(file), cause) for files in arrays for file in files)
    return sources or [npy_source(files, bare) for files in arrays if files]


def _without_oscars_others(files: list[Path]) -> list[Path]:
    """Oscar keeps labels, sizes and captions as TSV too, beside the features."""
    others = [file for file in files if _OSCARS_OTHERS.fullmatch(file.name) and not is_oscar(file)]
    if not (others and any(map(is_oscar, files))):
        return files
    logger.info("%d TSV file(s) hold no features (%s)", len(others), examples(others))
    return [file for file in files if file not in others]
