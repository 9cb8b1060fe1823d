"""The versions of `run.json`, and the step from each to the next.

A new field, or a new setting of ours, needs a new step that gives earlier runs its value.
"""

import tomllib
from importlib.resources import files

from captioner.stages import STAGES
from extract.base.formats import Format, Json
from extract.base.settings import flatten, nest
from extract.store.views import with_kind


def _to_version_2(record: Json) -> Json:
    """Version 1 knew only the package's own models, and did not say who wrote it."""
    unsaid = {"origin": {}, "command": [], "package_version": "", "word_vectors": 0, "tuned": {}}
    return unsaid | {"columns": {"image": None, "caption": None}} | record


def _to_version_3(record: Json) -> Json:
    """Version 2's only tokens were the scorer's words."""
    return record | {"codec_version": 1}


def _to_version_4(record: Json) -> Json:
    """Version 3 could lack some fields, and any setting. It numbered its codec."""
    table = tomllib.loads((files(__package__) / "version_3_settings.toml").read_text("utf-8"))
    stage, architectures = table.pop("stage"), table.pop("architecture")
    table |= {name: stage | table[name] for name in STAGES}
    pretraining = record["settings"].get("pretrain", ())
    table["pretrain"] = dict.fromkeys(pretraining, stage | table["pretrain"])
    table["model"] |= {} if record["origin"] else architectures.get(record["architecture"], {})
    settings = nest(flatten(table) | flatten(record["settings"]))
    views = {name: with_kind(name, view) for name, view in record["views"].items()}
    record = record | {"keeps_currency": record["codec_version"] > 1}
    return {"labels": {}, "sources": {}} | record | {"settings": settings, "views": views}


RUN = Format("captioner-run", [_to_version_2, _to_version_3, _to_version_4])
