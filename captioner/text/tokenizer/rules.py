"""The kinds of token. Each rule is a pattern, what must follow it, and how it is spelt.

As in the official lexer, what must follow counts towards the length of a match.
"""

import html
import re
import unicodedata
from collections.abc import Callable, Iterable

from captioner.text.tokenizer import classes
from captioner.text.tokenizer.classes import DIGIT, LETTER, MARK, SYMBOL

Rule = tuple[Callable[[str, int], re.Match[str] | None], Callable[[str], str]]


def _rule(token: str, *, before: str = "", spell: Callable[[str], str] = str) -> Rule:
    return re.compile(f"({token})(?:{before})").match, spell


def _any_of(words: Iterable[str]) -> str:
    longest_first = sorted(words, key=lambda word: (-len(word), word))
    return f"(?i:{'|'.join(map(re.escape, longest_first))})"


def _capitalised(words: Iterable[str]) -> str:
    return f"(?=[A-Z]){_any_of(words)}"


BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}
_CURRENCIES = {"¢": "cents", "£": "#", "¤": "$", "€": "$", "₠": "$", "\x80": "$"}
_QUOTES = {
    **dict.fromkeys("’›\x92", "'"),
    **dict.fromkeys("‘‛‹\x91", "`"),
    **dict.fromkeys("”»\x94", "''"),
    **dict.fromkeys("“«\x93", "``"),
}


def _replacing(table: dict[str, str]) -> Callable[[str], str]:
    translation = str.maketrans(table)
    return lambda token: token.translate(translation)


def _straight_quotes(token: str) -> str:
    return _replace_quotes(token.replace("&apos;", "'"))


def _dropped(token: str) -> str:
    return ""


def _plain_fraction(token: str) -> str:
    return unicodedata.normalize("NFKC", token).replace("⁄", "/")


def _unescaped(token: str) -> str:
    return re.sub("(?i)&(amp|lt|gt);", lambda entity: html.unescape(entity[0].lower()), token)


_replace_quotes = _replacing(_QUOTES)
_unhyphenated = _replacing({"\xad": ""})
_unbroken = _replacing({" ": "\xa0"})
_with_named_brackets = _replacing({" ": "\xa0", "(": "-lrb-", ")": "-rrb-"})

# Where a pattern may run far ahead and then fail, {,N} keeps the whole scan linear.
_D = f"[0-9{DIGIT}]"
_L = f"[A-Za-z{LETTER}]"
_ALNUM = f"[A-Za-z0-9{LETTER}{DIGIT}]"
_WORD_START = f"(?:[A-Za-z{LETTER}{MARK}\xad]|&[aeiouAEIOU](?i:acute|grave|uml);)"
_WORD_PART = f"{_WORD_START}(?:{_WORD_START}|{_D})*+"
_WORD = f"{_WORD_PART}(?:[.!?]{_WORD_PART})*+"
_APOSTROPHE = "(?:['’\x92]|&apos;)"
_ANY_APOSTROPHE = "(?:['’\x92`‘‛\x91]|&apos;)"
_CLITIC = f"{_APOSTROPHE}(?i:[msd]|re|ve|ll)"
_NEGATION = f"[nN]{_ANY_APOSTROPHE}[tT]"
_ACRONYM = r"[A-Za-z](?:\.[A-Za-z]){1,50}"
_ELIDED_PART = f"(?:[dDoOlL]{_ANY_APOSTROPHE}{_ALNUM})?{_ALNUM}++"
_COMPOUND = f"{_ELIDED_PART}(?:[-_‐‑֊]{_ELIDED_PART})*+"
_DOTTED_COMPOUND = rf"[A-Za-z0-9][A-Za-z0-9.,\xad]{{,200}}+(?:-(?:{_ACRONYM}\.|[A-Za-z0-9\xad]+))+"
_JOINED_CAPITALS = "[A-Z]+(?:(?:&(?i:amp);|[+&])[A-Z]+)+"
_SLASHED_PART = "[A-Za-z0-9]++(?:-[A-Za-z]+){,2}"
_TAG_NAME = r"[A-Za-z][A-Za-z0-9_:.\-]*+"
_ATTRIBUTE = f""" +{_TAG_NAME}(?: *= *(?:'[^']*'|"[^"]*"))?"""
_TAG = rf"<(?:[!?][A-Za-z\-][^>\n]{{,200}}|{_TAG_NAME}(?:{_ATTRIBUTE})* */? *|/{_TAG_NAME} *)>"
_URL_PATH = r'[^ \n"<>|()]+[^ \n"<>|.!?(){},\-]'
_WWW_HOST = r'(?i:www)\.(?:[^ \n"<>|.!?(){},]+\.){1,20}[A-Za-z]{2,4}'
_BARE_HOST = r"""(?:[^ \n"`'<>|.!?(){}$,-_]{1,64}+\.){1,20}(?i:com|net|org|edu)"""
_EMAIL_PART = r'[^ \n\xa0"<>|(){}.]+'
_EYE = r"[\-^x=~<>']"

