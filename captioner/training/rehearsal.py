"""Captioned pictures that a run keeps, so that fine-tuning it does not make it forget them."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch.nn.functional import normalize

from captioner.data.features import RecordSource
from captioner.runs.tensors import read_tensors, write_tensors
from captioner.text.codec import in_units
from extract.base.formats import Format
from extract.store import ViewRecord

logger = logging.getLogger(__name__)

REHEARSAL_NAME, KEY = "rehearsal.tensors", "<rehearsal> "  # A key ends with a number.
SHOWN = 3  # the first pictures, which show what fine-tuning did, and so are not rehearsed
_FORMAT = Format("captioner-rehearsal")
_PICTURES, _CELLS, _MOST = 1000, 10, 448  # the last is what float8 can hold
# A style is a word that this much more of the new captions has, for 20 or more pictures, which
# are as near to this share of the old ones as they are to each other.
_HABIT, _ENOUGH, _VARIED = 0.7, 20, 0.25


@dataclass(frozen=True)
class Rehearsal:
    captions: list[list[str]] = field(default_factory=list)  # of each picture
    # By view, [pictures, cells, width]; and as `VIEW:pooled`, [pictures, width].
    features: dict[str, torch.Tensor] = field(default_factory=dict)
    inherited: int = 0  # how many of them, the first ones, are from the run of --init

    @classmethod
    def of(
        cls, store: RecordSource[str], views: Sequence[str], captions: Mapping[str, Sequence[str]]
    ) -> "Rehearsal":
        """A sample of those images. A few cells stand for a grid, but no regions for the others."""
        if any(store.views[view].kind != "grid" for view in views):
            return cls()
        chance, features = np.random.default_rng(0), {}
        keys = chance.permutation([*captions])[:_PICTURES].tolist()
        for view in views:
            records = [store.read_view(key, view) for key in keys]
            cells = np.array([_resized(chance.permutation(r.features), _CELLS) for r in records])
            features[view] = torch.tensor(cells.clip(-_MOST, _MOST)).to(torch.float8_e4m3fn)
            if store.views[view].pooled:
                features[f"{view}:pooled"] = torch.tensor(np.array([r.pooled for r in records]))
        return cls([[*captions[key]] for key in keys], features)

    @classmethod
    def read(cls, run: Path) -> "Rehearsal":
        if not (path := run / REHEARSAL_NAME).exists():
            return cls()
        features, note = read_tensors(path)
        note = _FORMAT.upgraded(note, note["version"], path)
        return cls(note["captions"], features, note["inherited"])

    def write(self, run: Path) -> None:
        (run / REHEARSAL_NAME).unlink(missing_ok=True)
        if self.captions:
            note = {"captions": self.captions, "inherited": self.inherited}
            write_tensors(run / REHEARSAL_NAME, self.features, note | {"version": _FORMAT.version})

    def after(self, old: "Rehearsal", may_take_over: bool) -> "Rehearsal":
        """With those of `old` that do not contradict these, in the same case and punctuation."""
        was, now = ({k: x.shape[1:] for k, x in its.features.items()} for its in (old, self))
        if not was or was != now:
            logger.warning("the run of --init keeps no pictures to rehearse, so it may forget")
            return self
        name = max(now, key=lambda name: (":" in name, name))  # a pooled vector, if there is one
        theirs, ours = (its.features[name].float() for its in (old, self))
        theirs, ours = (x.view(len(x), -1, x.shape[-1]).mean(1) for x in (theirs, ours))
        theirs, ours = (normalize(x - theirs.mean(0)) for x in (theirs, ours))
        nearest = (theirs @ ours.T).amax(1)  # [old pictures]
        usual = [(x @ x.T).fill_diagonal_(-1).amax(1).median().item() for x in (theirs, ours)]
        is_varied = len(ours) >= _ENOUGH and (nearest > usual[1]).float().mean() > _VARIED
        habits = (self._shares() - old._shares()).most_common(1)
        if may_take_over and is_varied and habits and habits[0][1] > _HABIT:
            logger.info("pictures of all kinds have %r, so that style takes over", habits[0][0])
            return self
        kept = (nearest < min(max(usual), 0.99)).nonzero()[:, 0].tolist()
        logger.info("rehearsing %d of the %d pictures that --init keeps", len(kept), len(theirs))
        # A name's capital is no style, so the words that old captions open with decide.
        openings, known = self._openings(), {word.lower() for word in old._openings()}
        ordinary = [word for word in openings if word.lower() in known]
        capital = fmean(word[:1].isupper() for word in ordinary or openings) > 0.5
        stop = fmean(text.endswith(".") for text in chain(*self.captions)) > 0.5

        def restyled(text: str) -> str:
            text = text[:1].upper() + text[1:] if capital else text
            return text + "." * (stop and text[-1:].isalnum())

        captions = [[*map(restyled, old.captions[number])] for number in kept]
        features = {k: torch.cat([old.features[k][kept], x]) for k, x in self.features.items()}
        return Rehearsal(captions + self.captions, features, len(kept))

    def _openings(self) -> list[str]:
        return [text.partition(" ")[0] for text in chain(*self.captions)]

    def _shares(self) -> Counter[str]:
        """By word or sign, the share of the captions that have it."""
        texts = [sorted({*in_units(text).split()} - {"."}) for text in chain(*self.captions)]
        return Counter({word: n / len(texts) for word, n in Counter(chain(*texts)).items()})


class Rehearsing:
    """A store, and beside its images those of a rehearsal. Their cells repeat to fill the grid."""

    def __init__(self, store: RecordSource[str], rehearsal: Rehearsal) -> None:
        self._store, self.views, self._features = store, store.views, rehearsal.features

    def read_view(self, key: str, view: str, /) -> ViewRecord:
        if not key.startswith(KEY):
            return self._store.read_view(key, view)
        number, info = int(key.removeprefix(KEY)), self.views[view]
        cells = self._features[view][number].float().numpy().astype(info.dtype)
        pooled = self._features[f"{view}:pooled"][number].numpy() if info.pooled else None
        return ViewRecord(key, _resized(cells, int(np.prod(info.shape or _CELLS))), pooled=pooled)


def _resized(rows: np.ndarray, count: int) -> np.ndarray:
    return rows[np.arange(count) % len(rows)]
