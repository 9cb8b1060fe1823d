"""SPICE (Anderson et al. 2016), from the official jar and Stanford CoreNLP 3.6."""

import json
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from captioner.metrics.java import failure, find_java, official_file, run_java
from extract.base.errors import CaptionerError, ExtractError
from extract.base.files import atomic_write, remove_partial_files
from extract.base.outputs import claim_output
from extract.base.paths import cache_folder
from extract.base.progress import activity

CORENLP_URL = "https://nlp.stanford.edu/software/stanford-corenlp-full-2015-12-09.zip"
# As recorded by another project that installs it, not by Stanford.
CORENLP_SHA1 = "55c9d653eb30ace7d5a60eb3138e424f9442e539"

_CORENLP_JARS = ("stanford-corenlp-3.6.0.jar", "stanford-corenlp-3.6.0-models.jar")
_JAVA_VARIABLE = "CAPTIONER_SPICE_JAVA"
# SPICE writes its result through Java's JavaScript engine, which Java 15 removed.
_JAVA_VERSIONS = range(8, 15)


def corenlp_folder() -> Path:
    return cache_folder().absolute() / "corenlp-3.6.0"


def has_corenlp() -> bool:
    return all(zipfile.is_zipfile(corenlp_folder() / name) for name in _CORENLP_JARS)


def install_corenlp(archive: Path | None = None) -> None:
    """Take SPICE's two jars from the user's copy of Stanford's zip file, or from a download."""
    with claim_output(folder := corenlp_folder(), kind="folder"):
        remove_partial_files(folder)
        if archive:
            _unpack(archive)
            return
        from extract.base.fetch import fetch  # Scoring need not load an HTTP library.

        try:
            download = fetch(CORENLP_URL, folder.with_name(f"{folder.name}.zip"), sha1=CORENLP_SHA1)
        except ExtractError as error:
            raise CaptionerError(f"{error}. --archive takes a copy that you trust") from error
        _unpack(download)
        download.unlink()


def _unpack(archive: Path) -> None:
    try:
        with activity(f"Unpacking {archive.name}"), zipfile.ZipFile(archive) as contents:
            members = {Path(name).name: name for name in contents.namelist()}
            if missing := [name for name in _CORENLP_JARS if name not in members]:
                raise CaptionerError(f"{archive}: it lacks {missing[0]}; get {CORENLP_URL}")
            for name in _CORENLP_JARS:
                with (
                    contents.open(members[name]) as source,
                    atomic_write(corenlp_folder() / name) as target,
                ):
                    shutil.copyfileobj(source, target)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise CaptionerError(f"{archive}: not a whole zip file ({error})") from error


def spice_command(needs_corenlp: bool = True) -> list[str]:
    """Raises if SPICE cannot run here."""
    jar = official_file("spice/spice-1.0.jar", "SPICE")
    java, version = find_java("SPICE", _JAVA_VARIABLE)
    if version not in _JAVA_VERSIONS:
        raise CaptionerError(
            f"SPICE needs Java 8 or 11, and {java} is Java {version}; "
            f"set {_JAVA_VARIABLE} to such a java program"
        )
    if needs_corenlp and not has_corenlp():
        raise CaptionerError(
            f"SPICE needs CoreNLP 3.6, which is not in {corenlp_folder()}; "
            "run: captioner setup-spice"
        )
    # The jar's manifest adds its other libraries.
    jars = [jar, *(corenlp_folder() / name for name in _CORENLP_JARS)]
    return [java, "-Xmx8G", "-cp", os.pathsep.join(map(str, jars)), "edu.anu.spice.SpiceScorer"]


def spice(images: Sequence[Sequence[str]], timeout: float) -> list[float]:
    """Each image's F-score, of its tokenized candidate and then its references."""
    items = [{"image_id": n, "test": texts[0], "refs": texts[1:]} for n, texts in enumerate(images)]
    with tempfile.TemporaryDirectory() as folder:
        request, reply = Path(folder, "captions.json"), Path(folder, "scores.json")
        request.write_text(json.dumps(items), encoding="ascii")
        # Without -cache, SPICE does not load its native LMDB library, which often fails.
        command = [*spice_command(), str(request), "-out", str(reply), "-subset", "-silent"]
        java = run_java(command, "SPICE", timeout)
        try:
            results = json.loads(reply.read_bytes())
            scores = {int(item["image_id"]): item["scores"]["All"]["f"] for item in results}
            return [float(scores[number]) for number in range(len(images))]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise failure("SPICE", f"did not score every image ({error!r})", java.stderr) from error
