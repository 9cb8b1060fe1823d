"""An opening, required and banned phrases and a least length, as one automaton. It needs no torch.

A sentence's state is read off its text as the codec spells it, so names, mended articles and
subwords need no rules of their own. Only the likeliest ids, and those that lead on, are tried.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from captioner.decoding.settings import DecodeSettings
from captioner.names.best import BestNames
from captioner.text.codec import UNSPACED, Codec, in_units
from captioner.text.vocabulary import Direction, TokenIds, oriented
from extract.base.errors import SettingsError

# The tokens that it takes to write what is still required, and whether the sentence is at risk:
# its newest word is banned unless it changes, or it has too little room for `min_words`.
State = tuple[int, bool]

_SPARE = 50  # ids that are tried after a sentence, beyond those that are wanted


@dataclass(frozen=True)
class Steering:
    prefix: str = ""  # pasted before the model's sentence
    suffix: str = ""
    start_with: str = ""
    require: Sequence[str] = ()  # words or phrases, which commas also part
    ban: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("prefix", "suffix", "start_with"):
            object.__setattr__(self, name, " ".join((getattr(self, name) or "").split()))
        for name, given in (("require", self.require), ("ban", self.ban)):
            listed = (given if isinstance(given, str) else ",".join(given or ())).split(",")
            object.__setattr__(self, name, tuple(sorted({*map(str.strip, listed)} - {""})))

    def flags(self) -> dict[str, str]:
        """Those that were given, as the command spells them."""
        return {f"--{key.replace('_', '-')}": str(its) for key, its in vars(self).items() if its}

    def automaton(self, settings: DecodeSettings, codec: Codec) -> "Automaton | None":
        is_asked = self.start_with or self.require or self.ban or settings.min_words
        return Automaton(self, settings, codec) if is_asked else None


class Automaton:
    def __init__(self, steering: Steering, settings: DecodeSettings, codec: Codec) -> None:
        self._codec, self._settings, opening = codec, settings, steering.start_with
        self._opening = self._spelling(opening, "--start-with") if opening else ()
        self._opening_text = in_units(codec.decode(self._opening))
        spellings = (self._spelling(phrase, "--require") for phrase in steering.require)
        self._required = {in_units(codec.decode(ids)): ids for ids in spellings}
        # A name is written as it is typed, and other words as the codec cuts them.
        cut = ("".join(map(codec.spell, codec.split(phrase))) for phrase in steering.ban)
        self._banned = {in_units(phrase) for phrase in (*steering.ban, *cut) if phrase}
        if both := [*filter(self._has_banned, (self._opening_text, *self._required))]:
            raise SettingsError(f"--ban forbids {both[0].strip()!r}, which is also asked for")
        if settings.method == "sample" and self._required:  # It would stick them on at the end.
            raise SettingsError("sampling cannot plan for --require; set decode.method=beam")
        if settings.method == "sample" and opening and settings.direction != "forward":
            raise SettingsError("to sample with --start-with, set decode.direction=forward")
        needed = sum(map(len, [self._opening, *self._required.values()]))
        if needed > settings.max_words:
            raise SettingsError(f"what is asked for needs decode.max_words={needed} or more")
        self.width = 2 * (needed + 1) * settings.hypotheses  # the most sentences, in all states

    def moves(
        self, written: TokenIds, liking: np.ndarray, wanted: int, way: Direction, names: BestNames
    ) -> Iterator[tuple[int, State]]:
        """Ids that may come next, each with its state: the `wanted` safe ones that are highest in
        `liking` [vocabulary], any at risk above them, and those that lead to an end."""
        most = min(wanted + _SPARE, len(liking))
        best = np.argpartition(-liking, most - 1)[:most]
        phrases = (oriented(ids, way) for ids in (self._opening, *self._required.values()) if ids)
        leading = [ids[_begun(written, ids)] for ids in phrases] + [self._codec.special.end]
        for token in dict.fromkeys(best[np.argsort(-liking[best])].tolist() + leading):
            is_tried = (wanted > 0 or token in leading) and liking[token] > -np.inf
            if is_tried and (state := self._state((*written, token), way, names)):
                wanted -= not state[1]
                yield token, state

    def _state(self, written: TokenIds, way: Direction, names: BestNames) -> State | None:
        """None if no caption can come of it."""
        codec, settings, is_forward = self._codec, self._settings, way == "forward"
        ended = written[-1] == codec.special.end
        ids = names.by_place(oriented(written[:-1] if ended else written, way))
        text, opening = in_units(codec.decode(ids)), self._opening
        is_opened = ids[: len(opening)] == opening and text.startswith(self._opening_text)
        if is_forward and not (is_opened or ids == opening[: len(ids)]):
            return None
        if at_risk := self._has_banned(text):
            # The newest word can still grow by a subword, or be mended as an article.
            settled = text[:-1].rpartition(" ")[0] + " " if is_forward else text[1:]
            if not (codec.verbatim or text.endswith((" a ", " an "))) or self._has_banned(settled):
                return None
        if settings.min_words:
            room = 0 if ended else settings.max_words - len(ids)
            at_risk |= len(codec.words(ids)) + room < settings.min_words
        unmet = [its for phrase, its in self._required.items() if phrase not in text]
        # A backward decoder writes the opening last, so until then it counts as missing.
        last = [] if is_opened and (is_forward or not unmet) else [opening]
        begun = max((_begun(written, oriented(its, way)) for its in unmet or last), default=0)
        state = sum(map(len, unmet + last)) - begun, at_risk
        return None if ended and any(state) else state

    def _has_banned(self, text: str) -> bool:
        return any(phrase in text for phrase in self._banned)

    def _spelling(self, phrase: str, flag: str) -> TokenIds:
        tokens, vocabulary = self._codec.split(phrase) or [phrase], self._codec.vocabulary
        if flag == "--require" and UNSPACED.match(phrase):
            tokens[0] = tokens[0].lstrip()
        if lacking := [token for token in tokens if token not in vocabulary]:
            raise SettingsError(
                f"{flag} {phrase!r}: the model's vocabulary lacks {lacking[0].strip()!r}; choose "
                "another word, paste it with --prefix or --suffix, or teach it with `train --init`"
            )
        return tuple(vocabulary.encode(tokens))


def _begun(written: TokenIds, phrase: TokenIds) -> int:
    """How much of the phrase's start, short of all of it, the sentence ends with."""
    return max((n for n in range(1, len(phrase)) if written[-n:] == phrase[:n]), default=0)
