"""The classes of characters and of words that the rules speak of.

Unicode is reduced to ASCII and a few classes. The words were found by giving the official jar
every string of two to four letters and longer common words.
"""

import unicodedata

LETTER = "é"
MARK = "\u0301"
DIGIT = "٠"
SYMBOL = "§"
SEPARATOR = "\x00"

# Characters that some rule names.
_SPECIAL = "\xa0\xad‘’‛“”„‚‟«»‹›\x91\x92\x93\x94‐‑֊⁄٫٬¢£¤€₠\x80¼½¾⅓⅔⁺⁻₊₋⁰¹²³⁴⁵⁶⁷⁸⁹₀₁₂₃₄₅₆₇₈₉"
# Punctuation and symbols in these ranges are tokens. The rest, and emoji, are dropped.
_SYMBOL_RANGES = (
    (0x00A1, 0x0387), (0x0589, 0x0589), (0x05BE, 0x060C), (0x061B, 0x061B), (0x061E, 0x061F),
    (0x066A, 0x066D), (0x06D4, 0x06D4), (0x0700, 0x070D), (0x07F6, 0x07F8), (0x0964, 0x0965),
    (0x0E3F, 0x0E4F), (0x1FBD, 0x1FBD), (0x2016, 0x2023), (0x2030, 0x203B), (0x203E, 0x2042),
    (0x2070, 0x208E), (0x20A4, 0x20A4), (0x2100, 0x214F), (0x2155, 0x215E), (0x2190, 0x2BFF),
    (0x3001, 0x3002), (0x3012, 0x3012), (0x30FB, 0x30FB), (0xFF01, 0xFF65), (0xFFE0, 0xFFE1),
    (0xFFE5, 0xFFE6),
)  # fmt: skip


def _class_of(character: str) -> str:
    if character in _SPECIAL or (character.isascii() and character.isprintable()):
        return character
    if character.isspace():
        return "\n"
    if character.isalpha():
        return LETTER
    if character.isdecimal():
        return DIGIT
    code = ord(character)
    if unicodedata.category(character) in ("Mn", "Mc") and not 0xFE00 <= code <= 0xFE0F:
        return MARK  # The range holds the variation selectors that follow emoji.
    return SYMBOL if any(low <= code <= high for low, high in _SYMBOL_RANGES) else SEPARATOR


class _Classes(dict[int, str]):
    def __missing__(self, code: int) -> str:
        return self.setdefault(code, _class_of(chr(code)))


_CLASSES = _Classes()


def shape_of(text: str) -> str:
    """`text` with each character replaced by its class. Positions stay the same."""
    return text.translate(_CLASSES)


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These come before a name and keep their full stop: "st. louis".
TITLES = _words("""
    adj adm adv alex assoc asst atty attys ave brig capt cf cie cmdr col comdr cpl dept det dr drs
    elec ens ft gen gov govs hon insp invt jos lieut lt maj messrs mfg mlle mme mr mrs ms msgr mt
    mtg natl pfc ph pres prof profs pvt rep reps rev sen sens sfc sgt spc st ste supt supts treas
    vs wm
""")

# These can end a sentence, and keep their full stop even when a letter follows it: "etc.a".
SHORT_FORMS = _words("""
    al ala apr ariz assn aug bancorp bhd bldg blvd bros calif co colo conn corp cos ct dak dec ed.d
    esq est etc ext feb fla fri ga inc ind intl jan jr jul jun kan kans ky ltd mar md mich minn mo
    mon mont neb nev nov oct okla penn ph.d plc ppte ppty pte ptes pty ptys rd rt sep sept seq sq
    sr sys tel tenn thu thurs tue tues univ va vt wed wis wisc wyo
""")

# States that are ordinary words in lower case.
CAPITALISED_SHORT_FORMS = _words("ark az del ill la mass miss ore pa tex wash")

# Abbreviations only before a number: "no. 5".
NUMBER_LABELS = _words("art ca fig figs no nos op pp prop")

ABBREVIATIONS = TITLES | SHORT_FORMS | CAPITALISED_SHORT_FORMS

# Before one of these with a capital, "B." is the end of a sentence and not an initial.
SENTENCE_OPENERS = _words("""
    a about according additionally after an as at but earlier he her here however if in it last
    many more mr. ms. now once one other our she since so some such that the their then there these
    they this we what when while yet you
""")

# Split after their third letter: "can not", "gon na".
FUSED_WORDS = _words("cannot gimme gonna gotta lemme wanna")

FILE_TYPES = _words("""
    bat bmp c cgi class cpp dll doc docx exe gif gz h htm html jar java jpeg jpg mov mp3 pdf php pl
    png ppt ps py sql tar txt wav x xml zip
""")
