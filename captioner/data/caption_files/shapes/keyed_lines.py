"""Lines of an image's name or id, or a token such as `a.jpg#0`, and then the caption."""

import re
from itertools import islice

from captioner.data.caption_files.cells import CAPTION_NUMBER, IMAGE_SUFFIX, kind_of
from captioner.data.caption_files.collector import Collector
from captioner.data.caption_files.shapes.headers import Layout
from captioner.data.caption_files.shapes.rows import cells_of_line
from captioner.data.caption_files.shapes.tables import read_table
from captioner.data.caption_files.source import Source

_TOKEN = re.compile(rf"^ *([^\t\n,;|#]{{1,4096}}{CAPTION_NUMBER})(?:[\t \xa0]+|$)", re.MULTILINE)
_KEY = re.compile(
    rf"^ *(?:([^\t\n,;|\"]{{1,4096}}?{IMAGE_SUFFIX}) *: *"  # Before a colon, it may hold spaces.
    rf"|([^\s,;|\"]{{1,4096}}?{IMAGE_SUFFIX}|(?=[^\s\d]*\d)[\w./\\-]*\w)"
    r"(?::| +[-:])?[ \xa0]++(?![,;|\t]))",
    re.MULTILINE,
)
_TABLE = re.compile(rf"\t|{IMAGE_SUFFIX}\b")
_LINES_SEARCHED = 50


def recognises(source: Source) -> bool:
    """The first line has a token; or it has a key, and so have most that follow."""
    lines = islice(re.finditer(r"\S.*", source.text), _LINES_SEARCHED)
    keyed = [_is_keyed(line[0]) for line in lines]
    return _has_tokens(source) or (keyed[0] and 2 * sum(keyed) > len(keyed))


def read(source: Source, into: Collector) -> str:
    """It is a table without a header, once a tab follows each key."""
    tokens = _has_tokens(source)
    text = _TOKEN.sub("\\1\t", source.text) if tokens else _KEY.sub("\\1\\2\t", source.text)
    first = cells_of_line(text.lstrip().partition("\n")[0], "\t")
    caption = 2 if len(first) > 2 and first[1].isdigit() else 1
    read_table(text.split("\n"), Layout("\t", 0, None, (0, caption)), into)
    return "flickr" if tokens else "lines"


def _has_tokens(source: Source) -> bool:
    first = _TOKEN.match(source.text.lstrip())
    return first is not None and kind_of(first[1]) is not None


def _is_keyed(line: str) -> bool:
    key = _KEY.match(line)
    return key is not None and not _TABLE.search(line, key.end())
