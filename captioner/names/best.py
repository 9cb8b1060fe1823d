"""One picture's best names, and the ids by which they are written. It needs no torch.

Past a codec's own ids, each name has two: its singular and its plural. A *model* numbers them by
the name's rank for the picture. Everything else numbers them by its place in the list, so that a
sentence can be spelt without its picture.
"""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from captioner.text.codec import Codec
from captioner.text.vocabulary import TokenIds


class BestNames(NamedTuple):
    """The default is that of a model without names, whose ids need no change."""

    places: Sequence[int] = ()  # in the list, best first
    scores: Sequence[float] = ()  # each one's probability among all of the list
    first_id: int = 0

    def listed(self, codec: Codec) -> list[tuple[str, float]]:
        pairs = zip(self.places, self.scores, strict=True)
        return [(codec.names[place].text, score) for place, score in pairs if score]

    def share_in(self, text: str, codec: Codec) -> float:
        """The probability of those that the text holds, themselves or by their broader name."""
        names, total = (codec.names[place] for place in self.places), 0.0
        for name, score in zip(names, self.scores, strict=True):
            forms = "|".join(map(re.escape, filter(None, (*name.forms, name.broader))))
            total += score * bool(re.search(rf"(?<!\w)({forms})(?!\w)", text, re.IGNORECASE))
        return min(total, 1.0)

    def by_place(self, ids: TokenIds) -> TokenIds:
        """From a model's ids."""
        return self._renumbered(ids, dict(enumerate(self.places)))

    def by_rank(self, ids: TokenIds) -> TokenIds:
        """To a model's ids."""
        return self._renumbered(ids, {p: self.places.index(p) for p in self.places})

    def find_in(self, tokens: Sequence[str], codec: Codec) -> TokenIds:
        """A caption in a model's ids, with the first mention of each name as that name."""
        forms: dict[tuple[str, ...], int] = {}
        for rank, place in enumerate(self.places):
            for plural, text in enumerate(codec.names[place].forms):
                forms.setdefault(_tokens_of(text, codec), 2 * rank + plural)
        ids, at, said = [], 0, set()
        longest_first = sorted(filter(None, forms), key=len, reverse=True)
        while at < len(tokens):
            for form in longest_first:
                end = at + len(form)
                if form[0] != tokens[at] or form != tuple(tokens[at:end]):
                    continue
                goes_on = end < len(tokens) and codec.spell(tokens[end])[0].isalnum()
                if not goes_on and forms[form] // 2 not in said:
                    said.add(forms[form] // 2)
                    ids.append(self.first_id + forms[form])
                    break
            else:
                ids += codec.vocabulary.encode([tokens[at]])
                end = at + 1
            at = end
        return tuple(ids)

    def _renumbered(self, ids: TokenIds, numbers: dict[int, int]) -> TokenIds:
        if not self.places:
            return ids
        first = self.first_id
        return tuple(
            i if i < first else first + 2 * numbers[(i - first) // 2] + (i - first) % 2 for i in ids
        )


@functools.lru_cache(1 << 14)
def _tokens_of(text: str, codec: Codec) -> tuple[str, ...]:
    return tuple(codec.split(text))
