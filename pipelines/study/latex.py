"""Any text as ASCII that pdflatex sets with no package."""

import unicodedata

from extract.base.safe_text import terminal_text

# For a character that LaTeX's own fonts lack. XeLaTeX and LuaLaTeX take it from the document's.
CODE_POINT = r'\providecommand{\codepoint}[1]{\ifdefined\Umathcode\char"#1\relax\else{[U+#1]}\fi}'

_NAMES = {"\\": "textbackslash", "~": "textasciitilde", "^": "textasciicircum", "|": "textbar"}
_NAMES |= {"<": "textless", ">": "textgreater", "§": "S", "ß": "ss", "ø": "o", "ł": "l", "æ": "ae"}
_NAMES |= {"–": "textendash", "—": "textemdash", "’": "textquoteright"}
_MATH = {"±": "pm", "×": "times", "→": "to", "†": "dagger", "‡": "ddagger"}
_MATH |= {c: unicodedata.name(c).split()[-1].lower() for c in "αβγδεζηθικμνξπρστυφχψω"}
_MATH |= {c: unicodedata.name(c).split()[-1].title() for c in "ΓΔΘΞΠΣΦΨΩ"}
_SPELT = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[*"},  # which `\\` would take for options
    **{character: f"\\{name}{{}}" for character, name in _NAMES.items()},
    **{c: f"$\\{name}$" for c, name in (_MATH | {"λ": "lambda", "Λ": "Lambda"}).items()},
    "²": "$^2$",
    "−": "$-$",
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


def latex_text(text: str) -> str:
    plain = unicodedata.normalize("NFC", terminal_text(" ".join(text.split())))
    return "".join(map(_character, plain))


def _character(character: str) -> str:
    if character.isascii() or character in _SPELT:
        return _SPELT.get(character, character)
    letter, accent = (apart := unicodedata.normalize("NFD", character))[0], apart[1:]
    if letter.isascii() and accent in _ACCENTS:
        return f"\\{_ACCENTS[accent]}{{{letter}}}"
    return f"\\codepoint{{{ord(character):04X}}}"
