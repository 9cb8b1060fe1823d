"""What a job counts. What is not its own to replace stays, unless `--discard` names its kind."""

from collections import Counter
from collections.abc import Iterable, Iterator

from extract.base.errors import SettingsError
from extract.base.paths import printable
from extract.base.progress import Task
from pipelines.captioning.batch.sources import Item, Job, Outcome

KINDS = {
    "other-rows": "row(s) of images that were not named",
    "corrections": "corrected or deleted row(s)",
    "sidecars": "sidecar(s) that may be your own",
}


class Tally:
    def __init__(self, discard: str | Iterable[str]) -> None:
        self.discard = {discard} if isinstance(discard, str) else set(discard)
        if unknown := self.discard - KINDS.keys():
            raise SettingsError(f"cannot discard {min(unknown)!r}; choose from {', '.join(KINDS)}")
        self.kept, self.discarded = Counter[str](), Counter[str]()
        self.skipped: dict[str, str] = {}  # each with its cause
        self.outdated: set[str] = set()  # images that have changed under a person's caption

    def keeps(self, kind: str) -> bool:
        """Count one of that kind."""
        (self.discarded if kind in self.discard else self.kept)[kind] += 1
        return kind not in self.discard

    def count(
        self, job: Job, found: Iterable[Outcome], task: Task
    ) -> Iterator[tuple[Item, Outcome]]:
        for item, outcome in zip(job.images, found, strict=True):
            if outcome.cause:
                self.skipped[printable(item.name)] = outcome.cause
            task.advance()
            yield item, outcome
