"""What a job finds that is not its own to replace. It stays, unless `--discard` names its kind."""

from collections import Counter
from collections.abc import Iterable

from extract.base.errors import SettingsError

KINDS = {
    "other-rows": "row(s) of images that were not named",
    "corrections": "corrected or deleted row(s)",
    "sidecars": "sidecar(s) that may be your own",
}


class UsersWork:
    def __init__(self, discard: str | Iterable[str]) -> None:
        self.discard = {discard} if isinstance(discard, str) else set(discard)
        if unknown := self.discard - KINDS.keys():
            raise SettingsError(f"cannot discard {min(unknown)!r}; choose from {', '.join(KINDS)}")
        self.kept, self.discarded = Counter[str](), Counter[str]()
        self.outdated: set[str] = set()  # images that have changed under a person's caption

    def keeps(self, kind: str) -> bool:
        """Count one of that kind."""
        (self.discarded if kind in self.discard else self.kept)[kind] += 1
        return kind not in self.discard
