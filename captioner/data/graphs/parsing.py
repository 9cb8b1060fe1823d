"""Scene graphs of English captions, by rules over spaCy's dependency parse."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from captioner.data.graphs.scene_graphs import SceneGraph
from extract.base.errors import CaptionerError
from extract.base.progress import activity, counted

Token = Any  # spaCy's

_NOUNS = ("NOUN", "PROPN")
_MODIFIERS = ("amod", "nummod", "compound")


def parse_captions(
    captions: Mapping[str, Sequence[str]], pipeline: str
) -> tuple[dict[str, SceneGraph], str]:
    """Each image's graph, merged from its captions; and the parser's name and version."""
    try:
        with activity("Loading the parser"):
            import spacy

            parser = spacy.load(pipeline, exclude=["ner"])
    except (ImportError, OSError) as error:
        raise CaptionerError(
            "this recipe learns from sentence graphs: give them with --graphs FILE, or run "
            f"`pip install spacy` and `python -m spacy download {pipeline}`"
        ) from error
    graphs = map(graph_of, parser.pipe(chain.from_iterable(captions.values())))
    merged = {
        key: SceneGraph.merged([*islice(graphs, len(captions[key]))])
        for key in counted([*captions], "Parsing captions")
    }
    return merged, f"{pipeline} {parser.meta['version']}"


def graph_of(sentence: Iterable[Token]) -> SceneGraph:
    objects = [token for token in sentence if _is_object(token)]
    facts = [*chain(*map(_of_noun, objects)), *chain(*map(_of_verb, sentence))]
    return SceneGraph(
        tuple(map(_label, objects)),
        tuple(fact for fact in facts if len(fact) == 2),
        tuple(fact for fact in facts if len(fact) == 3),
    )


def _of_noun(noun: Token) -> Iterator[tuple[str, ...]]:
    name = _label(noun)
    yield from ((name, _label(word)) for word in _children(noun, *_MODIFIERS))
    yield from ((_label(owner), "have", name) for owner in _objects(noun, "poss"))
    yield from ((name, link, other) for link, other in _phrases(noun))


def _of_verb(verb: Token) -> Iterator[tuple[str, ...]]:
    if verb.pos_ not in ("VERB", "AUX"):
        return
    action = [] if _label(verb) == "be" else [_label(verb)]
    links = [(_label(verb), _label(other)) for other in _objects(verb, "dobj")]
    qualities = [*map(_label, _children(verb, "acomp")), *([] if links else action)]
    links += [(" ".join([*action, link]), other) for link, other in _phrases(verb)]
    for subject in map(_label, _subjects(verb)):
        yield from ((subject, quality) for quality in qualities)
        yield from ((subject, link, other) for link, other in links)


def _subjects(verb: Token) -> list[Token]:
    if own := _objects(verb, "nsubj", "nsubjpass"):
        return own
    if verb.dep_ in ("acl", "relcl"):  # a man riding, or a man who rides
        return [verb.head] if _is_object(verb.head) else []
    return _subjects(verb.head) if verb.dep_ in ("conj", "advcl", "xcomp") else []


def _phrases(head: Token) -> Iterator[tuple[str, str]]:
    """Each preposition under `head`, with its object. One may lead to another, as in "next to"."""
    for word in _children(head, "prep", "agent", "advmod"):
        yield from ((word.text.lower(), _label(other)) for other in _objects(word, "pobj"))
        yield from ((f"{word.text.lower()} {link}", other) for link, other in _phrases(word))


def _children(head: Token, *roles: str) -> list[Token]:
    """Conjuncts share their role."""
    direct = [child for child in head.children if child.dep_ in roles]
    return [token for child in direct for token in (child, *child.conjuncts)]


def _objects(head: Token, *roles: str) -> list[Token]:
    return [*filter(_is_object, _children(head, *roles))]


def _is_object(token: Token) -> bool:
    return token.pos_ in _NOUNS and token.dep_ not in _MODIFIERS


def _label(token: Token) -> str:
    return token.lemma_.lower().strip() or token.text.lower()
