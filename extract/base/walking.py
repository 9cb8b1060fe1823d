"""The files under a folder, and which of those that look like pictures are of no use."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

_SERVICE_FOLDER = re.compile(
    r"(^|/)(@eaDir|@Recycle|@Recently-Snapshot|#recycle|#snapshot|\$RECYCLE\.BIN|__MACOSX)/", re.I
)
_UNUSABLE = {
    _SERVICE_FOLDER: "thumbnails or deleted files, which a NAS or a system keeps",
    re.compile(r"-(mask|cond)label\.png\Z", re.I): "a trainer's mask, not a photograph",
    re.compile(
        r"\.(3fr|arw|cr[23w]|dcr|dng|erf|gpr|iiq|kdc|mef|mos|mrw|nef|nrw|orf|pef|raf|raw|rw[2l]"
        r"|sr[2fw]|x3f)\Z",
        re.I,
    ): "a camera's RAW file, which is not read; export it as JPEG",
    re.compile(
        r"\.(dcm|dds|eps|exr|fits|hdr|ico|jxl|jxr|kra|pcx|ps[bd]|qoi|svg|tga|xcf)\Z", re.I
    ): "pictures of this format are not read; export it as PNG or JPEG",
}
_ANY_UNUSABLE = re.compile("|".join(pattern.pattern for pattern in _UNUSABLE), re.I)


def why_unusable(name: str) -> str:
    """Empty for nearly all. `name` is relative, and a folder's ends with "/"."""
    if not _ANY_UNUSABLE.search(name):
        return ""
    return next(cause for pattern, cause in _UNUSABLE.items() if pattern.search(name))


def walk(root: Path, left_out: dict[str, str] | None = None) -> Iterator[str]:
    """Relative names, a folder at a time, but for those that are hidden or unusable.

    It follows links, but into no folder twice and none above the root. `left_out` is told of what
    is unusable, and of subfolders that cannot be read; without it those are an OSError.
    """
    visited = {_identity(parent) for parent in root.resolve().parents}
    folders: list[str] = [""]
    links: list[str] = []
    while folders or links:
        # Links wait till last, so that a file is known by its real name where it has one.
        folder = (folders or links).pop()
        if folder and _identity(root / folder) in visited:
            continue
        visited.add(_identity(root / folder))
        try:
            children = sorted(name for name in os.listdir(root / folder) if name[0] != ".")  # noqa: PTH208 (faster)
        except OSError as error:
            if left_out is None or not folder:
                raise
            left_out[folder] = f"a folder that cannot be read ({error.strerror})"
            continue
        subfolders = []
        for child in children:
            name = folder + child + "/" * os.path.isdir(f"{root}/{folder}{child}")  # noqa: PTH112 (never raises)
            if cause := why_unusable(name):
                if left_out is not None:
                    left_out[name] = cause
            elif name.endswith("/"):
                subfolders.append(name)
            else:
                yield name
        for name in reversed(subfolders):
            (links if (root / name).is_symlink() else folders).append(name)


def _identity(folder: Path) -> tuple[int, int]:
    status = folder.stat()
    return status.st_dev, status.st_ino
