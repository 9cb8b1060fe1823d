"""What surrounds a caption and is no part of it: a model's special tokens, and HTML."""

import html
import re

_TOKEN = (
    r"<\|[^<>|\s]+\|>|</?(?:s|start|end|[sbe]os|pad|image)>|<(?:start|end)_of_\w+>"
    r"|(?-i:\[(?:CLS|SEP|PAD)\])"
)
_MARKERS = re.compile(
    rf"^.*(?:start\|>|id\|>|<start_of_turn>)(?:assistant|model)\b|{_TOKEN}"  # with a chat's prompt
    r"|^(?:\[(?:start|cls)\]|startseq\b)|(?:\[(?:end|sep)\]|\bendseq)$",
    re.IGNORECASE,
)
_INLINE = r"(?:a|b|i|u|em|strong|span|font|su[bp])\b"
_IS_HTML = re.compile(rf"</(?:{_INLINE}|p|div|li|td|h\d)>|<(?:p|br)\b[^<>]*>", re.IGNORECASE)
_TAG = re.compile(rf"(</?{_INLINE}[^<>]*>)|<style.*?</style>|<[/!a-z][^<>]*>", re.IGNORECASE)


def may_have_markup(text: str) -> bool:
    return "<" in text or text[0] in "[s" or text[-1] in "]q"


def without_markup(text: str) -> str:
    """`<unk>` stays, since it stands for a word."""
    if not (text and may_have_markup(text)):
        return text
    text = _MARKERS.sub(" ", text)
    if _IS_HTML.search(text):
        text = html.unescape(_TAG.sub(lambda tag: "" if tag[1] else " ", text))
    return " ".join(text.split())
