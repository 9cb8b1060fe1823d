"""A model's files, in a folder or on the Hugging Face hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from extract.base.errors import Error, ExtractError
from extract.base.memory import exhausted_memory
from extract.base.progress import activity
from extract.networks.weights import INDEX_SUFFIX, Weights, shards_of

_WEIGHTS = tuple(
    name + suffix
    for name in ("model.safetensors", "pytorch_model.bin")
    for suffix in ("", INDEX_SUFFIX)
)
# The weights' digest is part of a view's identity, so an upstream commit must not change them.
# Any other repository is pinned, in the store and in its runs, at the revision first used.
_REVISIONS = {
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "google/siglip2-base-patch16-224": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
}
# By the name of the hub's error. Any other means that the hub gave no answer.
_CAUSES = {
    "GatedRepoError": "it is gated; accept its terms on its page, then run `hf auth login`",
    "RepositoryNotFoundError": "the name is misspelt, or it is private and needs `hf auth login`",
    "HFValidationError": "the name is misspelt; write OWNER/NAME",
    "RevisionNotFoundError": "it has no revision {revision}",
    "RemoteEntryNotFoundError": "it holds no {names}",
}
_OFFLINE = (
    "offline, or the hub cannot be reached ({error}), and the cache lacks {names}; go online "
    "once, without HF_HUB_OFFLINE, or name a copy on disk: for a view, as `backbone` or `weights`"
)


@dataclass(frozen=True)
class Repository:
    place: str  # an absolute folder, or OWNER/NAME
    revision: str = ""

    @classmethod
    def at(cls, name: str, revision: str) -> Self:
        """From what a user wrote. All of its files then come from one commit."""
        folder = Path(name).expanduser()
        if folder.is_dir():
            return cls(str(folder.resolve()))
        if name.count("/") > 1 or name.startswith((".", "/", "~")):
            raise ExtractError(f"{name}: no such folder; name a model's folder, or OWNER/NAME")
        return cls(name, _revision_of(cls(name, revision).file("config.json")))

    def file(self, *names: str) -> Path:
        """The first of these that it holds. A cached copy is used without asking the network."""
        if not Path(self.place).is_absolute():
            return self._from_hub(names)
        if path := next(filter(Path.is_file, (Path(self.place, name) for name in names)), None):
            return path
        raise ExtractError(f"{self.place}: holds no {' or '.join(names)}")

    def read_json(self, name: str) -> dict[str, Any]:
        path = self.file(name)
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ExtractError(f"{path}: not a JSON object ({error})") from error

    def weights(self, *names: str) -> Weights:
        """Whole or sharded; in safetensors, or else in torch's format."""
        path = self.file(*names or _WEIGHTS)
        revision = "" if Path(self.place).is_absolute() else _revision_of(path)
        for shard in shards_of(path):
            Repository(self.place, revision).file(shard.name)
        return replace(Weights.named(path), revision=revision)

    @contextmanager
    def explaining(self, what: str) -> Iterator[None]:
        """transformers raises errors of every kind, and of many lines."""
        try:
            yield
        except Exception as error:
            if isinstance(error, Error) or exhausted_memory(error):
                raise
            cause = " ".join(str(error).split())[:300]
            if "trust_remote_code" in str(error):
                cause = "it needs its own code, which is never run; name a copy that needs none"
            raise ExtractError(f"{self.place}: {what}: {cause}") from error

    def has_cached_weights(self) -> bool:
        return any(isinstance(self._cached(name), str) for name in _WEIGHTS)

    @property
    def _commit(self) -> str | None:
        return self.revision or _REVISIONS.get(self.place)

    def _cached(self, name: str) -> object:
        """The file's path; None if nothing is known of it; or else the hub has no such file."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.place, name, revision=self._commit)

    def _from_hub(self, names: tuple[str, ...]) -> Path:
        from huggingface_hub import hf_hub_download

        absent = failure = "RemoteEntryNotFoundError"
        for name in names:
            try:
                if (path := self._cached(name)) is None and failure == absent:
                    with activity(f"Downloading {self.place}"):
                        path = hf_hub_download(self.place, name, revision=self._commit)
                if isinstance(path, str):
                    return Path(path)
            except Exception as error:  # The hub's client raises its HTTP library's errors too.
                if isinstance(error, OSError) and error.filename:  # our own disk's
                    raise
                failure = type(error).__name__
        facts = {"error": failure, "names": " or ".join(names), "revision": self._commit}
        cause = _CAUSES.get(failure, _OFFLINE).format(**facts)
        raise ExtractError(f"could not download huggingface.co/{self.place}: {cause}")


def _revision_of(cached_file: Path) -> str:
    return cached_file.parent.name  # The hub's cache keeps snapshots/COMMIT/NAME.