_ELISIONS = (
    f"{_APOSTROPHE}[nN]{_APOSTROPHE}?",
    f"[lLdDjJ]{_APOSTROPHE}|(?i:dunkin|somethin|ol){_APOSTROPHE}",
    f"{_APOSTROPHE}(?i:em|[2-9]0s|till?|cause)",
    f"[A-HJ-XZn]{_ANY_APOSTROPHE}{_L}{{2,}}",
    f"{_L}+[aeiouyAEIOUY]{_ANY_APOSTROPHE}[aeiouA-Z]{_L}*",
    r"(?i:cont'd\.?|nor'easter|c'mon|e'er|s'mores|ev'ry|li'l|nat'l)",
    f"[oO]{_ANY_APOSTROPHE}[oO]",
)

RULES = (
    # Words, and what is split off them.
    _rule(f"(?={_any_of(classes.FUSED_WORDS)})...", before="(?i:not|me|na|ta)"),
    _rule("'[tT]", before="(?i:is|was)"),
    _rule(_WORD, before=_CLITIC, spell=_unhyphenated),
    _rule("[A-Za-z\xad]*[A-MO-Za-mo-z]\xad*", before=_NEGATION, spell=_unhyphenated),
    _rule(_WORD, spell=_unhyphenated),
    *map(_rule, _ELISIONS),
    _rule(f"[yY]{_APOSTROPHE}", before=_L),
    _rule(f"{_CLITIC}|{_NEGATION}", before="[^A-Za-z]", spell=_straight_quotes),
    # The web.
    _rule(_TAG, spell=_unbroken),
    _rule(r'(?i:https?)://[^ \n"<>|(){}]+[^ \n"<>|.!?(){},\-]'),
    _rule(f"{_WWW_HOST}(?:/{_URL_PATH})?"),
    _rule(f"{_BARE_HOST}(?:/{_URL_PATH})?"),
    _rule(rf'<?[A-Za-z0-9][^ \n\xa0"<>|(){{}}]{{,64}}@(?:{_EMAIL_PART}\.)*{_EMAIL_PART}>?'),
    _rule(f"@[A-Za-z_][A-Za-z_0-9]*|#{_WORD_START}+"),
    _rule("(?i:&(?:amp|lt|gt);)", spell=_unescaped),
    _rule("(?i:&(?:nbsp|quot|md|mdash|ndash);)|&apos;", spell=_dropped),
    _rule("&(?i:ht|tl|ur|lr|qc|ql|qr|odq|cdq|#[0-9]+);"),
    # Numbers.
    _rule(f"{_D}{{1,2}}[-/]{_D}{{1,2}}[-/]{_D}{{2,4}}"),
    _rule(f"[-+]?(?:{_D}*(?:[.:,\xad٫٬]{_D}+)+|{_D}+)", spell=_unhyphenated),
    _rule("[⁺⁻₊₋]?(?:[⁰¹²³⁴⁵⁶⁷⁸⁹]+|[₀₁₂₃₄₅₆₇₈₉]+)"),
    _rule(rf"(?:{_D}{{1,4}}[- \xa0])?{_D}{{1,4}}(?:\\?/|⁄){_D}{{1,4}}", spell=_unbroken),
    _rule("[¼½¾⅓⅔]", spell=_plain_fraction),
    _rule(f"{_APOSTROPHE}[0-9][0-9]", before=r"\s"),
    _rule(r"[A-Z]*\$"),
    _rule(f"[{''.join(_CURRENCIES)}]", spell=_replacing(_CURRENCIES)),
    _rule(
        r"(?:\([0-9]{2,3}\)[ \xa0]?|\+{,2}(?:[0-9]{2,4}[- \xa0])?[0-9]{2,4}[- \xa0])"
        r"[0-9]{3,4}[- \xa0]?[0-9]{3,5}",
        spell=_with_named_brackets,
    ),
    _rule(r"(?:\+{,2}[0-9]{2,4}\.)?[0-9]{2,4}\.[0-9]{3,4}\.[0-9]{3,5}"),
    # Full stops that belong to a word.
    _rule(
        "[A-Za-z]",
        # At the end of a caption the jar looks at the next one, which mostly opens with "A".
        before=rf"\.\s++(?:\Z|(?:{_capitalised(classes.SENTENCE_OPENERS)}|{_TAG})\s)",
    ),
    _rule(rf"(?:{_ACRONYM}|[A-Za-z])\."),
    _rule(_ACRONYM, before=r"\s"),
    _rule(rf"{_any_of(classes.TITLES)}\."),
    _rule(rf"{_any_of(classes.NUMBER_LABELS)}\.", before=rf"\s?{_D}"),
    _rule(
        rf"(?:{_any_of(classes.SHORT_FORMS)}|{_capitalised(classes.CAPITALISED_SHORT_FORMS)})\.",
        before="(?s:..?)",
    ),
    *(
        _rule(rf"(?:{word})\.", before="[,;:]", spell=_unhyphenated)
        for word in (_WORD, _COMPOUND, _DOTTED_COMPOUND, _JOINED_CAPITALS)
    ),
    # Compounds and file names.
    _rule(
        rf"(?:(?:{_WORD_START}|{_D})++\.){{1,20}}{_any_of(classes.FILE_TYPES)}", before=r"[\s.?!,]"
    ),
    _rule(_COMPOUND),
    _rule(_DOTTED_COMPOUND, spell=_unhyphenated),
    _rule(_JOINED_CAPITALS, spell=_unescaped),
    _rule(rf"{_SLASHED_PART}(?:\\?/{_SLASHED_PART}){{1,2}}"),
    _rule(r"(?i:-[lr][rcs]b-|c\+\+|[cf]#|pro-|anti-|s&p-500|s&ls)"),
    # Punctuation and symbols.
    _rule(
        r"[<>]?[:;=][-o*']?[()DPdpO\\{@|\[\]]", before="[^A-Za-z0-9]", spell=_with_named_brackets
    ),
    _rule(
        rf"{_EYE}_{_EYE}|\({_EYE}[_.]?{_EYE}\)|\([\^x=~<>']-[\^x=~<>'`]\)",
        spell=_with_named_brackets,
    ),
    _rule(r"[()\[\]{}]", spell=_replacing(BRACKETS)),
    _rule(r"""\.{3,}|\.(?:[ \xa0]\.){2,}|-{2,4}|"|''?""", spell=_dropped),
    _rule(f"[`„‚‟{''.join(_QUOTES)}]{{1,2}}", spell=_straight_quotes),
    _rule("'", before=r"[A-Za-z]\S", spell=_dropped),  # An opening quote: 'stop', not 's + top.
    _rule(_CLITIC, spell=_straight_quotes),
    _rule(r"-+|@+|#+|_+|\*+|(?:\\\*){1,3}|[?!]+|<<|>>"),
    _rule(rf"[.,;:=/+%&~^|\\<>⁄⁺⁻₊₋{SYMBOL}]"),
)
