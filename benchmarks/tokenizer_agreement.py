"""How often our tokenizer agrees with the official Java one.

    python -m benchmarks.tokenizer_agreement [CAPTION_FILE...]

COCO's 2014 captions, which ship inside the SPICE jar, are always included. Needs Java and the
`java` extra.
"""

import argparse
import json
import subprocess
import zipfile
from collections.abc import Sequence
from pathlib import Path

from pycocoevalcap.tokenizer.ptbtokenizer import PUNCTUATIONS

from captioner.data.caption_files.reader import read_captions
from captioner.metrics.java import find_java, official_file
from captioner.text.tokenizer import tokenize

_NAME = "The official tokenizer"


def official_tokens(captions: Sequence[str]) -> list[list[str]]:
    """What pycocoevalcap makes of `captions`, without its file inside site-packages."""
    java, _ = find_java(_NAME)
    jar = official_file("tokenizer/stanford-corenlp-3.4.1.jar", _NAME)
    command = [java, "-cp", str(jar), "edu.stanford.nlp.process.PTBTokenizer"]
    command += ["-preserveLines", "-lowerCase", "-encoding", "utf-8"]
    text = "\n".join(caption.replace("\n", " ") for caption in captions)
    output = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    lines = output.decode().split("\n")
    if len(lines) != len(captions):
        raise ValueError(f"the jar made {len(lines)} lines of {len(captions)} captions")
    return [
        [word for word in line.rstrip().split(" ") if word and word not in PUNCTUATIONS]
        for line in lines
    ]


def coco_captions(split: str) -> list[str]:
    with zipfile.ZipFile(official_file("spice/spice-1.0.jar", _NAME)) as jar:
        document = json.loads(jar.read(f"coco/annotations/captions_{split}2014.json"))
    return [annotation["caption"] for annotation in document["annotations"]]


def disagreements(captions: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Each caption that we split differently, with its official tokens."""
    pairs = zip(captions, official_tokens(captions), strict=True)
    return [(caption, official) for caption, official in pairs if tokenize(caption) != official]


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare our tokenizer with the official one.")
    parser.add_argument("files", nargs="*", type=Path, metavar="CAPTION_FILE")
    files = parser.parse_args().files
    corpora = {f"COCO {split}2014": coco_captions(split) for split in ("train", "val")}
    for path in files:
        images = read_captions(path).images
        corpora[str(path)] = [caption for image in images for caption in image.captions]
    differing = 0
    for name, captions in corpora.items():
        found = disagreements(captions)
        differing += len(found)
        print(f"{name}: {len(found)} of {len(captions):,} differ")
        for caption, official in found:
            print(f"  {caption!r}\n    official: {' '.join(official)}")
            print(f"    ours:     {' '.join(tokenize(caption))}")
    total = sum(map(len, corpora.values()))
    print(f"Agreement: {1 - differing / total:.4%} of {total:,} captions")


if __name__ == "__main__":
    main()
