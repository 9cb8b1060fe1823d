"""Single values: what each looks like, and its one clean form."""

import ast
import json
import re
import reprlib
import unicodedata
from functools import lru_cache
from pathlib import Path

from captioner.data.caption_files import ImageId, Split
from extract.base import paths
from extract.base.errors import CaptionerError

MAX_CAPTION_CHARACTERS = 20_000
IMAGE_SUFFIX = rf"(?:{paths.IMAGE_SUFFIX}|\.(?i:jxl))"  # Others' features may be of JPEG XL.
CAPTION_NUMBER = r"(?:#\w+)?#\d+"  # a.jpg#0, or with a language, a.jpg#enc#0

# What spreadsheets, pandas and databases write where there is no value.
NO_VALUE = frozenset(
    {"", "nan", "NaN", "NAN", "<NA>", "NA", "N/A", "n/a", "NULL", "null", "None", "\\N"}
    | {"#N/A", "#NAME?", "#REF!", "#VALUE!", "#NULL!", "#NUM!", "#DIV/0!", "#ERROR!"}
)

_KINDS = re.compile(
    rf"(?P<file>[^\t\n]*(?:{IMAGE_SUFFIX}(?:\?\S*)?|\.\w+{CAPTION_NUMBER}))"
    r"|(?P<url>(?i:https?)://\S+)"
    r"|(?P<number>-?\d+(?:\.\d+)?)"
    r"|(?P<code>(?=\D*\d)[\w./\\#+-]+)"
)
_SPLITS: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "restval"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout"), "test"),
}
_WHOLE_NUMBER = re.compile(r"(0|[1-9][0-9]{0,18})(?:\.0)?")
_ROUNDED_NUMBER = re.compile(r"\d(?:[.,]\d+)?[eE]\+\d+")
_ONLY_A_NUMBER = re.compile(CAPTION_NUMBER)
_NUMBERED_FILE = re.compile(rf"(\.\w+){CAPTION_NUMBER}$")
_STRING = r"""b?(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")"""
_PRINTED_LIST = re.compile(
    rf"(?:[\[{{]|c?\()\s*((?:{_STRING}\s*,?\s*)*+)[\]}})]"
    rf"|\[?\{{{_STRING}: ({_STRING})\}}\]?"  # [{'generated_text': 'A dog'}]
    rf"|(?=b)({_STRING})"  # b'A dog'
)
_BROKEN_LIST = re.compile(
    r""""?\[\s*["'](?:["']|.*["'](?:["']\s*\]|(?:,\s*|\s+)(?:["']|\.\.\.|nan|None)))""", re.DOTALL
)


class EntryError(ValueError):
    """A fault in one entry. The reader that meets it adds the file and the place."""

    def at(self, path: Path, place: str) -> CaptionerError:
        return CaptionerError(f"{path}, {place}: {self}")


def kind_of(text: str) -> str | None:
    """How `text` could name an image: as a file, url, number or code. None for mere words."""
    found = _KINDS.fullmatch(text[: MAX_CAPTION_CHARACTERS + 1])
    return found.lastgroup if found else None


def clean_name(value: object) -> str:
    if type(value) is int:
        return str(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value) if abs(value) <= 2**53 else f"{value:E}"
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise EntryError(f"expected an image's name or id, found {reprlib.repr(value)}")
    name = unicodedata.normalize("NFC", str(value).strip()).replace("\\", "/").removeprefix("./")
    if name in NO_VALUE:
        raise EntryError(f"the image's name is {repr(name) if name else 'empty'}")
    if name[0] == "#" and _ONLY_A_NUMBER.fullmatch(name):
        raise EntryError(f"the image's name is missing before {name}")
    if "+" in name and _ROUNDED_NUMBER.fullmatch(name):
        raise EntryError(f"the id {name} has lost digits to rounding; save that column as text")
    return _NUMBERED_FILE.sub(r"\1", name) if "#" in name else name


def clean_id(value: object) -> ImageId:
    """42, 42.0 and "42" are one id."""
    if type(value) is int:
        return value
    name = clean_name(value)
    number = _WHOLE_NUMBER.fullmatch(name)
    return int(number[1]) if number else name


def clean_caption(value: object) -> str:
    """The caption on one line, in NFC."""
    if not isinstance(value, str):
        raise EntryError(f"expected a caption as text, found {reprlib.repr(value)}")
    if len(value) > MAX_CAPTION_CHARACTERS:
        raise EntryError(
            f"a caption of {len(value):,} characters; the limit is {MAX_CAPTION_CHARACTERS:,}"
        )
    return unicodedata.normalize("NFC", " ".join(value.split()))


@lru_cache(maxsize=64)
def split_called(word: str) -> Split | None:
    return _SPLITS.get(word.lower().rstrip("0123456789-_ "))  # COCO's folders: val2014


def clean_split(value: object) -> Split | None:
    word = "" if value is None else str(value).strip()
    if word and not (split := split_called(word)):
        raise EntryError(f"unknown split {reprlib.repr(value)}; use train, val or test")
    return split if word else None


def printed_list(text: str) -> list[str] | None:
    """The strings of a list as JSON, Python, NumPy, R or SQL prints it, or else None."""
    if found := _PRINTED_LIST.fullmatch(text):
        try:
            return [*map(_string, re.findall(_STRING, "".join(found.groups(""))))]
        except (ValueError, SyntaxError):
            pass
    if _BROKEN_LIST.match(text[:MAX_CAPTION_CHARACTERS]):
        raise EntryError(f"a list of captions that is cut short or badly quoted: {text[:60]!r}")
    return None


def _string(literal: str) -> str:
    if literal[0] == "b":
        return ast.literal_eval(literal).decode()
    if "\\" not in literal:
        return literal[1:-1]
    try:
        return json.loads(literal)  # It alone joins the halves of an escaped emoji.
    except ValueError:
        return ast.literal_eval(literal)
