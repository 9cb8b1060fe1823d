"""What is around and between captions: a model's special tokens, HTML, bullets and separators."""

import html
import re

from captioner.data.caption_files.cells import clean_caption

FENCE_OR_RULE = re.compile(r"\s*+(?:```\w*|[|: ]*+---[-|: ]*+)\s*")  # a line of Markdown

_PROMPT = (
    r"^.*(?:(?:start\|>|id\|>|<start_of_turn>)(?:assistant|model)\b|<[|｜]assistant[|｜]>"
    r"|\[/INST\]|</think>|\n(?:assistant|model)\r?\n)|^(?>.*?\buser:).*\bassistant:"
)
_TOKEN = (
    r"<[|｜][^<>|\s]+[|｜]>|</?(?:s|start|end|[sbe]os|pad|image|answer|extra_id_\d+)>"
    r"|<(?:start|end)_of_\w+>|<\w*(?:_token|caption)>|(?-i:\[(?:CLS|SEP|PAD|[SBE]OS)\]|_x000D_)"
    r"|^\s*(?:\[(?:start|cls)\]|startseq\b)|(?:\[(?:end|sep)\]|\bendseq)\s*$"
)
_MARKERS = re.compile(f"(?is){_PROMPT}|{_TOKEN}")
_INLINE = r"(?:a|b|i|u|em|strong|span|font|su[bp])\b"
_IS_HTML = re.compile(rf"(?i)</(?:{_INLINE}|td|h\d)>|</?(?:p|br|div|li)\b[^<>]*>|<\w+ [\w-]+=\"")
_ENTITY = re.compile(r"&(?:#\w+|amp|[lg]t|quot|apos|nbsp|\w+(?:quo|dash|acute|uml));")
_TAG = re.compile(rf"(?is)(</?{_INLINE}[^<>]*>)|<(style|script).*?</\2>|<!--.*?-->|<[/!a-z][^<>]*>")
_ITEM = re.compile(r'\s*+(?:(?:[-*•]|\d+[.)])\s+(.*)|"([^"]*)",?)\s*')
_SEPARATOR = r"\s\|\s|\|\|+|(?<=\.)\||<sep>|\[SEP\]|(?<=[\w.]) ?###|\s//\s|;;|\t"
_VAGUE_SEPARATORS = (r"\|", r"\n|\\n|</s>", ";", r"\s[/~]\s")
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese and Chinese
_WORD = rf"[{_UNSPACED}]|[^\W\d_][^\s{_UNSPACED}]*"  # slow to compile, and seldom needed


def may_have_markup(text: str) -> bool:
    return "<" in text or "[" in text or "&" in text or ":" in text or "\n" in text or "seq" in text


def without_markup(text: str) -> str:
    """`<unk>` stays, since it stands for a word."""
    text = _MARKERS.sub(" ", text)
    if "<" not in text and _ENTITY.search(text):  # Whoever escaped it would have left none.
        text = html.unescape(text)  # Its tags may be escaped too.
    if _IS_HTML.search(text):
        text = html.unescape(_TAG.sub(lambda tag: "" if tag[1] else " ", text))
    return clean_caption(text)


def list_items(lines: list[str]) -> list[str]:
    """Without their bullets, numbers or quotes, if several have them, and most."""
    items = [*map(_ITEM.fullmatch, lines)]
    if sum(map(bool, items)) <= max(1, sum(map(bool, lines)) / 2):
        return lines
    return [item.expand(r"\1\2") if item else line for item, line in zip(items, lines, strict=True)]


def separator_in(texts: list[str], *, plural: bool = False) -> str | None:
    """What joins several sentences in most of them. Some count only under a `plural` heading."""
    for separator in (_SEPARATOR, *(_VAGUE_SEPARATORS if plural else ())):
        cells = (re.split(separator, text) for text in texts if text[0] != "[")
        joined = [p for p in cells if p[1:] and all(count_words(s) > 2 for s in p if s)]
        if 2 * len(joined) > len(texts):
            return separator
    return None


def count_words(text: str) -> int:
    return len(re.findall(_WORD, text))
