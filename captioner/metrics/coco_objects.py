"""Finding COCO's 80 objects in an English sentence, by the names in coco_objects.toml."""

import tomllib
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from captioner.text.tokenizer import tokenize

_TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
SYNONYMS: dict[str, str] = _TABLE["synonyms"]  # each object's other names
_IRREGULAR = {
    "person": "people",
    "child": "children",
    "goose": "geese",
    "mouse": "mice",
    "ox": "oxen",
}
# Before another name these only describe it: a baby elephant, a passenger train, an apple laptop.
_QUALIFIERS = frozenset(
    {"baby", "adult", "mother", "male", "female", "passenger", "jet", "pickup", "apple", "teddy"}
    | {"taxi", "kitty", "tabby", "puppy", "grizzly", "panda", "computer", "brindle", "turkey"}
)
_QUALIFIED = frozenset({"animal", "animals", "cub", "polar"})
_COLOURS = frozenset(
    {"red", "yellow", "green", "blue", "purple", "pink", "brown", "black", "white", "gray", "grey"}
)
_BEFORE_A_COLOUR = frozenset({"is", "are", "in", "painted", "wearing", "bright"})
_AFTER_A_NOUN = frozenset(
    {"", "a", "an", "and", "or", "on", "in", "with", "next", "near", "beside", "at", "to", "that"}
    | {"is", "are", "has", "sits", "sit", "sitting", "cut", "sliced", "hanging"}
)


def objects_in(sentence: str) -> list[tuple[str, str]]:
    """Each mention, as its words and its object. The longest name wins: a hot dog is no dog."""
    words = words_of(sentence)
    mentions, end, first_words = [], 0, _first_words()
    for start, word in enumerate(words):
        if word in first_words and start >= end:
            end, found = _name_at(words, start)
            if found and not (end == start + 1 and _is_adjective(words, start)):
                mentions.append((" ".join(words[start:end]), found))
    return mentions


def words_of(sentence: str) -> list[str]:
    return " ".join(tokenize(sentence)).replace("-", " ").split()


def object_called(name: str) -> str | None:
    return _names().get(tuple(name.lower().replace("_", " ").split()))


def _name_at(words: Sequence[str], start: int) -> tuple[int, str | None]:
    for end in range(min(start + 3, len(words)), start, -1):
        if (phrase := tuple(words[start:end])) in _names():
            return end, _names()[phrase]
    return start + 1, None


def _is_adjective(words: Sequence[str], at: int) -> bool:
    following = words[at + 1] if at + 1 < len(words) else ""
    if words[at] != "orange":
        qualifies = following in _QUALIFIED or _name_at(words, at + 1)[1] is not None
        return words[at] in _QUALIFIERS and qualifies
    return (
        following not in _AFTER_A_NOUN
        or (at > 0 and words[at - 1] in _BEFORE_A_COLOUR)
        or not _COLOURS.isdisjoint(words[max(0, at - 2) : at + 3])
    )


@cache
def _names() -> dict[tuple[str, ...], str | None]:
    lists: dict[str | None, str] = {name: f"{name}, {others}" for name, others in SYNONYMS.items()}
    return {
        (*phrase[:-1], last): found
        for found, listed in (lists | {None: _TABLE["no_object"]}).items()
        for phrase in filter(None, map(str.split, listed.split(",")))
        for last in (phrase[-1], *_plurals(phrase[-1]))
    }


@cache
def _first_words() -> frozenset[str]:
    return frozenset(phrase[0] for phrase in _names())


def _plurals(word: str) -> list[str]:
    """With the regular form always, since captions also say "sheeps" and "knifes"."""
    forms = [f"{word}s", _IRREGULAR.get(word, word)]
    if word.endswith(("s", "ch", "sh", "x")):
        forms.append(f"{word}es")
    for ending, plural in {"y": "ies", "fe": "ves", "man": "men"}.items():
        if word.endswith(ending):
            forms.append(word.removesuffix(ending) + plural)
    return forms
